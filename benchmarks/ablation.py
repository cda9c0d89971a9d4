"""Deadly Corridor with each idea turned off in turn, at equal steps."""

import numpy as np

from benchmarks import peers, runs
from benchmarks.common import (
    PLATFORM_HEADER,
    SEEDS,
    Result,
    ResultStore,
    format_platform,
    format_seeds,
    format_table,
    group_by_name,
    run_in_subprocess,
)
from sb3_dueling_per.experiments.logs import STEPS

ABLATION_SEEDS, STEP_COUNT = SEEDS[:3], 200_000
# With `dueling=false`, the default network would be SB3's NatureCNN with unfactored actions.
_SAME_NETWORK = "policy_kwargs=dict(features_extractor_class=CompactCNN, net_arch=[], action_factors=(5, 3, 2))"
VARIANTS = {
    "everything on": [],
    "no priorities": ["per_alpha=0"],
    "alpha 0.6, beta 0.4": ["per_alpha=0.6", "per_beta=0.4"],
    "no fixed target": ["target_update_interval=16"],  # one update, with 16 envs
    "no double-Q": ["double_q=false"],
    "no dueling": ["dueling=false", _SAME_NETWORK],
    "no n-step": ["n_steps=1"],
}
COLUMN_FORMATS = {"success_rate": ".1%", "mean_score": ",.0f", "value_bias": "+.2f"}


def measure_section(store: ResultStore) -> None:
    for seed in ABLATION_SEEDS:
        for name, overrides in VARIANTS.items():
            flags = ("--seed", seed, "--set", f"n_timesteps={STEP_COUNT}", "exploration_fraction=0.03", *overrides)
            store.measure_run(f"{name}, seed {seed}", runs.run_cli_training, f"{name} {seed}", *flags)
        store.measure_run(
            f"SB3's DQN, seed {seed}", run_in_subprocess, peers.train_tuned, "DQN", seed, None, STEP_COUNT
        )


def format_section(results: dict[str, Result]) -> str:
    groups = group_by_name(results)
    rows = [
        [
            name,
            format_seeds(group),
            f"{np.mean([result['success_rate'] for result in group]):.0%}",
            *(runs.format_per_seed(group, key, format_spec) for key, format_spec in COLUMN_FORMATS.items()),
            *format_platform(group),
        ]
        for name, group in groups.items()
    ]
    header = ["", "seeds", "wins, mean", "wins, each seed", "score", "value bias", *PLATFORM_HEADER]
    return f"{format_table(header, rows)}\n\n{runs.write_plot(groups, STEPS, 'ablation.png')}"
