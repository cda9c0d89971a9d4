"""The success rate on Deadly Corridor against wall-clock time, beside the peers."""

from benchmarks import peers, runs
from benchmarks.common import (
    PLATFORM_HEADER,
    ROOT,
    SEEDS,
    Result,
    ResultStore,
    format_platform,
    format_table,
    group_by_name,
    run_in_subprocess,
)
from sb3_dueling_per.experiments.logs import MINUTES

TIMED_RUN_NAME = "`train --minutes 5`"
RELEASE_RUN_NAME, RELEASE_COMMIT = "version 0.1.0", "66dafcf"
UNSHAPED_SEEDS = (201, 202, 203)  # a run of seed 101 informed those settings
PEER_BUDGETS = {"PPO": (5, 5), "DQN": (1, 8), "QR-DQN": (1, 8)}  # the number of seeds, and minutes


def run_timed_training(seed: int, minutes: int, commit: str | None = None) -> Result:
    """Train with the code of `commit`, by default with the checkout's."""
    snapshots: runs.Snapshots = []
    name, source_root = f"timed {minutes} {seed} {commit or 'checkout'}", runs.export_commit(commit) if commit else ROOT
    flags = ("--seed", seed, "--minutes", minutes)
    result = runs.run_cli_training(name, *flags, snapshots=snapshots, source_root=source_root)
    return runs.add_time_to_threshold(result, snapshots)


def measure_section(store: ResultStore) -> None:
    store.measure_run("`make train`, seed 0", runs.run_cli_training, "make train")
    for seed in SEEDS:
        store.measure_run(f"{TIMED_RUN_NAME}, seed {seed}", run_timed_training, seed, 5)
        store.measure_run(f"{RELEASE_RUN_NAME}, seed {seed}", run_timed_training, seed, 5, RELEASE_COMMIT)
        store.measure_run(f"`train --minutes 2`, seed {seed}", run_timed_training, seed, 2)
        for name, (seed_count, minutes) in PEER_BUDGETS.items():  # alternating, since the machine's speed drifts
            if seed in SEEDS[:seed_count]:
                arguments = peers.train_tuned, name, seed, minutes
                store.measure_run(f"{name}, tuned, seed {seed}", run_in_subprocess, *arguments)
    seed = SEEDS[0]
    for name in peers.ALGORITHMS:
        store.measure_run(f"{name}, untuned, seed {seed}", run_in_subprocess, peers.train_untuned, name, seed, 1)
    for seed in UNSHAPED_SEEDS:
        flags = ("--seed", seed, "--conf-file", "examples/unshaped.yml")
        store.measure_run(f'`reward="scenario"`, seed {seed}', runs.run_cli_training, f"unshaped {seed}", *flags)


def _format_time_to_threshold(result: Result) -> str:
    total_seconds = 60 * runs.get_curve(result)[-1][MINUTES]
    if result["seconds_to_threshold"] is None and result["success_rate"] < runs.SUCCESS_THRESHOLD:
        return f"over {total_seconds:.0f}"
    return f"{result['seconds_to_threshold'] or total_seconds:.0f}"


def format_section(results: dict[str, Result]) -> str:
    groups = group_by_name(results)
    rows = [
        [
            name,
            *runs.format_cost(group),
            group[0]["episodes"],
            runs.format_per_seed(group, "success_rate", ".1%"),
            runs.format_per_seed(group, "mean_score", ",.0f"),
            " / ".join(_format_time_to_threshold(result) for result in group if "seconds_to_threshold" in result),
            *format_platform(group),
        ]
        for name, group in groups.items()
    ]
    cpu_names = {result["cpu"] for result in groups.get(TIMED_RUN_NAME, ())}  # the x-axis is time
    plotted_groups = {
        "ours" if name == TIMED_RUN_NAME else name: group
        for name, group in groups.items()
        if (name in (TIMED_RUN_NAME, RELEASE_RUN_NAME) or name.endswith(", tuned"))
        and {result["cpu"] for result in group} == cpu_names
    }
    header = ["", *runs.COST_HEADER, "episodes", "wins, each seed", "score", "seconds to 90%", *PLATFORM_HEADER]
    return f"{format_table(header, rows)}\n\n{runs.write_plot(plotted_groups or groups, MINUTES, 'corridor.png')}"
