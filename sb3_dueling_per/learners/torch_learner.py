"""The definition of an update: sample, `compute_loss`, backward pass, clipping, optimizer step, priorities."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.losses import LossOutput
from sb3_dueling_per.networks import enable_noise
from sb3_dueling_per.replay.buffer import Observations, PrioritizedReplayBuffer, PrioritizedSamples
from sb3_dueling_per.torch_internals import interpolate_parameters

MEAN_Q_INTERVAL = 16  # updates between the extra forward passes for a loss that does not return its Q-values


class Model(Protocol):
    """What a learner reads from its model. It reads the attributes at each update, so assignments take effect."""

    policy: Any
    action_layout: ActionLayout
    gamma: float
    double_q: bool
    noisy: bool
    advantage_learning: float
    huber_delta: float
    max_grad_norm: Any
    _n_updates: int

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput: ...

    def get_vec_normalize_env(self) -> VecNormalize | None: ...

    def _is_overlapping(self) -> bool: ...


class Networks(NamedTuple):
    """The networks that a learner uses. `acting` is the policy's own, and is `online` unless a user assigns one."""

    online: BasePolicy
    target: BasePolicy
    acting: BasePolicy


class TrainingMetrics(NamedTuple):
    """The logged values of one update. `mean_q` is NaN if the update did not compute it."""

    loss: float
    mean_q: float
    td_error: float
    gradient_norm: float


class TorchLearner:
    """Runs any network, loss and optimizer on any device. It holds no state that must be saved."""

    def __init__(self, model: Model, networks: Networks) -> None:
        self._model, self.networks = model, networks
        self._parameters = list(networks.online.parameters())
        self._target_parameters = list(networks.target.parameters())
        buffers = zip(networks.online.named_buffers(), networks.target.buffers(), strict=False)
        self._statistics = [
            (source, target)
            for (name, source), target in buffers
            if source is not target and ("running_" in name or "statistics" in name)
        ]

    def compute_q_values(self, observations: Observations, *, use_noise: bool) -> np.ndarray:
        """The acting network's outputs in evaluation mode, averaged over quantiles: `(batch_size, output_size)`."""
        network = self.networks.acting
        self._model.policy.set_training_mode(False)
        with th.no_grad(), enable_noise(network, use_noise and self._model.noisy):
            outputs = network(convert_to_tensors(observations, network.device))
        return (outputs.mean(dim=1) if outputs.ndim == 3 else outputs).float().numpy(force=True)

    def run_update(self, replay_buffer: ReplayBuffer, batch_size: int) -> TrainingMetrics:
        """Sample a batch and update the weights and the priorities. A non-finite update raises and changes neither."""
        batch = self._sample_batch(replay_buffer, batch_size)
        output, gradient_norm = self._compute_gradients(batch)
        td_errors = output.td_errors.detach()
        if td_errors.numel() != len(batch.rewards):
            raise ValueError(f"compute_loss must return one TD error per sample, not shape {tuple(td_errors.shape)}")
        scalars = [
            output.loss.detach().squeeze(),
            self._get_mean_q(output, batch),
            td_errors.abs().mean(),
            gradient_norm,
        ]
        metrics = TrainingMetrics(*th.stack(scalars).tolist())
        self._check_metrics(metrics)
        self._step_optimizer()
        if isinstance(replay_buffer, PrioritizedReplayBuffer):
            replay_buffer.update_priorities(batch.indices, td_errors)
        return metrics

    def update_target_network(self, tau: float) -> None:
        """Move the target weights the fraction `tau` of the way to the online weights, and copy running statistics."""
        self._interpolate_target_parameters(tau)
        for source, target in self._statistics:
            target.copy_(source)

    def _interpolate_target_parameters(self, tau: float) -> None:
        interpolate_parameters(self._target_parameters, self._parameters, tau)

    def _sample_batch(self, replay_buffer: ReplayBuffer, batch_size: int) -> PrioritizedSamples:
        """Samples of other buffer classes get the discounts and weights that they lack."""
        batch: Any = replay_buffer.sample(batch_size, env=self._model.get_vec_normalize_env())
        if hasattr(batch, "next_action_masks"):  # a subclass's own sample type keeps its other fields
            return batch
        fields: dict[str, Any] = {name: getattr(batch, name, None) for name in PrioritizedSamples._fields}
        for name, default in (("discounts", self._model.gamma), ("weights", 1.0)):
            if fields[name] is None:
                fields[name] = th.full_like(batch.rewards, default)
            fields[name] = th.as_tensor(fields[name]).to(batch.rewards).reshape(-1, 1)
        return PrioritizedSamples(**fields)

    def _compute_gradients(self, batch: PrioritizedSamples) -> tuple[LossOutput, th.Tensor]:
        """Set each parameter's clipped gradient. Returns the loss's output and the norm before clipping."""
        model, optimizer = self._model, self._model.policy.optimizer
        model.policy.set_training_mode(True)
        try:
            with enable_noise(model.policy, model.noisy):
                output = model.compute_loss(batch)
        finally:
            model.policy.set_training_mode(False)
        optimizer.zero_grad()
        output.loss.backward()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if model.max_grad_norm in (None, math.inf):
            return output, th.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        return output, th.nn.utils.clip_grad_norm_(parameters, model.max_grad_norm)

    def _step_optimizer(self) -> None:
        self._model.policy.optimizer.step()

    def _get_mean_q(self, output: LossOutput, batch: PrioritizedSamples) -> th.Tensor:
        if output.q_values is not None:
            return output.q_values.detach().mean()
        if self._model._n_updates % MEAN_Q_INTERVAL:
            return output.loss.new_full((), math.nan)
        layout = self._model.action_layout
        with th.no_grad():
            return layout.gather_values(
                self.networks.online(batch.observations), layout.encode_actions(batch.actions)
            ).mean()

    def _check_metrics(self, metrics: TrainingMetrics) -> None:
        if not math.isfinite(metrics.loss + metrics.td_error + metrics.gradient_norm):
            raise FloatingPointError(
                f"Update {self._model._n_updates + 1} was not applied: its loss is {metrics.loss}, its mean TD error "
                f"{metrics.td_error} and its gradient norm {metrics.gradient_norm}. The network has diverged, or the "
                f"replay buffer holds an observation or a reward that is not finite"
            )


def convert_to_tensors(observations: Observations, device: th.device) -> PyTorchObs:
    """Copy arrays of any strides, also read-only ones, to `device`."""
    if isinstance(observations, dict):
        return {key: th.tensor(np.ascontiguousarray(part), device=device) for key, part in sorted(observations.items())}
    return th.tensor(np.ascontiguousarray(observations), device=device)
