"""Proportional prioritized replay (Schaul et al. 2016) as an SB3 `ReplayBuffer`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling_per.checks import check_integer, check_number
from sb3_dueling_per.replay.columns import (
    IS_TIMEOUT,
    check_finite,
    pack_action_masks,
    restore_column,
    unpack_action_masks,
)
from sb3_dueling_per.replay.frame_store import FrameStore, get_subspaces
from sb3_dueling_per.replay.memory import require_memory
from sb3_dueling_per.replay.migration import FORMAT, migrate_state
from sb3_dueling_per.replay.n_step import compute_discounted_sums, compute_n_step_returns, link_rows
from sb3_dueling_per.replay.priorities import Priorities

MAX_N_STEPS = 1000

# The keys that `add` reads from each info.
TIMEOUT = "TimeLimit.truncated"  # true if a time limit ended the episode
DISCARD = "discard_transition"  # true if the transition must not be sampled or be part of an n-step return
OFF_POLICY = "off_policy_action"  # true if the action was not greedy: n-step returns stop before it (Watkins 1989)
ACTION_MASK = "replay_action_mask"  # the valid actions in `obs`, bool (action_mask_size,)
NEXT_ACTION_MASK = "replay_next_action_mask"  # the valid actions in `next_obs`

_BYTES_PER_SLOT = 40  # the columns without masks, the tree and the ids of one frame
_TREE_BYTES_PER_SLOT = 8 * 8 / 7

type Observations = np.ndarray | dict[str, np.ndarray]
type _Reader = Callable[[FrameStore, np.ndarray, np.ndarray], np.ndarray]  # of the slots and the last slots


class PrioritizedSamples(NamedTuple):
    """A batch of n-step transitions: tensors from `sample`, NumPy arrays from `sample_arrays`.

    :param observations: (batch_size, *obs_shape), or a dict of those.
    :param actions: As the env takes them, (batch_size, action_dim).
    :param next_observations: At the end of the n-step return.
    :param dones: 1 if the episode terminated within the return, float32 (batch_size, 1).
    :param rewards: The discounted sum of the return's rewards, float32 (batch_size, 1).
    :param discounts: `gamma ** step_count`, the factor of the bootstrap value, float32 (batch_size, 1).
    :param weights: Importance weights with mean 1, float32 (batch_size, 1).
    :param indices: For `update_priorities`, always a NumPy array, int64 (batch_size,).
    :param action_masks: The valid actions in `observations`, bool (batch_size, action_mask_size), or `None`.
    :param next_action_masks: The valid actions in `next_observations`, or `None`.
    """

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any
    discounts: Any
    weights: Any
    indices: np.ndarray
    action_masks: Any = None
    next_action_masks: Any = None


class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples each transition in proportion to `(|TD error| + eps) ** alpha`, with n-step returns.

    The attributes `beta`, `eps`, `n_steps`, `gamma` and `max_priority_decay` may be assigned at any time.

    :param buffer_size: The number of transitions, over all envs.
    :param observation_space: `Box`, `Discrete`, `MultiDiscrete`, `MultiBinary`, or a `Dict` of those.
    :param action_space: The env's action space.
    :param device: The device of the tensors from `sample`.
    :param n_envs: The number of transitions in each call to `add`.
    :param optimize_memory_usage: Ignored: each frame is always stored once.
    :param handle_timeout_termination: Bootstrap from the last observation after a timeout.
    :param alpha: The priority exponent; 0 is uniform sampling.
    :param beta: The importance weight exponent; 1 corrects the sampling bias completely.
    :param eps: Added to each absolute TD error, so that every transition can be sampled.
    :param n_steps: The maximum number of rewards in a return.
    :param gamma: The discount factor of the return.
    :param action_mask_size: If positive, `add` stores the masks `info[ACTION_MASK]` and `info[NEXT_ACTION_MASK]`.
    :param max_priority_decay: A new transition gets the running maximum of the updated priorities, which each call to
        `update_priorities` multiplies by this factor. The default is a half-life of 99 calls; 1 disables the decay.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        n_steps: int = 1,
        gamma: float = 0.99,
        action_mask_size: int = 0,
        max_priority_decay: float = 0.993,
    ) -> None:
        check_integer("buffer_size", buffer_size, 1)
        check_integer("n_envs", n_envs, 1)
        check_integer("n_steps", n_steps, 1, MAX_N_STEPS)
        check_integer("action_mask_size", action_mask_size, 0)
        check_number("eps", eps, 0, above=True)
        fractions = {"alpha": alpha, "beta": beta, "gamma": gamma, "max_priority_decay": max_priority_decay}
        for name, value in fractions.items():
            check_number(name, value, 0, 1)
        subspaces = get_subspaces(observation_space)
        # ReplayBuffer.__init__ would allocate two full observation arrays.
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.action_dim = math.prod(action_space.shape or ())  # SB3 counts only the first axis of a MultiDiscrete
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.alpha, self.beta, self.eps, self.n_steps, self.gamma = alpha, beta, eps, n_steps, gamma
        self.action_mask_size, self.max_priority_decay = action_mask_size, max_priority_decay
        self.capacity = int(self.buffer_size * n_envs)
        if self.capacity > 10**8:  # allocating the columns could fail before `check_memory` runs
            min_observation_bytes = sum(spaces.flatdim(space) for space in subspaces.values())
            require_memory(self.capacity * (_BYTES_PER_SLOT + min_observation_bytes), self.capacity)
        self._allocate_storage()

    def reset(self) -> None:
        """Remove all transitions."""
        super().reset()
        self._allocate_storage()

    @property
    def priorities(self) -> np.ndarray:
        """A copy of each filled slot's priority, with `alpha` applied. A discarded transition has priority 0."""
        return self._priorities.values.copy()

    @property
    def can_sample(self) -> bool:
        """Whether the buffer has a transition that is not discarded."""
        return self._priorities.tree.total > 0

    @property
    def nbytes(self) -> int:
        """The size of the filled part."""
        column_bytes = sum(column[: self.size()].nbytes for column in self._get_columns().values())
        tree_bytes = int(self.size() * self.n_envs * _TREE_BYTES_PER_SLOT)
        return column_bytes + tree_bytes + sum(store.nbytes for store in self._frame_stores.values())

    def check_memory(self) -> None:
        """Raise `MemoryError` if the full buffer cannot fit in memory. Frames are allocated when they are added."""
        frame_bytes = sum(store.min_nbytes for store in self._frame_stores.values())
        column_bytes = self.capacity * (_BYTES_PER_SLOT + self.action_mask_size // 4)
        require_memory(frame_bytes + column_bytes, self.capacity, self.nbytes)

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one transition per env. Invalid input raises before anything is stored.

        :param obs: (n_envs, *obs_shape), or a dict of those.
        :param next_obs: The same shape; the terminal observation where `done` is true.
        :param action: (n_envs, action_dim), or any shape of that size.
        :param reward: (n_envs,).
        :param done: Whether the episode terminated or was truncated, (n_envs,).
        :param infos: One dict per env. `TIMEOUT`, `DISCARD` and `OFF_POLICY` are optional keys; `ACTION_MASK` and
            `NEXT_ACTION_MASK` are required if `action_mask_size` is positive.
        :raises FloatingPointError: If an observation or a reward is NaN or infinite.
        """
        if len(infos) != self.n_envs:
            raise ValueError(f"Expected {self.n_envs} infos, one per env, got {len(infos)}")
        flags = np.array([(info.get(TIMEOUT), info.get(DISCARD), info.get(OFF_POLICY)) for info in infos], bool)
        packed_masks = None
        if self.action_mask_size:
            packed_masks = pack_action_masks(infos, (ACTION_MASK, NEXT_ACTION_MASK), self.action_mask_size)
        self._add_rows(obs, next_obs, action, reward, done, flags, packed_masks)

    def cut(self) -> None:
        """Declare a discontinuity: no n-step return extends from a stored transition into a later one."""
        self._can_continue[:] = False

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:  # type: ignore[override]
        """Return the result of `sample_arrays` as tensors on `device`. `indices` remains a NumPy array."""
        return convert_batch(self.sample_arrays(batch_size, env), self.device)

    def sample_arrays(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:
        """Sample n-step transitions by priority, as NumPy arrays that the caller may modify.

        :param batch_size: The number of transitions, sampled with replacement.
        :param env: Normalizes the observations, and each reward of a return.
        """
        return self._sample_batch(batch_size, env, FrameStore.read_observations)

    def update_priorities(self, indices: np.ndarray, td_errors: np.ndarray | th.Tensor) -> None:
        """Set priorities from TD errors. A transition that was overwritten after it was sampled is skipped.

        :param indices: The `indices` of a batch, (batch_size,).
        :param td_errors: Signed or absolute, without `eps` or `alpha` applied, (batch_size,) or (batch_size, 1).
        """
        if isinstance(td_errors, th.Tensor):
            td_errors = td_errors.numpy(force=True)
        indices, td_errors = np.asarray(indices, np.int64).ravel(), np.asarray(td_errors, np.float64).ravel()
        if len(indices) != len(td_errors):
            raise ValueError(f"Got {len(indices)} indices but {len(td_errors)} TD errors")
        self._priorities.update_values(indices, td_errors, float(self.alpha), float(self.eps), self.max_priority_decay)

    def set_alpha(self, alpha: float) -> None:
        """Change the priority exponent to `alpha`, for the stored transitions too."""
        if alpha != self.alpha and self.alpha > 0:
            self._priorities.apply_exponent(alpha / self.alpha)
        self.alpha = alpha

    def __getstate__(self) -> dict[str, Any]:
        """Return all attributes, the arrays as views of their filled parts. Pickle protocol 5 does not copy those."""
        state = vars(self) | {name: column[: self.size()] for name, column in self._get_columns().items()}
        del state["device"], state["_can_continue"]  # a loaded buffer is on the CPU, after a discontinuity
        return state | {
            "format": FORMAT,
            "_frame_stores": {key: store.get_state() for key, store in self._frame_stores.items()},
            "_priorities": self._priorities.get_state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore any saved format, without calling a subclass's constructor."""
        if "format" not in state:  # a subclass's `__getstate__` returned its `__dict__`
            vars(self).update(state)
            self.cut()
            return
        state = dict(migrate_state(state))
        del state["format"]
        arguments = state["capacity"], state["observation_space"], state["action_space"], "cpu", state["n_envs"]
        PrioritizedReplayBuffer.__init__(self, *arguments, action_mask_size=state["action_mask_size"])
        for name, column in self._get_columns().items():
            state[name] = restore_column(column, state[name])
        for key, store_state in state.pop("_frame_stores").items():
            self._frame_stores[key].set_state(store_state)
        self._priorities.set_state(state.pop("_priorities"))
        vars(self).update(state)
        self._update_position()

    def _allocate_storage(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        self.actions = np.zeros((*shape, self.action_dim), self._maybe_cast_dtype(self.action_space.dtype))
        self.rewards = np.zeros(shape, np.float32)
        self.dones, self.timeouts, self._has_successor = (np.zeros(shape, bool) for _ in range(3))
        if self.action_mask_size:
            mask_shape = (*shape, -(-self.action_mask_size // 8))
            self._action_masks, self._next_action_masks = np.zeros(mask_shape, np.uint8), np.zeros(mask_shape, np.uint8)
        self._can_continue = np.zeros(self.n_envs, bool)
        self._frame_stores = {
            key: FrameStore(space, key, self.capacity, self.n_envs)
            for key, space in get_subspaces(self.observation_space).items()
        }
        self._priorities = Priorities(self.capacity, self.n_envs)

    def _get_columns(self) -> dict[str, np.ndarray]:
        """Return the arrays of shape (buffer_size, n_envs, ...) by attribute name."""
        mask_names = ("_action_masks", "_next_action_masks") if self.action_mask_size else ()
        names = ("actions", "rewards", "dones", "timeouts", "_has_successor", *mask_names)
        return {name: getattr(self, name) for name in names}

    def _get_n_steps(self) -> int:
        """Validate `n_steps`, which is assignable, because the kernels do not check bounds."""
        if type(self.n_steps) is not int or not 1 <= self.n_steps <= MAX_N_STEPS:
            check_integer("n_steps", self.n_steps, 1, MAX_N_STEPS)
        return int(self.n_steps)

    def _add_rows(
        self,
        observations: Observations,
        next_observations: Observations,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        flags: np.ndarray,
        packed_masks: np.ndarray | None = None,
    ) -> None:
        """Store `len(flags)` transitions in row order, which must not wrap around the end of the buffer."""
        if self._priorities.insert_count == 0:
            self.check_memory()
        # Everything that can raise precedes the first write.
        count, n_steps = len(flags), self._get_n_steps()
        shape = (count // self.n_envs, self.n_envs)
        actions = np.asarray(actions, self.actions.dtype).reshape(*shape, self.action_dim)
        rewards = np.asarray(rewards, np.float32).reshape(shape)
        dones = np.asarray(dones, bool).reshape(shape)
        check_finite(rewards, "a reward", count, self.n_envs)
        prepared_frames = [
            (store, store.prepare_frames(observations, count), store.prepare_frames(next_observations, count))
            for store in self._frame_stores.values()
        ]

        for store, frames, next_frames in prepared_frames:
            store.write_frames(self.pos * self.n_envs, frames, next_frames, flags)
        rows = slice(self.pos, self.pos + shape[0])
        self.actions[rows], self.rewards[rows], self.dones[rows] = actions, rewards, dones
        if self.handle_timeout_termination:
            self.timeouts[rows] = flags[:, IS_TIMEOUT].reshape(shape)
        if packed_masks is not None:
            self._action_masks[self.pos], self._next_action_masks[self.pos] = packed_masks[:, 0], packed_masks[:, 1]
        link_rows(self._has_successor, self._can_continue, self.dones, self.pos, flags)
        self._priorities.insert_rows(flags, n_steps)
        self._update_position()

    def _update_position(self) -> None:
        insert_count = self._priorities.insert_count
        self.pos, self.full = insert_count % self.capacity // self.n_envs, insert_count >= self.capacity

    def _sample_batch(self, batch_size: int, env: VecNormalize | None, read: _Reader) -> PrioritizedSamples:
        if not self.can_sample:
            raise ValueError("Cannot sample from an empty replay buffer")
        gamma = float(self.gamma)
        slots, indices, weights = self._priorities.sample_slots(batch_size, float(self.beta))
        step_rewards, last_slots, returns, discounts, dones = compute_n_step_returns(
            slots, self.rewards, self.dones, self.timeouts, self._has_successor, self._get_n_steps(), gamma
        )
        observations, next_observations = self._read_observations(read, slots, last_slots)
        if env is not None:
            observations, next_observations = (self._normalize_obs(o, env) for o in (observations, next_observations))
            returns = compute_discounted_sums(self._normalize_reward(step_rewards, env), gamma)
        actions = self.actions.reshape(self.capacity, -1).take(slots, axis=0)
        masks = next_masks = None
        if self.action_mask_size:
            masks = unpack_action_masks(self._action_masks, slots, self.action_mask_size)
            next_masks = unpack_action_masks(self._next_action_masks, last_slots, self.action_mask_size)
        return PrioritizedSamples(
            observations, actions, next_observations, dones, returns, discounts, weights, indices, masks, next_masks
        )

    def _read_observations(self, read: _Reader, slots: np.ndarray, last_slots: np.ndarray) -> tuple[Any, Any]:
        if None in self._frame_stores:
            pair = read(self._frame_stores[None], slots, last_slots)
            return pair[0], pair[1]
        pairs = {key: read(store, slots, last_slots) for key, store in self._frame_stores.items()}
        return {key: pair[0] for key, pair in pairs.items()}, {key: pair[1] for key, pair in pairs.items()}


def convert_batch(batch: PrioritizedSamples, device: th.device) -> PrioritizedSamples:
    """Convert each array but `indices` to a tensor on `device`. On the CPU, it shares the array's memory."""

    def convert_field(field: Any) -> Any:
        if isinstance(field, np.ndarray):
            tensor = th.from_numpy(field)
            return tensor if device.type == "cpu" else tensor.to(device)
        return None if field is None else {key: convert_field(array) for key, array in field.items()}

    return PrioritizedSamples._make([field if field is batch.indices else convert_field(field) for field in batch])
