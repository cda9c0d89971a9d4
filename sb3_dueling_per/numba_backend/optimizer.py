"""Clips the gradient of a `NumbaNetwork` and steps the optimizer."""

import math

import numpy as np
import torch as th

from sb3_dueling_per.jit import compile_kernel
from sb3_dueling_per.numba_backend.kernels import multiply_inplace
from sb3_dueling_per.numba_backend.network import NumbaNetwork
from sb3_dueling_per.numba_backend.pointers import view_floats
from sb3_dueling_per.torch_internals import has_step_hooks

_ADAM_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")


class NumbaOptimizer:
    """Adam and AdamW run in Numba, on the PyTorch optimizer's own state. Any other optimizer runs its `step`."""

    def __init__(self, network: NumbaNetwork) -> None:
        self._parameters, self._gradient = network.parameters, network.gradient
        parts = th.from_numpy(self._gradient).split([parameter.numel() for parameter in self._parameters])
        self._gradients = [part.view_as(parameter) for part, parameter in zip(parts, self._parameters, strict=True)]
        self._fingerprint: list[int] = []
        self._addresses: np.ndarray | None = None

    def compute_gradient_norm(self) -> float:
        return math.sqrt(_sum_squares(self._gradient))

    def step(self, optimizer: th.optim.Optimizer, clip_coefficient: float) -> None:
        """Multiply the gradient by `clip_coefficient` if that is below 1, and update the parameters."""
        if clip_coefficient < 1:
            multiply_inplace(self._gradient, np.float32(clip_coefficient))
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        if (addresses := self._get_adam_addresses(optimizer)) is None:
            optimizer.step()
            return
        group = optimizer.param_groups[0]
        beta1, beta2 = group["betas"]
        _step_adam(
            addresses, float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])
        )

    def _get_adam_addresses(self, optimizer: th.optim.Optimizer) -> np.ndarray | None:
        """One row of `_step_adam` for each parameter, or None unless that computes `optimizer.step`."""
        groups = optimizer.param_groups
        if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or len(groups) != 1 or has_step_hooks(optimizer):
            return None
        has_coupled_decay = groups[0]["weight_decay"] and not groups[0].get("decoupled_weight_decay")
        if has_coupled_decay or any(map(groups[0].get, _ADAM_OPTIONS)):
            return None
        fingerprint = [tensor.data_ptr() for state in optimizer.state.values() for tensor in state.values()]
        fingerprint += map(id, groups[0]["params"])
        if fingerprint != self._fingerprint:  # the first step creates the state, and loading replaces it
            self._fingerprint, self._addresses = fingerprint, None
            states = [optimizer.state.get(parameter, {}) for parameter in self._parameters]
            if all(states) and set(map(id, groups[0]["params"])) == set(map(id, self._parameters)):
                rows = [
                    (parameter, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"])
                    for parameter, gradient, state in zip(self._parameters, self._gradients, states, strict=True)
                ]
                if all(map(_is_adam_row, rows)):
                    self._addresses = np.array([[row[0].numel(), *map(th.Tensor.data_ptr, row)] for row in rows])
        return self._addresses


def _is_adam_row(row: tuple[th.Tensor, ...]) -> bool:
    has_equal_shapes = len({tensor.shape for tensor in row[:4]}) == 1
    return has_equal_shapes and all(each.is_cpu and each.dtype == th.float32 and each.is_contiguous() for each in row)


@compile_kernel
def _sum_squares(x: np.ndarray) -> float:
    total = 0.0
    for i in range(len(x)):
        total += np.float64(x[i]) * np.float64(x[i])
    return total


@compile_kernel
def _step_adam(
    addresses: np.ndarray, learning_rate: float, beta1: float, beta2: float, eps: float, weight_decay: float
) -> None:
    """One step of `torch.optim.AdamW`. A row holds a size and the addresses of a weight, its gradient and its state."""
    one_minus_beta1, one_minus_beta2, epsilon = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(eps)
    min_moment, zero = np.float32(1e-30), np.float32(0)  # an inactive unit's moments would become slow subnormals
    decay_factor = np.float32(1 - learning_rate * weight_decay)
    for row in addresses:
        weight, gradient = view_floats(row[1], row[0]), view_floats(row[2], row[0])
        exp_avg, exp_avg_sq = view_floats(row[3], row[0]), view_floats(row[4], row[0])
        step_count = view_floats(row[5], np.int64(1))
        step_count[0] += 1
        step_size = np.float32(learning_rate / (1 - beta1 ** step_count[0]))
        bias_correction = np.float32(1 / np.sqrt(1 - beta2 ** step_count[0]))
        for i in range(len(weight)):
            first_moment = exp_avg[i] + one_minus_beta1 * (gradient[i] - exp_avg[i])
            second_moment = exp_avg_sq[i] + one_minus_beta2 * (gradient[i] * gradient[i] - exp_avg_sq[i])
            exp_avg[i] = zero if abs(first_moment) < min_moment else first_moment
            exp_avg_sq[i] = zero if second_moment < min_moment else second_moment
            weight[i] = weight[i] * decay_factor - step_size * first_moment / (
                np.sqrt(second_moment) * bias_correction + epsilon
            )
