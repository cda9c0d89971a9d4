"""The default settings on a suite of tasks, with an ablation, and beside SB3's defaults."""

from typing import Any

from stable_baselines3 import DQN, PPO

from benchmarks.common import (
    NOT_MEASURED,
    PLATFORM_HEADER,
    Groups,
    ResultStore,
    format_platform,
    format_ratio,
    format_table,
    group_by_name,
)
from benchmarks.tasks import IMAGE_TASKS, UNSCALED_TASKS, UNSEEN_TASKS, VECTOR_TASKS
from benchmarks.trials import (
    INTERVAL_HEADER,
    SCORE_HEADER,
    Task,
    Variant,
    compute_median,
    format_interval,
    format_scores,
    format_verdict,
    measure_trials,
)
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN

type Trials = dict[str, tuple[Task, Variant]]

SEEDS = (301, 302, 303, 304, 305)  # seeds 101 to 103, 201 and 202 influenced the defaults
VECTOR_ENV_SEEDS = (501, 502, 503, 504, 505)  # with several envs, `SEEDS` and 401 to 403 influenced the defaults
SB3_SEEDS = ABLATION_SEEDS = UNSEEN_SEEDS = SEEDS[:1]
MAX_TIME_RATIO = 1.5
DEFAULT_VARIANT = Variant(DuelingDoubleDQN)
VECTOR_ENV_VARIANTS = {f"{n_envs} envs": Variant(DuelingDoubleDQN, n_envs=n_envs) for n_envs in (8, 16)}
REPEATED_CALL_VARIANTS = {"20 calls": Variant(DuelingDoubleDQN, call_count=20)}
ABLATION_VARIANTS = {
    "no double-Q": Variant(DuelingDoubleDQN, {"double_q": False}),
    "no dueling": Variant(DuelingDoubleDQN, {"dueling": False}),
    "no priorities": Variant(DuelingDoubleDQN, {"per_alpha": 0}),
    "no fixed target": Variant(DuelingDoubleDQN, {"target_update_interval": 1}),
}
UNSEEN_VARIANTS = {"DuelingDoubleDQN": DEFAULT_VARIANT, "SB3's DQN": Variant(DQN), "PPO": Variant(PPO)}


def define_trials(group: str, tasks: dict[str, Task], variants: Variant | dict[str, Variant]) -> Trials:
    """Name each combination `GROUP, TASK`, or `GROUP, TASK, VARIANT` if `variants` is a dict."""
    if isinstance(variants, Variant):
        return {f"{group}, {name}": (task, variants) for name, task in tasks.items()}
    return {
        f"{group}, {task_name}, {variant_name}": (task, variant)
        for task_name, task in tasks.items()
        for variant_name, variant in variants.items()
    }


def _select_tasks(*names: str) -> dict[str, Task]:
    return {name: VECTOR_TASKS[name] for name in names}


VECTOR_TRIALS = define_trials("suite", VECTOR_TASKS, DEFAULT_VARIANT)
IMAGE_TRIALS = define_trials("suite", IMAGE_TASKS, DEFAULT_VARIANT)
SB3_TRIALS = define_trials("sb3", VECTOR_TASKS, Variant(DQN))
QUANTILE_TRIALS = define_trials(
    "quantile", _select_tasks("CartPole-v1", "LunarLander-v3", "FrozenLake-v1"), Variant(DuelingDoubleQRDQN)
)
ROBUSTNESS_TASKS = _select_tasks("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1")
VECTOR_ENV_TRIALS = define_trials("robustness", ROBUSTNESS_TASKS, VECTOR_ENV_VARIANTS)
REPEATED_CALL_TRIALS = define_trials("robustness", ROBUSTNESS_TASKS, REPEATED_CALL_VARIANTS)
ABLATION_TRIALS = define_trials("ablation", UNSCALED_TASKS, ABLATION_VARIANTS)
UNSEEN_TRIALS = define_trials("unseen", UNSEEN_TASKS, UNSEEN_VARIANTS)


def measure_section(store: ResultStore) -> None:
    measure_trials(store, VECTOR_TRIALS, SEEDS)
    measure_trials(store, SB3_TRIALS, SB3_SEEDS)
    measure_trials(store, QUANTILE_TRIALS, SEEDS)
    measure_trials(store, VECTOR_ENV_TRIALS, VECTOR_ENV_SEEDS)
    measure_trials(store, REPEATED_CALL_TRIALS, SEEDS)
    measure_trials(store, ABLATION_TRIALS, ABLATION_SEEDS)
    measure_trials(store, UNSEEN_TRIALS, UNSEEN_SEEDS)
    measure_trials(store, IMAGE_TRIALS, SEEDS)


