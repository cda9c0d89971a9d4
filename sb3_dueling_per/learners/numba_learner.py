"""Accelerates acting, and updates with the default loss, on the CPU."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling_per.learners.torch_learner import Model, Networks, TorchLearner, TrainingMetrics
from sb3_dueling_per.losses import GAP_LIMIT
from sb3_dueling_per.numba_backend.network import NumbaNetwork
from sb3_dueling_per.numba_backend.optimizer import NumbaOptimizer
from sb3_dueling_per.numba_backend.update import LossResult, UpdatePasses
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.replay.buffer import Observations, PrioritizedReplayBuffer, PrioritizedSamples

# Both count a batch's forward pass. Below the first, waking a second thread costs more than it saves. Below the second,
# that thread saves less than the envs lose, if they overlap with the update.
MIN_SPLIT_MULTIPLICATIONS = 4_000_000
LARGE_PASS_MULTIPLICATIONS = 100_000_000
MAX_THREAD_COUNT = 2  # with more, PyTorch is faster on a large pass

type Noise = list[np.ndarray]  # of one pass

_NO_MASKS = np.empty((0, 0), bool)
_DEFAULT_SAMPLE = PrioritizedReplayBuffer.sample


class NumbaActingLearner(TorchLearner):
    """Computes Q-values in Numba, and updates in PyTorch."""

    def __init__(self, model: Model, networks: Networks) -> None:
        super().__init__(model, networks)
        self._online = NumbaNetwork(networks.acting)

    def is_faster_than_torch(self, batch_size: int) -> bool:
        return not self._is_large_pass(batch_size) or th.get_num_threads() <= MAX_THREAD_COUNT

    def compute_q_values(self, observations: Observations, *, use_noise: bool) -> np.ndarray:
        batch_size = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        if not batch_size or not self.is_faster_than_torch(batch_size):
            return super().compute_q_values(observations, use_noise=use_noise)
        outputs = self._online.compute_outputs(observations, use_noise and self._model.noisy)
        output_size = self._model.action_layout.output_size
        return outputs if outputs.shape[1] == output_size else outputs.reshape(batch_size, -1, output_size).mean(axis=1)

    def _is_large_pass(self, batch_size: int) -> bool:
        return batch_size * self._online.multiplication_count > LARGE_PASS_MULTIPLICATIONS


class NumbaLearner(NumbaActingLearner):
    """Gives the PyTorch learner's update for the default loss, up to the rounding of reordered sums.

    If PyTorch has several threads, a second thread computes the gradient of one half of a large batch.
    """

    def __init__(self, model: Model, networks: Networks) -> None:
        super().__init__(model, networks)
        self._passes = UpdatePasses(networks.online, networks.target)
        self._optimizer = NumbaOptimizer(self._passes.online)
        pairs = zip(self._target_parameters, self._parameters, strict=True)
        self._weight_pairs = [(target.detach().numpy(), source.detach().numpy()) for target, source in pairs]
        self._is_quantile_loss = hasattr(networks.online, "n_quantiles")
        scaler = getattr(networks.online, "return_scaler", None)
        self._scale = np.ones(()) if scaler is None else scaler.scale.numpy()

    def run_update(self, replay_buffer: ReplayBuffer, batch_size: int) -> TrainingMetrics:
        model = self._model
        batch = self._sample_arrays(replay_buffer, batch_size)
        noises = self._passes.sample_noises(model.noisy, bool(model.double_q))
        if self._is_worth_splitting(len(batch.rewards)):
            loss, mean_q, mean_td_error, td_errors = self._compute_gradients_in_parallel(batch, noises)
        else:
            loss, mean_q, mean_td_error, td_errors = self._prepare_job(self._passes, batch, noises)()
        metrics = TrainingMetrics(loss, mean_q, mean_td_error, self._optimizer.compute_gradient_norm())
        self._check_metrics(metrics)
        clip_coefficient = 1 if model.max_grad_norm is None else model.max_grad_norm / (metrics.gradient_norm + 1e-6)
        self._optimizer.step(model.policy.optimizer, clip_coefficient)
        if isinstance(replay_buffer, PrioritizedReplayBuffer):
            replay_buffer.update_priorities(batch.indices, td_errors)
        return metrics

    @cached_property
    def _second_passes(self) -> UpdatePasses:
        return UpdatePasses(self.networks.online, self.networks.target)

    def _interpolate_target_parameters(self, tau: float) -> None:
        """PyTorch would wake its OpenMP threads, which then spin on the cores that the envs and the update need."""
        for target, source in self._weight_pairs:
            if tau == 1:
                target[...] = source
            else:
                target += tau * (source - target)

    def _is_worth_splitting(self, batch_size: int) -> bool:
        threshold = LARGE_PASS_MULTIPLICATIONS if self._model._is_overlapping() else MIN_SPLIT_MULTIPLICATIONS
        return (
            batch_size * self._online.multiplication_count > threshold and batch_size > 1 and th.get_num_threads() > 1
        )

    def _compute_gradients_in_parallel(self, batch: PrioritizedSamples, noises: list[Noise]) -> LossResult:
        """Compute one half of the batch on each of two threads. The gradient of `_passes` receives the sum."""
        batch_size = len(batch.rewards)
        second_count = batch_size // 2
        first_count = batch_size - second_count
        # Both jobs are prepared first, since a thread that waits for the GIL is slow to wake.
        second_job = self._prepare_job(self._second_passes, _select_rows(batch, first_count, batch_size), noises)
        first_job = self._prepare_job(self._passes, _select_rows(batch, 0, first_count), noises)
        future = _get_executor(os.getpid()).submit(second_job)
        try:
            first = first_job()
        finally:
            second = future.result()
        self._passes.online.gradient += self._second_passes.online.gradient
        mean_q, mean_td_error = ((first[i] * first_count + second[i] * second_count) / batch_size for i in (1, 2))
        return first[0] + second[0], mean_q, mean_td_error, np.concatenate([first[3], second[3]])

    def _prepare_job(
        self, passes: UpdatePasses, batch: PrioritizedSamples, noises: list[Noise]
    ) -> Callable[[], LossResult]:
        model, layout = self._model, self._model.action_layout
        loss_batch = (
            layout.encode_actions(batch.actions),
            batch.rewards,
            batch.dones,
            batch.discounts,
            batch.weights,
            self._expand_masks(batch.action_masks),
            self._expand_masks(batch.next_action_masks),
            layout.branch_offsets,
            float(model.advantage_learning),
            GAP_LIMIT,
            self._scale.item(),
            float(model.huber_delta),
            self._is_quantile_loss,
        )
        return passes.prepare_job(batch.observations, batch.next_observations, loss_batch, noises, model.double_q)

    def _sample_arrays(self, replay_buffer: ReplayBuffer, batch_size: int) -> Any:
        if isinstance(replay_buffer, PrioritizedReplayBuffer) and not is_overridden(
            replay_buffer.sample, _DEFAULT_SAMPLE
        ):
            return replay_buffer.sample_arrays(batch_size, self._model.get_vec_normalize_env())
        tensors = self._sample_batch(replay_buffer, batch_size)
        batch = PrioritizedSamples(*(_convert_to_arrays(getattr(tensors, name)) for name in PrioritizedSamples._fields))
        columns: dict[str, Any] = {name: getattr(batch, name) for name in ("rewards", "dones", "discounts", "weights")}
        shape = (len(batch.actions), 1)  # the kernels check no bounds
        return batch._replace(**{name: column.astype(np.float32).reshape(shape) for name, column in columns.items()})

    def _expand_masks(self, masks: np.ndarray | None) -> np.ndarray:
        return _NO_MASKS if masks is None else np.ascontiguousarray(self._model.action_layout.expand_masks(masks))


def _convert_to_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: part.numpy(force=True) for key, part in value.items()}
    return value.numpy(force=True) if isinstance(value, th.Tensor) else value


def _select_rows(batch: PrioritizedSamples, start: int, stop: int) -> PrioritizedSamples:
    """A part of `batch`, with weights that make the parts' mean losses sum to the batch's."""

    def slice_field(field: Any) -> Any:
        if isinstance(field, dict):
            return {key: part[start:stop] for key, part in field.items()}
        return None if field is None else field[start:stop]

    part = PrioritizedSamples._make(map(slice_field, batch))
    return part._replace(weights=part.weights * np.float32((stop - start) / len(batch.rewards)))


@cache
def _get_executor(_process_id: int) -> ThreadPoolExecutor:
    """One executor per process, since a forked child does not inherit its thread."""
    return ThreadPoolExecutor(1, "sb3_dueling_per")
