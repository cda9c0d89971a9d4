"""A trained model, together with the settings that build its env."""

import pickle
import zipfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from doom_envs.registration import is_doom
from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config import DEFAULT_ENV
from sb3_dueling_per.config.settings import Settings, get_algorithm_class, read_settings, resolve_settings
from sb3_dueling_per.experiments.envs import make_envs, qualify_overrides
from sb3_dueling_per.experiments.model_sources import detect_algorithm, find_model_source
from sb3_dueling_per.pretrained import load_agent

PRETRAINED = "pretrained"
DEFAULT_MAX_EPISODE_STEPS = 10_000
MAX_EVALUATION_ENVS = 8  # independent of the core count, so that a seed determines the result on every machine
# Training seeds are at most 2**31 + MAX_ENVS. These two ranges are above them, and below NumPy's limit of 2**32.
FIRST_SELECTION_SEED = 2**31 + 2**29  # the episodes that select best_model.zip
FIRST_EVALUATION_SEED = 2**31 + 2**30


@dataclass
class Agent:
    """A model, and the arguments of `make_envs` that build its env."""

    model: DuelingDoubleBase
    env_id: str
    settings: Settings

    @property
    def normalizer(self) -> VecNormalize | None:
        """The `VecNormalize` whose statistics the model's inputs require."""
        return self.model.get_vec_normalize_env()

    @property
    def pickled_normalizer(self) -> bytes | None:
        """A snapshot of `normalizer`, for `make_envs`."""
        return None if self.normalizer is None else pickle.dumps(self.normalizer)

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        env_id: str | None = None,
        conf_file: str | Path | None = None,
        overrides: Mapping[str, Any] = {},
    ) -> Self:
        """Load a model on the CPU, and check it against its env.

        :param path: A run directory, an rl_zoo3 run directory or a model file. `None` or the string "pretrained"
            selects the pretrained agent.
        :param env_id: Overrides the stored id. Required if `path` stores none.
        :param conf_file: A settings file that replaces the stored settings.
        :param overrides: Individual settings, applied last.
        """
        source = None if path is None or path == PRETRAINED else find_model_source(Path(path), env_id)
        env_id = source.env_id if source else env_id or DEFAULT_ENV
        algo = detect_algorithm(source.path) if source else "dueling_dqn"
        settings, normalizer = (source.settings, source.pickled_normalizer) if source else ({}, None)
        if conf_file is not None:
            settings = read_settings(env_id, algo, conf_file, qualify_overrides(overrides, env_id))
        elif overrides:
            resolved = resolve_settings(settings, env_id, qualify_overrides(overrides, env_id))
            default_keys = {"n_timesteps", "n_envs"} - settings.keys()  # which only the settings of a run have
            settings = {key: value for key, value in resolved.items() if key not in default_keys}
        if overrides.get("normalize") is False:
            normalizer = None
        elif bool(settings.get("normalize")) != (normalizer is not None):
            raise ValueError(f"normalize must be {normalizer is not None}, as it was when the model was trained")
        with closing(make_envs(env_id, settings, 1, normalizer)) as envs:
            if source is None:
                return cls(load_agent(envs, device="cpu"), env_id, settings)
            try:
                # A verbose model would print to stdout, which `evaluate --json` reserves for its result.
                model = get_algorithm_class(algo).load(source.path, envs, "cpu", custom_objects={"verbose": 0})
            except (ValueError, zipfile.BadZipFile) as error:
                raise ValueError(f"Cannot load {source.path} for {env_id}: {error}") from error
        return cls(model, env_id, settings)

    def make_evaluation_env(
        self,
        n_envs: int,
        seed: int = 0,
        skill: int | None = None,
        max_episode_steps: int | None = None,
        *,
        default_max_episode_steps: int = DEFAULT_MAX_EPISODE_STEPS,
        **env_kwargs: Any,
    ) -> VecEnv:
        """Build envs with frozen normalizer statistics, and with seeds that no training run uses.

        :param n_envs: At most `MAX_EVALUATION_ENVS` for different values of `seed` to select disjoint episodes.
        :param seed: Selects the episodes.
        :param skill: Overrides Doom's skill level.
        :param max_episode_steps: A step limit for any env.
        :param default_max_episode_steps: The step limit for an env without a time limit of its own.
        :param env_kwargs: Overrides items of the setting `env_kwargs`.
        """
        if skill is not None:
            if not is_doom(self.env_id):
                raise ValueError(f"--skill requires a Doom environment, not {self.env_id}")
            env_kwargs["skill"] = skill
        envs = make_envs(
            self.env_id,
            self.settings | {"monitor_kwargs": {}},  # `info_keywords` can be missing at the step limit
            n_envs,
            self.pickled_normalizer,
            max_episode_steps=max_episode_steps,
            default_max_episode_steps=default_max_episode_steps,
            env_kwargs=env_kwargs,
        )
        if normalizer := unwrap_vec_normalize(envs):
            normalizer.training = False
        envs.seed(FIRST_EVALUATION_SEED + seed * MAX_EVALUATION_ENVS % (2**32 - FIRST_EVALUATION_SEED))
        return envs