def format_section(results: dict[str, Any]) -> str:
    groups = group_by_name(results)
    tables = {
        "The suite": _format_mark_table(groups, VECTOR_TRIALS | IMAGE_TRIALS),
        "Time beside SB3's DQN": _format_time_table(groups),
        "`DuelingDoubleQRDQN`": _format_mark_table(groups, QUANTILE_TRIALS),
        "Several envs, and several calls of `learn`": _format_mark_table(
            groups, VECTOR_ENV_TRIALS | REPEATED_CALL_TRIALS
        ),
        "Each idea off in turn": _format_ablation_table(groups),
        "Tasks that were not used in tuning": _format_unseen_table(groups),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in tables.items())


def _format_mark_table(groups: Groups, trials: Trials) -> str:
    rows = []
    for name, (task, _) in trials.items():
        assert task.mark is not None
        group, mark = groups.get(name, []), f"{task.mark:.0%}" if task.scores_success else f"{task.mark:g}"
        row = [name.partition(", ")[2], task.step_count, mark, *format_scores(group, task)]
        if group:
            seconds = f"{compute_median(group, 'cpu_seconds'):,.0f}"
            if name in IMAGE_TRIALS:  # the engine's CPU time is that of a child process
                seconds += f" ({compute_median(group, 'wall_seconds'):,.0f} wall-clock)"
            verdict = format_verdict(compute_median(group) >= task.mark)
            row += [verdict, format_interval(group, task), seconds, *format_platform(group)]
        rows.append(row)
    header = ["task", "steps", "mark", *SCORE_HEADER, "reached", INTERVAL_HEADER, "CPU seconds", *PLATFORM_HEADER]
    return format_table(header, rows)


def _format_time_table(groups: Groups) -> str:
    rows = []
    for name, task in VECTOR_TASKS.items():
        own_group, sb3_group = groups.get(f"suite, {name}", []), groups.get(f"sb3, {name}", [])
        row: list[Any] = [name, *format_scores(sb3_group, task)[:2]]
        if sb3_group:
            sb3_seconds, cpu_names = compute_median(sb3_group, "cpu_seconds"), {each["cpu"] for each in sb3_group}
            row.append(sb3_seconds)
            if own_group := [result for result in own_group if {result["cpu"]} == cpu_names]:
                seconds = compute_median(own_group, "cpu_seconds")
                verdict = format_verdict(seconds <= MAX_TIME_RATIO * sb3_seconds)
                row += [seconds, format_ratio(seconds, sb3_seconds), verdict, *format_platform(own_group + sb3_group)]
            else:
                row.append(NOT_MEASURED)
        rows.append(row)
    header = ["task", "SB3's seeds", "SB3's score", "SB3's CPU seconds", "ours", "ratio", f"within {MAX_TIME_RATIO}x"]
    return format_table([*header, *PLATFORM_HEADER], rows)


def _format_ablation_table(groups: Groups) -> str:
    rows = []
    for name, task in UNSCALED_TASKS.items():
        ablated_groups = [groups.get(f"ablation, {name}, {variant}", []) for variant in ABLATION_VARIANTS]
        seeds = {result["seed"] for group in ablated_groups for result in group} or set(ABLATION_SEEDS)
        baseline = [result for result in groups.get(f"suite, {name}", []) if result["seed"] in seeds]
        cells = []
        for group in (baseline, *ablated_groups):
            scores = {result["seed"]: format(result["score"], task.score_format) for result in group}
            cell = " / ".join(scores.get(seed, NOT_MEASURED) for seed in sorted(seeds))
            cells.append("; ".join(filter(None, [cell, format_interval(group, task)])))
        platform = format_platform([result for group in (baseline, *ablated_groups) for result in group])
        rows.append([name, f"{task.mark:g}", ", ".join(map(str, sorted(seeds))), *cells, *platform])
    return format_table(["task", "mark", "seeds", "everything on", *ABLATION_VARIANTS, *PLATFORM_HEADER], rows)


def _format_unseen_table(groups: Groups) -> str:
    rows = []
    for name, (task, _) in UNSEEN_TRIALS.items():
        group = groups.get(name, [])
        step_count = compute_median(group, "steps") if group else task.step_count  # PPO completes its last rollout
        row = [*name.split(", ")[1:], step_count, *format_scores(group, task)]
        rows.append([*row, compute_median(group, "cpu_seconds"), *format_platform(group)] if group else row)
    return format_table(["task", "algorithm", "steps", *SCORE_HEADER, "CPU seconds", *PLATFORM_HEADER], rows)
