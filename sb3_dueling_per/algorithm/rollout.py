"""The training env as `collect_rollouts` sees it."""

import math
import operator
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.algorithm.action_masks import (
    INFO_KEY,
    METHOD_NAME,
    TruncationMaskWrapper,
    read_action_masks,
    stack_action_masks,
)
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.replay.buffer import ACTION_MASK, DISCARD, NEXT_ACTION_MASK


class TrainingEnv(VecEnvWrapper):
    """Overlaps updates with steps, rejects non-finite values, tracks action masks and detects external env calls.

    :param venv: The model's env.
    :param mask_layout: The layout of the action masks, or `None` without masks.
    """

    def __init__(self, venv: VecEnv, mask_layout: ActionLayout | None) -> None:
        super().__init__(venv)
        self.overlap_callback: Callable[[], None] | None = None  # if set, runs between `step_async` and `step_wait`
        self.action_masks: np.ndarray | None = None  # of the latest observations
        self._base, self._normalizer, self._mask_layout = venv.unwrapped, unwrap_vec_normalize(venv), mask_layout
        self._has_mask_method = mask_layout is not None and venv.has_attr(METHOD_NAME)
        self._mask_wrappers: list[Any] = []
        self._replay_infos: list[dict[str, Any]] | None = None
        self._latest_tokens: list[object] = []
        self._stored_tokens: list[object] | None = None

    @property
    def supports_overlap(self) -> bool:
        """Whether the envs work after `step_async`, and calling that and `step_wait` skips no `step` override."""
        layers = [self.venv]
        while isinstance(layers[-1], VecEnvWrapper):
            layers.append(layers[-1].venv)
        is_asynchronous = type(self._base).step_wait is not DummyVecEnv.step_wait
        return is_asynchronous and not any(is_overridden(layer.step, VecEnv.step) for layer in layers)

    @property
    def is_contiguous(self) -> bool:
        """Whether the envs are still in the state of the last observations that the model stored."""
        tokens = self._stored_tokens
        return tokens is not None and all(map(operator.is_, tokens, self._get_state_tokens(), strict=True))

    def reset(self) -> VecEnvObs:
        statistics = self._copy_normalizer_state()
        observations = self.venv.reset()
        self._check_result(statistics, observations)
        if self._mask_layout is not None:
            masks = read_action_masks(self.venv, self._has_mask_method, None, None)
            self.action_masks = stack_action_masks(masks, self._mask_layout)
        self._stored_tokens = self._get_state_tokens()
        return observations

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        is_contiguous, self._stored_tokens, statistics = self.is_contiguous, None, self._copy_normalizer_state()
        observations, rewards, dones, infos = self._step_envs(actions)
        self._check_result(statistics, observations, rewards, infos)
        self._replay_infos = None if self._mask_layout is None else self._update_masks(self._mask_layout, dones, infos)
        if not is_contiguous:  # the model selected `actions` for observations that were no longer the envs'
            self._replay_infos = [info | {DISCARD: True} for info in self._replay_infos or [{}] * self.num_envs]
        self._latest_tokens = self._get_state_tokens()
        return observations, rewards, dones, infos

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def prepare_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add the replay buffer's keys to the latest step's `infos`, and record that the model stores this step."""
        self._stored_tokens = self._latest_tokens
        if self._replay_infos is None:
            return infos
        return [info | additions for info, additions in zip(infos, self._replay_infos, strict=True)]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a model creates its own."""
        return NoneType, ()

    def _step_envs(self, actions: np.ndarray) -> VecEnvStepReturn:
        if not (self._has_mask_method and isinstance(self._base, DummyVecEnv)):
            return self._step_with_overlap(actions)
        envs = self._base.envs  # wrapped for this call only, so that the user's list is unchanged
        if [wrapper.env for wrapper in self._mask_wrappers] != envs:
            self._mask_wrappers = [TruncationMaskWrapper(env) for env in envs]
        self._base.envs = self._mask_wrappers
        try:
            return self._step_with_overlap(actions)
        finally:
            self._base.envs = envs

    def _step_with_overlap(self, actions: np.ndarray) -> VecEnvStepReturn:
        if self.overlap_callback is None:
            return self.venv.step(actions)
        self.venv.step_async(actions)
        try:
            self.overlap_callback()
        except Exception:
            self.venv.step_wait()  # leaves the env ready for its next call
            raise
        return self.venv.step_wait()

    def _update_masks(self, layout: ActionLayout, dones: np.ndarray, infos: list[Any]) -> list[dict[str, Any]]:
        masks = self.action_masks
        assert masks is not None
        self.action_masks = stack_action_masks(
            read_action_masks(self.venv, self._has_mask_method, infos, dones), layout
        )
        next_masks, discarded = self.action_masks, []
        if np.count_nonzero(dones):  # those envs have been reset, and `action_masks` belongs to the next episode
            final_masks = list(next_masks)
            for index in np.flatnonzero(dones):
                final_masks[index] = np.ones(layout.mask_size, bool)  # a termination does not bootstrap
                if infos[index].get("TimeLimit.truncated"):
                    if INFO_KEY in infos[index]:
                        final_masks[index] = infos[index][INFO_KEY]
                    else:  # the env is in another process; earlier transitions bootstrap from the step before
                        discarded.append(index)
            next_masks = stack_action_masks(final_masks, layout)
        additions: list[dict[str, Any]] = [
            {ACTION_MASK: masks[index], NEXT_ACTION_MASK: next_masks[index]} for index in range(self.num_envs)
        ]
        for index in discarded:
            additions[index][DISCARD] = True
        return additions

    def _get_state_tokens(self) -> list[object]:
        """Objects that each reset or step of the envs replaces."""
        state = vars(self._base)
        return [*state.get("reset_infos", ()), *state.get("buf_infos", ())]

    def _copy_normalizer_state(self) -> list[tuple[Any, dict[str, Any]]]:
        """`VecNormalize` replaces its statistics' arrays at each update, so shallow copies can restore them."""
        if self._normalizer is None:
            return []
        observation_statistics = vars(self._normalizer).get("obs_rms", {})
        parts = (
            observation_statistics.values() if isinstance(observation_statistics, dict) else [observation_statistics]
        )
        return [(each, vars(each).copy()) for each in (self._normalizer, self._normalizer.ret_rms, *parts)]

    def _check_result(
        self, statistics: list[tuple[Any, dict[str, Any]]], observations: Any, rewards: Any = None, infos: Any = ()
    ) -> None:
        """Raise `FloatingPointError` for a non-finite value, after undoing its effect on `VecNormalize`."""
        try:
            if self._normalizer is not None:  # it clips infinities, and spreads NaN to all the envs
                _check_finite("observation", self._normalizer.old_obs)
                rewards = None if rewards is None else self._normalizer.old_reward
            _check_finite("observation", observations)
            _check_finite("reward", rewards)
            for index, info in enumerate(infos):
                if "terminal_observation" in info:
                    _check_finite("terminal observation", info["terminal_observation"], index)
        except FloatingPointError:
            for owner, state in statistics:
                vars(owner).update(state)
            raise


def _check_finite(name: str, values: Any, env_index: int | None = None) -> None:
    """Without `env_index`, the first axis of `values` is that of the envs."""
    if isinstance(values, dict):
        for key, part in values.items():
            _check_finite(f"{name} entry {key!r}", part, env_index)
    elif (array := np.asarray(values)).dtype.kind == "f":
        is_small_and_finite = array.size <= 32 and math.isfinite(sum(array.ravel().tolist()))  # faster than NumPy
        if not is_small_and_finite and not np.isfinite(array).all():
            location = np.argwhere(~np.isfinite(array))[0]
            raise FloatingPointError(
                f"The {name} of env {location[0] if env_index is None else env_index} is not finite: it holds "
                f"{array[tuple(location)]}. The step was not stored"
            )
