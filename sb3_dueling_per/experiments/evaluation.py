"""Greedy evaluation, with confidence intervals."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per.algorithm.action_masks import get_action_masks
from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.agent import MAX_EVALUATION_ENVS, Agent
from sb3_dueling_per.experiments.episodes import Episode, list_successes
from sb3_dueling_per.experiments.progress import ProgressDisplay
from sb3_dueling_per.experiments.statistics import estimate_interquartile_mean, estimate_mean, estimate_proportion
from sb3_dueling_per.replay.buffer import DISCARD

type Result = dict[str, Any]  # the contents of evaluation.json


def evaluate_agent(
    agent: Agent, episode_count: int, seed: int = 0, skill: int | None = None, max_episode_steps: int | None = None
) -> Result:
    """Summarize `episode_count` greedy episodes. The other parameters are those of `Agent.make_evaluation_env`."""
    envs = agent.make_evaluation_env(min(episode_count, MAX_EVALUATION_ENVS), seed, skill, max_episode_steps)
    with closing(envs), ProgressDisplay() as display:

        def show_progress(finished_count: int, step_count: int) -> None:
            if display.is_due():
                text = f"evaluated {finished_count:,} of {episode_count:,} episodes, {step_count:,} steps"
                display.show_progress(finished_count / episode_count, text)

        return summarize_episodes(run_episodes(agent.model, envs, episode_count, show_progress))


def evaluate_run(directory: Path, episode_count: int) -> dict[str, Result]:
    """Evaluate `model.zip` and any `best_model.zip` in `directory`, and write and return the result of each."""
    results = {}
    with run_directory.lock_directory(directory):
        max_episode_steps = run_directory.RunConfig.load(directory).max_episode_steps
        for model_name, result_name in run_directory.RESULT_FILES.items():
            if (directory / model_name).is_file():
                agent = Agent.load(directory / model_name)
                results[model_name] = evaluate_agent(agent, episode_count, max_episode_steps=max_episode_steps)
                run_directory.write_json(directory / result_name, results[model_name])
    return results


def read_result(path: Path) -> Result | None:
    """Return the result that `evaluate_run` wrote to `path`, or `None` if the file does not exist."""
    return json.loads(path.read_bytes()) if path.is_file() else None


def select_greedy_actions(
    model: Any, envs: VecEnv, observations: Any, infos: Any = None, dones: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the actions of `model.predict`, and the `(n_envs, mask_size)` masks if the model uses them.

    `observations`, `infos` and `dones` are the results of the last `envs.step`. After a reset, omit the last two.
    """
    if not getattr(model, "use_action_masks", False):
        return model.predict(observations, deterministic=True)[0], None
    masks = get_action_masks(envs, infos, dones)
    return model.predict(observations, deterministic=True, action_masks=masks)[0], masks


def run_episodes(
    model: Any, envs: VecEnv, episode_count: int, on_step: Callable[[int, int], None] | None = None
) -> list[Episode]:
    """Run greedy episodes. Each env has a fixed quota, since taking the first to finish would favor short episodes.

    :param model: Any object with SB3's `predict`.
    :param envs: Envs with a `Monitor`.
    :param episode_count: The total number of episodes.
    :param on_step: Called after each step with the numbers of finished episodes and of env steps.
    """
    remaining_counts = [len(range(index, episode_count, envs.num_envs)) for index in range(envs.num_envs)]
    episodes: list[Episode] = []
    observations, infos, dones, step_count = envs.reset(), None, None, 0
    while any(remaining_counts):
        observations, _, dones, infos = envs.step(select_greedy_actions(model, envs, observations, infos, dones)[0])
        step_count += envs.num_envs
        for index, info in enumerate(infos):
            if remaining_counts[index] and "episode" in info and not info.get(DISCARD):
                remaining_counts[index] -= 1
                episodes.append(Episode.from_info(info))
        if on_step is not None:
            on_step(len(episodes), step_count)
    return episodes


def summarize_episodes(episodes: list[Episode]) -> Result:
    """Return the mean score and the success rate of `episodes`, with 95% intervals."""
    scores, successes = [episode.score for episode in episodes], list_successes(episodes)
    mean_score, *score_interval = map(float, estimate_mean(scores))
    success_rate, *success_interval = estimate_proportion(sum(successes), len(successes)) if successes else [None]
    return {
        "episodes": len(episodes),
        "mean_score": mean_score,
        "std_score": float(np.std(scores)),
        "score_interval": score_interval if len(episodes) > 1 else None,
        "success_rate": success_rate,
        "success_interval": success_interval or None,
        "step_limit_episodes": sum(episode.reached_step_limit for episode in episodes),
    }


def aggregate_results(results: list[Result]) -> Result:
    """Return the interquartile means of `results`, one per seed, under the same keys and with bootstrap intervals."""
    aggregate: Result = {"seeds": len(results)}
    for key in ("episodes", "step_limit_episodes"):
        aggregate[key] = sum(result.get(key, 0) for result in results)
    for key, interval_key in (("mean_score", "score_interval"), ("success_rate", "success_interval")):
        aggregate[key] = aggregate[interval_key] = None
        if any(result[key] is not None for result in results):  # a seed that never reported success has a rate of 0
            estimate = estimate_interquartile_mean([result[key] or 0 for result in results])
            aggregate[key], *aggregate[interval_key] = map(float, estimate)
    return aggregate


def format_result(result: Result) -> str:
    """Format a result of `summarize_episodes` or `aggregate_results` as one line."""
    if "seeds" in result:
        text = f"Interquartile mean of {result['seeds']} seeds: score {result['mean_score']:,.1f}"
    else:
        text = f"{result['episodes']:,} new episodes: score {result['mean_score']:,.1f} ± {result['std_score']:,.1f}"
    if result["score_interval"]:
        text += " (95% interval of the mean {:,.1f} to {:,.1f})".format(*result["score_interval"])
    if result["success_rate"] is not None:
        text += ", success {:.1%} ({:.1%} to {:.1%})".format(result["success_rate"], *result["success_interval"])
    return text + format_step_limit_count(result["step_limit_episodes"])


def format_step_limit_count(episode_count: int) -> str:
    """Return a clause that reports `episode_count` episodes at the step limit, or "" if there are none."""
    noun = "episode" if episode_count == 1 else "episodes"
    return f"; {episode_count:,} {noun} reached the step limit (see --max-episode-steps)" if episode_count else ""
