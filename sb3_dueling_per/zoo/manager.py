"""rl_zoo3's `ExperimentManager`, with this package's settings, vector env and search space."""

import argparse
import sys
from collections import OrderedDict
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState
from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from doom_envs.registration import is_doom
from doom_envs.vec_env import ThreadedVecEnv
from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config import settings
from sb3_dueling_per.config.components import build_callbacks, build_wrapper
from sb3_dueling_per.config.expressions import PYTHON_CONFIG_KEY, encode_objects
from sb3_dueling_per.config.settings import Settings
from sb3_dueling_per.experiments.agent import DEFAULT_MAX_EPISODE_STEPS
from sb3_dueling_per.experiments.atari import AtariVecEnv, get_vector_env_kwargs
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.zoo import storage
from sb3_dueling_per.zoo.masking import evaluate_policy_with_masks
from sb3_dueling_per.zoo.playback import create_playback_env
from sb3_dueling_per.zoo.search_space import SearchSpace
from sb3_dueling_per.zoo.study import bind_study_to_env, enqueue_preset, record_worker

_ALGORITHM_NAMES: dict[str, str] = {}  # from the zoo's `--algo` to a key of `ALGORITHMS`


def install_plugin(algorithm_names: dict[str, str]) -> None:
    """Register the algorithms with the zoo, and patch its scripts.

    :param algorithm_names: Maps each value of `--algo` to "dueling_dqn" or "dueling_qrdqn".
    """
    _ALGORITHM_NAMES.update(algorithm_names)
    utils.ALGOS.update({algo: settings.get_algorithm_class(name) for algo, name in algorithm_names.items()})
    callbacks.evaluate_policy = evaluate_policy_with_masks  # type: ignore[assignment]  # for every `EvalCallback`
    for script_name, attribute, replacement in (
        ("train", "ExperimentManager", _create_manager),
        ("enjoy", "create_test_env", create_playback_env),
    ):
        for module in (import_module(f"rl_zoo3.{script_name}"), sys.modules["__main__"]):
            if vars(module).keys() >= {script_name, attribute}:
                setattr(module, attribute, replacement)


def _create_manager(args: argparse.Namespace, algo: str, *other_args: Any, **kwargs: Any) -> ExperimentManager:
    manager = (Manager if algo in _ALGORITHM_NAMES else ExperimentManager)(args, algo, *other_args, **kwargs)
    if args.storage:
        args.storage = storage.hide_password(args.storage)
        if args.optimize_hyperparameters or args.trial_id is not None:
            manager.storage = storage.open_storage(args.storage)  # type: ignore[assignment]
    if is_doom(manager.env_name.gym_id) and manager.vec_env_class is DummyVecEnv:
        manager.vec_env_class = ThreadedVecEnv
    return manager


def _encode_flag_values(values: dict[str, Any] | None) -> Settings:
    """Encode what the zoo evaluated from `KEY:EXPRESSION` arguments."""
    expressions = {key: f"({text})" for key, _, text in (argument.partition(":") for argument in sys.argv)}
    return {key: encode_objects(value, expressions.get(key)) for key, value in (values or {}).items()}


