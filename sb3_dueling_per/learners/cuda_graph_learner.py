"""Captures the PyTorch learner's passes as CUDA graphs, which launch all their kernels in one call."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling_per.learners.torch_learner import Model, Networks, TorchLearner, TrainingMetrics, convert_to_tensors
from sb3_dueling_per.losses import LossOutput
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.replay.buffer import Observations, PrioritizedReplayBuffer, PrioritizedSamples
from sb3_dueling_per.replay.device_sampler import DeviceSampler
from sb3_dueling_per.torch_internals import copy_tensors, describe_tensors, has_step_hooks, list_tensors, map_tensors

MAX_BATCH_SIZE, MAX_GRAPH_COUNT = 1024, 8  # a graph never frees its memory
WARM_UP_COUNT = 3  # as PyTorch's notes on CUDA graphs advise
MAX_REPLAY_MEMORY_FRACTION = 0.5  # of the device's free memory, for the replay buffer's frames
_DEFAULT_SAMPLING = (PrioritizedReplayBuffer.sample, PrioritizedReplayBuffer.sample_arrays)


class CapturedFunction:
    """Replays `function` on inputs of the shapes of `example`. Each call overwrites the previous call's outputs.

    :param warm_up_count: Calls before the capture, which itself runs no kernel.
    """

    def __init__(
        self, function: Callable[[Any], Any], example: Any, device: th.device, warm_up_count: int = WARM_UP_COUNT
    ) -> None:
        with th.cuda.device(device), th.inference_mode(False):
            inputs = map_tensors(lambda tensor: tensor.to(device, copy=True), example)
            self._inputs, self._graph, stream = list_tensors(inputs), th.cuda.CUDAGraph(), th.cuda.Stream()
            stream.wait_stream(th.cuda.current_stream())
            with th.cuda.stream(stream):
                for _ in range(warm_up_count):
                    function(inputs)
            with th.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(inputs)

    def __call__(self, inputs: Any) -> Any:
        copy_tensors(self._inputs, list_tensors(inputs))
        self._graph.replay()
        return self._outputs


class CudaGraphLearner(TorchLearner):
    """One graph holds `compute_loss`, the backward pass and the clipping. A second holds a fused Adam step, and
    runs only if the first one's results are finite. Others hold the forward pass for acting.

    A graph freezes Python scalars and branches. It is captured again if one of the model's own settings changes.
    Only the main thread uses graphs: their buffers are shared, and a process can capture only one at a time.
    """

    def __init__(self, model: Model, networks: Networks) -> None:
        super().__init__(model, networks)
        self._device, self._eager_learner = networks.online.device, TorchLearner(model, networks)
        self._forward_graphs: dict[tuple[Any, ...], CapturedFunction] = {}
        self._update_key: tuple[Any, ...] = ()
        self._optimizer_key: tuple[Any, ...] = ()
        self._optimizer_graph: CapturedFunction  # valid while `_optimizer_key` matches
        self._sampler: DeviceSampler | None = None

    def compute_q_values(self, observations: Observations, *, use_noise: bool) -> np.ndarray:
        if threading.current_thread() is not threading.main_thread():
            return super().compute_q_values(observations, use_noise=use_noise)
        tensors = convert_to_tensors(observations, th.device("cpu"))
        key = describe_tensors(tensors)
        if key not in self._forward_graphs:
            has_capacity = (
                len(self._forward_graphs) < MAX_GRAPH_COUNT and 0 < len(list_tensors(tensors)[0]) <= MAX_BATCH_SIZE
            )
            if self._model.noisy or not has_capacity:
                return super().compute_q_values(observations, use_noise=use_noise)
            self._model.policy.set_training_mode(False)
            self._forward_graphs[key] = CapturedFunction(self._compute_mean_outputs, tensors, self._device)
        return self._forward_graphs[key](tensors).numpy(force=True)

    def run_update(self, replay_buffer: ReplayBuffer, batch_size: int) -> TrainingMetrics:
        if threading.current_thread() is not threading.main_thread():
            return self._eager_learner.run_update(replay_buffer, batch_size)
        return super().run_update(replay_buffer, batch_size)

    def _compute_mean_outputs(self, observations: Any) -> th.Tensor:
        with th.no_grad():
            outputs = self.networks.acting(observations)
        return outputs.mean(dim=1) if outputs.ndim == 3 else outputs

    def _sample_batch(self, replay_buffer: ReplayBuffer, batch_size: int) -> PrioritizedSamples:
        if not (
            isinstance(replay_buffer, PrioritizedReplayBuffer)
            and not any(
                is_overridden(each, *_DEFAULT_SAMPLING) for each in (replay_buffer.sample, replay_buffer.sample_arrays)
            )
            and self._model.get_vec_normalize_env() is None
        ):
            return super()._sample_batch(replay_buffer, batch_size)
        if self._sampler is None or self._sampler.buffer is not replay_buffer:
            free_bytes, _ = th.cuda.mem_get_info(self._device)
            self._sampler = DeviceSampler(replay_buffer, self._device, int(MAX_REPLAY_MEMORY_FRACTION * free_bytes))
        return self._sampler.sample(batch_size)

    def _step_optimizer(self) -> None:
        optimizer = self._model.policy.optimizer
        group = optimizer.param_groups[0]
        is_adam = type(optimizer) in (th.optim.Adam, th.optim.AdamW) and not has_step_hooks(optimizer)
        if not (is_adam and len(optimizer.param_groups) == 1 and group["fused"]):
            return super()._step_optimizer()
        learning_rate = th.tensor(float(group["lr"]))
        key = (
            *(value for name, value in group.items() if name not in ("params", "lr")),
            *(gradient.data_ptr() for gradient in self._gradients if gradient is not None),
            *(tensor.data_ptr() for state in optimizer.state.values() for tensor in state.values()),
        )
        if key == self._optimizer_key and optimizer.state:  # without state, `key` lacks the graph's addresses
            return self._optimizer_graph(learning_rate)
        super()._step_optimizer()  # this is the capture's warm-up; a first step also creates the state
        self._optimizer_graph = CapturedFunction(self._step_capturable_optimizer, learning_rate, self._device, 0)
        self._optimizer_key = key

    def _step_capturable_optimizer(self, learning_rate: th.Tensor) -> None:
        optimizer = self._model.policy.optimizer
        group = optimizer.param_groups[0]
        settings = group.copy()
        group |= {"lr": learning_rate, "capturable": True}
        try:
            optimizer.step()
        finally:
            group |= settings

    def _compute_gradients(self, batch: PrioritizedSamples) -> tuple[LossOutput, th.Tensor]:
        model, optimizer = self._model, self._model.policy.optimizer
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        settings = (
            model.double_q,
            model.advantage_learning,
            model.huber_delta,
            model.max_grad_norm,
            *map(id, parameters),
        )
        if (key := (*settings, *describe_tensors(batch))) != self._update_key:
            buffers = {buffer: buffer.clone() for buffer in model.policy.buffers()}
            self._update_graph = CapturedFunction(self._compute_detached_gradients, batch, self._device)
            self._update_key, self._gradients = key, [parameter.grad for parameter in parameters]
            for buffer, value in buffers.items():  # the warm-up passes updated batch normalization
                buffer.copy_(value)
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._update_graph(batch)

    def _compute_detached_gradients(self, batch: PrioritizedSamples) -> tuple[LossOutput, th.Tensor]:
        """A retained autograd graph would tie the gradient accumulation to the capture's stream."""
        return map_tensors(th.Tensor.detach, super()._compute_gradients(batch))
