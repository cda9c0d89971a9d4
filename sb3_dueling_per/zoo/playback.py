"""Adapts the zoo's `enjoy` and `record_video` to this package's saved settings and to action masks."""

from typing import Any

from rl_zoo3 import utils
from rl_zoo3.utils import create_test_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config.components import build_wrapper
from sb3_dueling_per.config.expressions import PYTHON_CONFIG_KEY, decode_objects
from sb3_dueling_per.zoo.masking import MaskedPredictor, VecMaskTracker


def create_playback_env(env_id: str, *, hyperparams: dict[str, Any], env_kwargs: Any, **kwargs: Any) -> VecEnv:
    """Call `create_test_env` with decoded settings, and bind the env to the model that the script loads next."""
    utils.get_wrapper_class = build_wrapper  # type: ignore[assignment]
    env_kwargs = decode_objects("env_kwargs", env_kwargs, hyperparams.get(PYTHON_CONFIG_KEY))
    env = VecMaskTracker(create_test_env(env_id, hyperparams=hyperparams, env_kwargs=env_kwargs, **kwargs))
    for name, algorithm_class in utils.ALGOS.items():
        if isinstance(algorithm_class, type) and issubclass(algorithm_class, DuelingDoubleBase):
            utils.ALGOS[name] = _ModelLoader(algorithm_class, env)  # type: ignore[assignment]
    return env


class _ModelLoader:
    """Stands in for an algorithm class in the zoo's registry. The scripts call only its `load`."""

    def __init__(self, algorithm_class: type[DuelingDoubleBase], env: VecMaskTracker) -> None:
        self._algorithm_class, self._env = algorithm_class, env

    def load(self, path: str, **kwargs: Any) -> DuelingDoubleBase | MaskedPredictor:
        """Load with the env, which `HerReplayBuffer` requires and the model validates."""
        kwargs.setdefault("env", self._env)
        model = self._algorithm_class.load(path, **kwargs)
        return MaskedPredictor(model, self._env) if model.use_action_masks else model
