"""Action masks beside `MaskablePPO`, and the speed of `learn` with masks and with `MultiDiscrete` actions."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Discrete, MultiDiscrete
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.common import (
    NOT_MEASURED,
    PLATFORM_HEADER,
    SEEDS,
    Groups,
    ResultStore,
    format_platform,
    format_table,
    group_by_name,
    make_learn_job,
    measure_throughput,
)
from benchmarks.knapsack import KnapsackEnv
from benchmarks.synthetic_env import SyntheticEnv
from benchmarks.trials import (
    EVALUATION_ENV_COUNT,
    INTERVAL_HEADER,
    SCORE_HEADER,
    Task,
    Variant,
    compute_median,
    format_interval,
    format_scores,
    format_verdict,
    measure_trials,
    use_one_thread,
)
from sb3_dueling_per import DuelingDoubleDQN

type SpeedCase = tuple[Callable[[], gym.Env], bool]  # an env, and `use_action_masks`

MIN_SPEED_RATIO = 0.85
STEPS_PER_ROUND = 1500
OWN_NAME, PEER_NAME = "DuelingDoubleDQN", "MaskablePPO"


def make_masked_taxi() -> gym.Env:
    """Expose Taxi's mask as `action_masks()`, which `MaskablePPO` requires."""
    env = gym.make("Taxi-v4")
    taxi: Any = env.unwrapped
    return ActionMasker(env, lambda _: taxi.action_mask(taxi.s))


def _define_mask_comparison(make_env: Callable[[], gym.Env]) -> tuple[SpeedCase, SpeedCase]:
    return (make_env, True), (make_env, False)


TASKS = {
    "Taxi-v4": Task(make_masked_taxi, 100_000, is_tabular=True, score_format=",.2f"),
    "knapsack": Task(
        KnapsackEnv,
        40_000,
        make_evaluation_envs=partial(make_vec_env, partial(KnapsackEnv, is_relative=True), EVALUATION_ENV_COUNT),
        score_format=".1%",
    ),
}
VARIANTS = {
    OWN_NAME: Variant(DuelingDoubleDQN, {"use_action_masks": True}, budget_fraction=0.5, uses_masks=True),
    PEER_NAME: Variant(MaskablePPO, uses_masks=True),
}
TRIALS = {
    f"score, {task_name}, {variant_name}": (task, variant)
    for task_name, task in TASKS.items()
    for variant_name, variant in VARIANTS.items()
}
# Each comparison's case with the feature, and its baseline.
SPEED_COMPARISONS: dict[str, tuple[SpeedCase, SpeedCase]] = {
    "masks against none, Taxi-v4": _define_mask_comparison(partial(gym.make, "Taxi-v4")),
    "masks against none, 4 actions": _define_mask_comparison(lambda: SyntheticEnv(Discrete(4))),
    "masks against none, 1,000 actions": _define_mask_comparison(lambda: SyntheticEnv(Discrete(1000))),
    "`MultiDiscrete([10] * 10)` against `Discrete(100)`": (
        (lambda: SyntheticEnv(MultiDiscrete([10] * 10)), False),
        (lambda: SyntheticEnv(Discrete(100)), False),
    ),
}


def measure_speed(feature: SpeedCase, baseline: SpeedCase) -> dict[str, Any]:
    """Return the steps per CPU second of `learn` in both cases, at the default settings."""
    jobs = {}
    for name, (make_env, uses_masks) in {"feature": feature, "baseline": baseline}.items():
        model = DuelingDoubleDQN("MlpPolicy", make_env(), seed=0, device="cpu", use_action_masks=uses_masks)
        jobs[name] = make_learn_job(model, STEPS_PER_ROUND)
    with use_one_thread():
        return measure_throughput(jobs, clock=time.process_time)


def measure_section(store: ResultStore) -> None:
    for name, cases in SPEED_COMPARISONS.items():
        store.measure_run(f"speed, {name}", measure_speed, *cases)
    measure_trials(store, TRIALS, SEEDS)


def format_section(results: dict[str, Any]) -> str:
    return f"{_format_score_table(group_by_name(results))}\n\n{_format_speed_table(results)}"


def _format_score_table(groups: Groups) -> str:
    rows = []
    for name, (task, variant) in TRIALS.items():
        group, (_, task_name, variant_name) = groups.get(name, []), name.split(", ")
        step_count = compute_median(group, "steps") if group else task.step_count * variant.budget_fraction
        row = [task_name, variant_name, step_count, *format_scores(group, task)]
        if group:
            peer_group, verdict = groups.get(f"score, {task_name}, {PEER_NAME}"), ""
            if peer_group and variant_name == OWN_NAME:
                verdict = format_verdict(compute_median(group) >= compute_median(peer_group))
            row += [verdict, format_interval(group, task), compute_median(group, "cpu_seconds")]
            row += format_platform(group)
        rows.append(row)
    header = ["task", "algorithm", "steps", *SCORE_HEADER, f"reaches {PEER_NAME}'s median", INTERVAL_HEADER]
    return format_table([*header, "CPU seconds", *PLATFORM_HEADER], rows)


def _format_speed_table(results: dict[str, Any]) -> str:
    rows = []
    for name in SPEED_COMPARISONS:
        if result := results.get(f"speed, {name}"):
            rates = result["feature"], result["baseline"]
            verdict = format_verdict(rates[0] >= MIN_SPEED_RATIO * rates[1])
            rows.append([name, *rates, f"{rates[0] / rates[1]:.3f}x", verdict, *format_platform([result])])
        else:
            rows.append([name, NOT_MEASURED])
    return format_table(
        ["`learn`", "steps/s", "baseline", "ratio", f"at least {MIN_SPEED_RATIO}x", *PLATFORM_HEADER], rows
    )
