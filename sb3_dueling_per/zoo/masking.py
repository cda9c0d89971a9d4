"""Supplies action masks to the zoo's loops, which call `predict` without them."""

from typing import Any

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.algorithm.action_masks import get_action_masks


class VecMaskTracker(VecEnvWrapper):
    """Keeps the `infos` and `dones` of the latest step, which determine the current masks."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._infos: list[dict[str, Any]] | None = None
        self._dones: np.ndarray | None = None

    def reset(self) -> VecEnvObs:
        self._infos = self._dones = None
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, self._dones, self._infos = self.venv.step_wait()
        return observations, rewards, self._dones, self._infos

    def get_current_masks(self) -> np.ndarray:
        """Return the masks of the latest observations, `(n_envs, mask_size)`."""
        return get_action_masks(self.venv, self._infos, self._dones)


class MaskedPredictor:
    """Calls the `predict` of `model` with the current masks of `env`."""

    def __init__(self, model: DuelingDoubleBase, env: VecMaskTracker) -> None:
        self._model, self._env = model, env

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        kwargs["action_masks"] = self._env.get_current_masks()
        return self._model.predict(*args, **kwargs)


def evaluate_policy_with_masks(model: Any, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
    """Call SB3's `evaluate_policy`, with action masks if `model` requires them."""
    if isinstance(model, DuelingDoubleBase) and model.use_action_masks:
        env = VecMaskTracker(env)
        model = MaskedPredictor(model, env)
    return evaluate_policy(model, env, *args, **kwargs)