class Manager(ExperimentManager):
    """Trains and tunes this package's algorithms."""

    def read_hyperparameters(self) -> tuple[Settings, Settings]:
        env_id = self.env_name.gym_id
        self.args.hyperparams = _encode_flag_values(self.custom_hyperparams)  # args.yml must be loadable
        overrides = self.args.hyperparams | {
            f"env_kwargs.{key}": value for key, value in _encode_flag_values(self.env_kwargs).items()
        }
        if self.n_timesteps > 0:
            overrides["n_timesteps"] = self.n_timesteps
        if self.trial_id is None:
            self._settings = settings.read_settings(env_id, _ALGORITHM_NAMES[self.algo], self.args.conf_file, overrides)
        else:
            self._settings = settings.resolve_settings(self._read_trial_settings(self.trial_id), env_id, overrides)
        self.args.env_kwargs = self._settings.get("env_kwargs")  # `record_video` reads them only from args.yml
        print("Settings:", {key: value for key, value in self._settings.items() if key != PYTHON_CONFIG_KEY})
        return deepcopy(self._settings), OrderedDict(sorted(self._settings.items()))

    def _preprocess_hyperparams(self, hyperparams: Settings) -> tuple[Settings, Any, Any, Any]:
        kwargs = settings.build_kwargs(hyperparams)
        self.eval_env_kwargs = kwargs.get("env_kwargs", {}) | (self._eval_env_kwargs_args or {})
        if is_doom(self.env_name.gym_id):  # evaluations, and so trials, are ranked by the scenario's own score
            self.eval_env_kwargs["reward"] = "scenario"
        # The zoo rejects some of the forms that these keys can take here.
        policy = {"policy": kwargs.pop("policy")} if "policy" in kwargs else {}
        for key in ("env_wrapper", "vec_env_wrapper", "callback"):
            kwargs.pop(key, None)
        return (
            super()._preprocess_hyperparams(kwargs)[0] | policy,
            build_wrapper(hyperparams, "env_wrapper"),
            [] if self.optimize_hyperparameters else build_callbacks(hyperparams),
            build_wrapper(hyperparams, "vec_env_wrapper"),
        )

    @staticmethod
    def _preprocess_schedules(hyperparams: Settings) -> Settings:
        return hyperparams  # `build_kwargs` has built them

    def _preprocess_action_noise(self, hyperparams: Settings, saved_hyperparams: Settings, env: VecEnv) -> Settings:
        """Select the policy. This is the zoo's only hook between the creation of the env and that of the model."""
        self._observation_space = env.observation_space
        for mapping in (hyperparams, saved_hyperparams, self._settings):
            mapping.setdefault("policy", settings.select_policy(env.observation_space))
        return hyperparams

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        """Evaluation envs get a step limit, since the zoo's may never end. Atari games train on `AtariVecEnv`."""
        env_id = self.env_name.gym_id
        envs: VecEnv
        if eval_env:
            excluded_keys = ("normalize", "frame_stack", "monitor_kwargs")
            envs = make_envs(
                env_id,
                {key: value for key, value in self._settings.items() if key not in excluded_keys},
                n_envs,
                default_max_episode_steps=DEFAULT_MAX_EPISODE_STEPS,
                env_kwargs=self.eval_env_kwargs,
            )
        elif self.vec_env_class is DummyVecEnv and (game_kwargs := get_vector_env_kwargs(env_id, self._settings)):
            envs = AtariVecEnv(game_kwargs, n_envs, None if no_log else self.save_path)
        else:
            return super().create_envs(n_envs, eval_env, no_log)
        envs.seed(self.seed)
        envs = self._maybe_normalize(envs, eval_env)
        if self.frame_stack is not None:
            envs = VecFrameStack(envs, self.frame_stack)
        return BaseAlgorithm._wrap_env(envs)  # transposes images, as for the training env

    def learn(self, model: Any) -> None:
        if isinstance(model, DuelingDoubleBase) and self.continue_training and model.replay_buffer is not None:
            model.learning_starts = max(model.learning_starts - model.replay_buffer.size() * model.n_envs, 0)
        super().learn(model)

    def hyperparameters_optimization(self) -> None:
        self._base_seed = self.seed
        fixed_keys = {key.partition(".")[0] for key in self.custom_hyperparams or {}}
        self._search_space = SearchSpace(self._settings, self._observation_space, fixed_keys)
        hyperparams_opt.HYPERPARAMS_SAMPLER[self.algo] = self._sample_model_kwargs  # type: ignore[assignment]
        study = optuna.create_study(**self._get_study_location(), direction="maximize", load_if_exists=True)
        bind_study_to_env(study, self.env_name.gym_id)
        enqueue_preset(study, self._search_space.get_preset_params())
        try:
            super().hyperparameters_optimization()
        except ValueError:
            if study.get_trials(states=[TrialState.COMPLETE]) or not study.get_trials(states=[TrialState.PRUNED]):
                raise
            causes = {trial.user_attrs.get("cause", "it was pruned") for trial in study.trials}
            raise SystemExit(f"No trial completed: {'; '.join(sorted(causes))}") from None

    def objective(self, trial: optuna.Trial) -> float:
        record_worker(trial)
        # A seed for each trial keeps workers from sampling the same values, even with the same --seed.
        self.seed = int(np.random.SeedSequence([self._base_seed, trial.number]).generate_state(1)[0] >> 1)
        trial.study.sampler = self._create_sampler(self.sampler)
        self.specified_callbacks = build_callbacks(self._settings)
        try:
            return super().objective(trial)
        except FloatingPointError as error:
            trial.set_user_attr("cause", str(error))
            raise optuna.TrialPruned from error
        except optuna.TrialPruned as pruned:
            if pruned.__cause__ is None:
                raise
            raise pruned.__cause__ from None  # the zoo would report a configuration error as a pruned trial

    def _sample_model_kwargs(self, trial: optuna.Trial, *_: Any) -> Settings:
        trial_settings = self._search_space.sample_settings(trial)
        trial.set_user_attr("settings", trial_settings)
        if "gamma" in trial_settings:  # as in a run with these settings
            self.normalize_kwargs["gamma"] = trial_settings["gamma"]
        return settings.build_model_kwargs(trial_settings)

    def _read_trial_settings(self, trial_id: int) -> Settings:
        trials = optuna.load_study(**self._get_study_location()).trials
        if not 0 <= trial_id < len(trials) or "settings" not in trials[trial_id].user_attrs:
            raise ValueError(f"The study {self.study_name!r} has no settings for --trial-id {trial_id}")
        return trials[trial_id].user_attrs["settings"]

    def _get_study_location(self) -> dict[str, Any]:
        if self.storage is None:
            default_storage = storage.get_default_storage(self.log_folder, self.algo)
            self.storage = storage.open_storage(default_storage)  # type: ignore[assignment]
        self.study_name = self.study_name or str(self.env_name)
        return {"storage": self.storage, "study_name": self.study_name}
