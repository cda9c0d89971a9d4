"""Evaluates a model during training, and keeps the best one."""

import math
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.experiments.agent import FIRST_SELECTION_SEED, MAX_EVALUATION_ENVS, Agent
from sb3_dueling_per.experiments.budget import Budget
from sb3_dueling_per.experiments.episodes import Episode, list_successes
from sb3_dueling_per.experiments.evaluation import run_episodes
from sb3_dueling_per.experiments.logs import EVAL_SCORE, EVAL_SUCCESS_RATE, MINUTES, STEPS
from sb3_dueling_per.experiments.model_files import read_metadata, save_best_model
from sb3_dueling_per.experiments.progress import ProgressDisplay
from sb3_dueling_per.experiments.run_directory import BEST_MODEL_FILE, RunConfig


class _StopSignalError(Exception):
    """Aborts an evaluation, so that a signal does not delay the checkpoint."""


class ModelSelectionCallback(BaseCallback):
    """Evaluates every `config.eval_freq` steps and at the end, always on the same episodes.

    Those episodes are disjoint from the ones that `evaluate_agent` runs. Of equal scores, the later model is kept.
    """

    model: DuelingDoubleBase

    def __init__(self, config: RunConfig, directory: Path, budget: Budget, display: ProgressDisplay) -> None:
        super().__init__()
        assert config.eval_freq is not None
        self._config, self._directory, self._budget, self._display = config, directory, budget, display
        self._interval_steps = config.eval_freq
        path = directory / BEST_MODEL_FILE
        self._best_score = (read_metadata(path) if path.is_file() else {}).get("selection_score", -math.inf)

    def _on_training_start(self) -> None:
        self._last_evaluation_step = self.model.num_timesteps

    def _on_step(self) -> bool:
        if self.model.num_timesteps // self._interval_steps > self._last_evaluation_step // self._interval_steps:
            self._evaluate_model()
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps > self._last_evaluation_step and self._budget.stop_signal is None:
            self._evaluate_model()

    def _evaluate_model(self) -> None:
        self._last_evaluation_step = self.model.num_timesteps
        with suppress(_StopSignalError):
            episodes = self._run_selection_episodes()
            score = float(np.mean([episode.score for episode in episodes]))
            self.logger.record(EVAL_SCORE, score)
            if successes := list_successes(episodes):
                self.logger.record(EVAL_SUCCESS_RATE, np.mean(successes))
            self.logger.record("eval/step_limit_episodes", sum(episode.reached_step_limit for episode in episodes))
            self.logger.record(STEPS, self.model.num_timesteps, exclude="tensorboard")
            self.logger.record(MINUTES, self._budget.get_elapsed_seconds() / 60)
            self.logger.dump(self.model.num_timesteps)
            if score >= self._best_score:
                save_best_model(self.model, self._config, self._directory, score)
                self._best_score = score

    def _run_selection_episodes(self) -> list[Episode]:
        config = self._config
        agent = Agent(self.model, config.env_id, config.settings)
        n_envs = min(config.eval_episodes, MAX_EVALUATION_ENVS)
        with (
            _preserve_random_state(),
            closing(agent.make_evaluation_env(n_envs, max_episode_steps=config.max_episode_steps)) as envs,
        ):
            envs.seed(FIRST_SELECTION_SEED)
            return run_episodes(self.model, envs, config.eval_episodes, self._on_evaluation_step)

    def _on_evaluation_step(self, finished_count: int, step_count: int) -> None:
        if self._budget.stop_signal is not None:
            raise _StopSignalError
        if self._display.is_due():
            text = f"evaluated {finished_count:,} of {self._config.eval_episodes:,} episodes, {step_count:,} steps"
            self._display.show_progress(self._budget.get_progress(), text)


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global generators, which an env may use, so that evaluation does not alter training."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), th.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        th.set_rng_state(torch_state)
