"""In-process, single-threaded training runs: their definition, evaluation and table cells."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.common import NOT_MEASURED, SEEDS, Result, ResultStore, format_seeds
from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.experiments.agent import FIRST_EVALUATION_SEED
from sb3_dueling_per.experiments.evaluation import run_episodes
from sb3_dueling_per.experiments.statistics import estimate_interquartile_mean

EVALUATION_ENV_COUNT = 10
WARM_UP_STEPS = 144  # past `learning_starts` with up to 16 envs, so that the acting and update kernels are loaded
SCORE_HEADER = ["seeds", "score, each seed", "median"]
INTERVAL_HEADER = "interquartile mean (95% interval)"


@dataclass(frozen=True)
class Task:
    """An env, a step budget and a scoring method.

    :param make_env: Builds a training env.
    :param step_count: The budget.
    :param mark: The score that the median seed must reach.
    :param make_evaluation_envs: By default, `EVALUATION_ENV_COUNT` envs from `make_env`.
    :param is_tabular: Score the exact expected return, from the transition table of a Gymnasium toy-text env.
    :param scores_success: Score the success rate instead of the mean return.
    :param model_kwargs: Constructor arguments that the task requires of every algorithm.
    """

    make_env: Callable[[], gym.Env]
    step_count: int
    mark: float | None = None
    make_evaluation_envs: Callable[[], VecEnv] | None = None
    is_tabular: bool = False
    scores_success: bool = False
    episode_count: int = 100
    policy: str = "MlpPolicy"
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    score_format: str = ",.1f"


@dataclass(frozen=True)
class Variant:
    """An algorithm, and how it is called.

    :param call_count: The number of `learn` calls that share the budget.
    :param budget_fraction: The fraction of the task's `step_count` to train for.
    :param uses_masks: Whether `predict` takes `action_masks`.
    """

    algorithm: type[BaseAlgorithm]
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    call_count: int = 1
    budget_fraction: float = 1.0
    uses_masks: bool = False


@contextmanager
def use_one_thread() -> Iterator[None]:
    thread_count = th.get_num_threads()
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(thread_count)


def measure_trials(store: ResultStore, trials: Mapping[str, tuple[Task, Variant]], seeds: tuple[int, ...]) -> None:
    """Store the run `NAME, seed N` for each name in `trials` and each seed. Every name runs before the next seed."""
    with use_one_thread():
        for seed in seeds:
            for name, (task, variant) in trials.items():
                store.measure_run(f"{name}, seed {seed}", run_trial, task, variant, seed)


def run_trial(task: Task, variant: Variant, seed: int) -> dict[str, Any]:
    """Train and evaluate one model. The times cover `learn` only, and exclude the loading of Numba's kernels."""
    if issubclass(variant.algorithm, DuelingDoubleBase):
        with _build_model(task, variant, seed) as model:
            model.learn(WARM_UP_STEPS)
    with _build_model(task, variant, seed) as model:
        steps_per_call = round(task.step_count * variant.budget_fraction) // variant.call_count
        gc.collect()
        start_cpu_time, start_wall_time = time.process_time(), time.perf_counter()
        for _ in range(variant.call_count):
            model.learn(steps_per_call, reset_num_timesteps=variant.call_count == 1)
        cpu_seconds, wall_seconds = time.process_time() - start_cpu_time, time.perf_counter() - start_wall_time
    return {
        "score": evaluate_model(model, task, variant.uses_masks),
        "cpu_seconds": cpu_seconds,
        "wall_seconds": wall_seconds,
        "steps": model.num_timesteps,
    }


@contextmanager
def _build_model(task: Task, variant: Variant, seed: int) -> Iterator[BaseAlgorithm]:
    with closing(task.make_env() if variant.n_envs == 1 else make_vec_env(task.make_env, variant.n_envs)) as env:
        yield variant.algorithm(task.policy, env, seed=seed, device="cpu", **task.model_kwargs, **variant.model_kwargs)


def evaluate_model(model: BaseAlgorithm, task: Task, uses_masks: bool = False) -> float:
    """Return the score of the greedy policy, on episodes whose seeds no training run uses."""
    if task.is_tabular:
        with task.make_env() as env:
            return compute_expected_return(model, env, uses_masks)
    make_envs = task.make_evaluation_envs or (lambda: make_vec_env(task.make_env, EVALUATION_ENV_COUNT))
    with closing(make_envs()) as envs:
        envs.seed(FIRST_EVALUATION_SEED)
        predictor = SimpleNamespace(predict=model.predict, use_action_masks=uses_masks)
        episodes = run_episodes(predictor, envs, task.episode_count)
    return statistics.fmean(bool(each.is_success) if task.scores_success else each.score for each in episodes)


def compute_expected_return(model: Any, env: Any, uses_masks: bool = False) -> float:
    """Return the greedy policy's undiscounted return within the time limit of `env`, by dynamic programming."""
    mdp, states = env.unwrapped, np.arange(env.observation_space.n)
    kwargs = {"action_masks": np.array([mdp.action_mask(state) for state in states], bool)} if uses_masks else {}
    actions, _ = model.predict(states, deterministic=True, **kwargs)
    transition_matrix, expected_rewards = np.zeros((len(states), len(states))), np.zeros(len(states))
    for state, action in zip(states, actions, strict=True):
        for probability, next_state, reward, terminated in mdp.P[state][action]:
            expected_rewards[state] += probability * reward
            transition_matrix[state, next_state] += probability * (not terminated)
    values = np.zeros(len(states))
    for _ in range(env.spec.max_episode_steps):
        values = expected_rewards + transition_matrix @ values
    return float(mdp.initial_state_distrib @ values)


def compute_median(group: list[Result], key: str = "score") -> float:
    return float(statistics.median(result[key] for result in group))


def format_scores(group: list[Result], task: Task) -> list[str]:
    """Return the cells under `SCORE_HEADER`."""
    if not group:
        return ["", NOT_MEASURED, ""]
    scores = " / ".join(format(result["score"], task.score_format) for result in group)
    return [format_seeds(group), scores, format(compute_median(group), task.score_format)]


def format_interval(group: list[Result], task: Task) -> str:
    """Return the cell under `INTERVAL_HEADER`, which is empty for fewer than five seeds."""
    if len(group) < len(SEEDS):
        return ""
    estimate = estimate_interquartile_mean([result["score"] for result in group])
    return "{} ({} to {})".format(*(format(value, task.score_format) for value in estimate))


def format_verdict(is_reached: bool) -> str:
    return "yes" if is_reached else "**no**"
