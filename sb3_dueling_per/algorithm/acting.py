"""From observations and network outputs to actions and Q-values."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.algorithm.action_masks import stack_action_masks
from sb3_dueling_per.algorithm.exploration import select_outputs
from sb3_dueling_per.networks import enable_noise
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.q_networks import DuelingNetwork
from sb3_dueling_per.replay.buffer import Observations

_NO_MASKS, _NO_SAMPLES = np.empty((0, 0), bool), np.empty((0, 0))
_DEFAULT_METHODS = (
    *(BasePolicy.predict, BasePolicy.obs_to_tensor, DQNPolicy._predict, QRDQNPolicy._predict),
    *(DuelingNetwork._predict, QNetwork._predict, QuantileNetwork._predict),
)


def has_custom_prediction(policy: BasePolicy, network: BasePolicy) -> bool:
    """Whether `policy.predict` may return another action than the argmax of `network`."""
    methods = (policy.predict, policy.obs_to_tensor, policy._predict, network._predict)
    return any(is_overridden(method, *_DEFAULT_METHODS) for method in methods)


def run_policy(
    policy: BasePolicy,
    layout: ActionLayout,
    observation: Observations,
    state: Any,
    episode_start: Any,
    deterministic: bool,
) -> tuple[np.ndarray, bool, Any]:
    """Call `policy.predict`. Returns one-hot outputs for its action, whether the input is a batch, and its state."""
    with enable_noise(policy, not deterministic):
        actions, state = policy.predict(observation, state, episode_start, deterministic)
    is_batch = actions.ndim > len(layout.space.shape or ())
    indices = layout.encode_actions(actions if is_batch else actions[None])
    outputs = np.zeros((len(indices), layout.output_size), np.float32)
    np.put_along_axis(outputs, indices, 1, axis=1)
    return outputs, is_batch, state


def batch_observations(policy: BasePolicy, observation: Any) -> tuple[Observations, bool]:
    """The observations as arrays with a batch axis, and whether they had one."""
    space: Any = policy.observation_space
    if isinstance(observation, np.ndarray):
        if observation.ndim and observation.shape[1:] == space.shape:
            return observation, True
        if observation.shape == space.shape:
            return observation[None], False
    elif isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        # This raises, and explains the difference between the two `reset` APIs.
        BasePolicy.predict(policy, observation)  # type: ignore[arg-type]
    elif isinstance(observation, dict) and observation.keys() == getattr(space, "spaces", {}).keys():
        parts = observation.items()
        if all(
            isinstance(part, np.ndarray) and part.ndim and part.shape[1:] == space[key].shape for key, part in parts
        ):
            return observation, True
    tensors, is_batch = policy.obs_to_tensor(observation)
    if isinstance(tensors, dict):
        return {key: part.numpy(force=True) for key, part in tensors.items()}, is_batch
    return tensors.numpy(force=True), is_batch


def batch_masks(action_masks: Any, layout: ActionLayout, batch_size: int) -> np.ndarray | None:
    """Check the `action_masks` argument, and return it as `(batch_size, mask_size)`."""
    if action_masks is None:
        return None
    is_single = np.ndim(action_masks[0]) == 0 or (
        batch_size == 1 and len(action_masks) > 1 and len(layout.choice_counts) > 1
    )
    masks = stack_action_masks([action_masks] if is_single else action_masks, layout)
    if len(masks) != batch_size:
        raise ValueError(f"action_masks has {len(masks)} rows, but there are {batch_size} observations")
    return masks


def select_actions(
    outputs: np.ndarray,
    masks: np.ndarray | None,
    layout: ActionLayout,
    epsilon: float | None,
    temperature: float,
    samples: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Explore, or with `epsilon=None` act greedily. Returns the actions, and whether each is not the greedy one."""
    if samples is None:
        samples = _NO_SAMPLES if epsilon is None else np.random.random((len(outputs), len(layout.branch_offsets)))
    masks = _NO_MASKS if masks is None else np.ascontiguousarray(layout.expand_masks(masks))
    if outputs.shape[1] != layout.output_size:
        raise ValueError(f"The network has {outputs.shape[1]} outputs, but {layout.space} needs {layout.output_size}")
    indices, is_off_policy = select_outputs(
        outputs, masks, layout.branch_offsets, float(epsilon or 0), float(temperature), samples
    )
    return layout.decode_actions(indices), is_off_policy


def estimate_q_values(network: BasePolicy, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """`DuelingNetwork.estimate_q_values` on arrays, for any Q-network."""
    if isinstance(network, DuelingNetwork) and (
        network.options.gap_correction or len(network.action_layout.choice_counts) > 1
    ):
        device = network.device
        mask_tensor = None if masks is None else th.as_tensor(masks, device=device)
        return network.estimate_q_values(th.as_tensor(outputs, device=device), mask_tensor).numpy(force=True)
    return outputs if masks is None else np.where(masks, outputs, -np.inf)


def split_streams(outputs: np.ndarray, layout: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    """Invert the dueling aggregation: the advantages of each branch average 0."""
    means = np.add.reduceat(outputs, layout.branch_offsets[:-1], axis=1) / np.array(layout.branch_sizes, np.float32)
    return means.sum(axis=1), outputs - np.repeat(means, layout.branch_sizes, axis=1)
