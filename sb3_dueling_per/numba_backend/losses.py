"""The two default `compute_loss` methods and their gradients. A Q-network counts as one quantile."""

from typing import Any

import numpy as np

from sb3_dueling_per.jit import compile_kernel

# `compute_loss_gradient` names the fields. Numba's dispatcher has a fast path for plain tuples only.
type LossBatch = tuple[Any, ...]


@compile_kernel
def _compute_mean_q(values: np.ndarray, output: int) -> float:
    total = 0.0
    for quantile in range(len(values)):
        total += values[quantile, output]
    return total / len(values)


@compile_kernel
def _find_greedy_output(values: np.ndarray, masks: np.ndarray, sample: int, start: int, stop: int) -> int:
    greedy_output, max_q = start, -np.inf
    for output in range(start, stop):
        if len(masks) == 0 or masks[sample, output]:
            q_value = _compute_mean_q(values, output)
            if q_value > max_q:
                greedy_output, max_q = output, q_value
    return greedy_output


@compile_kernel
def _compute_huber_loss(error: np.float32, delta: np.float32) -> tuple[np.float32, np.float32]:
    """The loss and its derivative."""
    derivative = delta if error > delta else -delta if error < -delta else error
    return derivative * (error - np.float32(0.5) * derivative), derivative


@compile_kernel
def compute_loss_gradient(
    outputs: np.ndarray, next_selection_outputs: np.ndarray, next_target_outputs: np.ndarray, batch: LossBatch
) -> tuple[float, float, float, np.ndarray, np.ndarray]:
    """The loss, the mean Q-value and absolute TD error, the TD errors, and the gradient with respect to `outputs`.

    Outputs are `(batch_size, n_quantiles * output_size)`. Masks have no rows if all actions are valid.
    """
    actions, rewards, dones, discounts, weights = batch[:5]
    masks, next_masks, branch_offsets, advantage_learning, gap_limit, scale, huber_delta, is_quantile_loss = batch[5:]
    batch_size, output_size = len(outputs), branch_offsets[-1]
    n_quantiles = outputs.shape[1] // output_size
    shape = (batch_size, n_quantiles, output_size)
    values, gradient = outputs.reshape(shape), np.zeros(shape, np.float32)
    next_selection_values, next_target_values = (
        next_selection_outputs.reshape(shape),
        next_target_outputs.reshape(shape),
    )
    predictions, targets = np.empty(n_quantiles, np.float32), np.empty(n_quantiles, np.float32)
    total_loss, total_q, total_td_error, td_errors = 0.0, 0.0, 0.0, np.zeros(batch_size)
    for i in range(batch_size):
        gap = 0.0
        for quantile in range(n_quantiles):
            predictions[quantile] = targets[quantile] = 0
        for branch in range(len(branch_offsets) - 1):
            start, stop, action = branch_offsets[branch], branch_offsets[branch + 1], actions[i, branch]
            if not start <= action < stop:
                raise ValueError("The replay buffer holds an action outside the action space")
            next_action = _find_greedy_output(next_selection_values[i], next_masks, i, start, stop)
            for quantile in range(n_quantiles):
                predictions[quantile] += values[i, quantile, action]
                targets[quantile] += next_target_values[i, quantile, next_action]
            if advantage_learning:
                greedy_action = _find_greedy_output(values[i], masks, i, start, stop)
                gap += _compute_mean_q(values[i], greedy_action) - _compute_mean_q(values[i], action)
        reward = rewards[i, 0] - advantage_learning * min(gap, gap_limit * scale)
        for quantile in range(n_quantiles):
            total_q += predictions[quantile]
            targets[quantile] = (reward + (1 - dones[i, 0]) * discounts[i, 0] * targets[quantile]) / scale
            predictions[quantile] /= scale
            td_errors[i] += (targets[quantile] - predictions[quantile]) / n_quantiles
        total_td_error += abs(td_errors[i])

        weight = weights[i, 0] / n_quantiles / batch_size * (1 if is_quantile_loss else 2)  # the median's level is 1/2
        for quantile in range(n_quantiles):
            prediction, level = predictions[quantile], np.float32((quantile + 0.5) / n_quantiles)
            loss_sum, derivative_sum = np.float32(0), np.float32(0)
            for target_index in range(n_quantiles):
                error = targets[target_index] - prediction
                loss, derivative = _compute_huber_loss(error, np.float32(huber_delta))
                quantile_weight = np.float32(1) - level if error < 0 else level
                loss_sum += quantile_weight * loss
                derivative_sum += quantile_weight * derivative
            total_loss += weight * loss_sum
            for branch in range(actions.shape[1]):
                gradient[i, quantile, actions[i, branch]] = -weight * derivative_sum / scale
    mean_q = total_q / batch_size / n_quantiles
    return total_loss, mean_q, total_td_error / batch_size, td_errors, gradient.reshape(outputs.shape)
