"""Each task's preset, within its budget."""

from typing import Any

import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import PolicyPredictor

from benchmarks import runs
from benchmarks.common import (
    NOT_MEASURED,
    PLATFORM_HEADER,
    SEEDS,
    Result,
    ResultStore,
    drop_platform,
    format_platform,
    format_ratio,
    format_table,
    group_by_name,
    run_in_subprocess,
)
from sb3_dueling_per.config import settings
from sb3_dueling_per.experiments.agent import FIRST_EVALUATION_SEED
from sb3_dueling_per.experiments.envs import make_envs

IMAGE_TASK_SEEDS, EPISODE_COUNT = SEEDS[:3], 200
DEATHMATCH, RANDOM_RUN_NAME = "DoomDeathmatch-v0", "random Deathmatch policy"
DQN_ALGO, QUANTILE_ALGO = "dueling_dqn", "dueling_qrdqn"
PONG, INVADERS, INVADERS_MINUTES = "ALE/Pong-v5", "SpaceInvadersNoFrameskip-v4", 30
INVADERS_PEER_NAME = f"{INVADERS}, SB3's DQN"
# Each task's budget and mark. A preset runs for its own `n_timesteps`, which must fit the budget.
DOOM_TASKS = {
    "DoomBasic-v0": ("1 minute", "75"),
    "HealthGathering-v0": ("5 minutes", "2,000"),
    "DefendCenter-v0": ("10 minutes", "23"),
    "DefendLine-v0": ("15 minutes", "35"),
    "HealthGatheringSupreme-v0": ("15 minutes", "1,900"),
    DEATHMATCH: ("15 minutes", "see below"),
    **dict.fromkeys(("TakeCover-v0", "MyWayHome-v0", "PredictPosition-v0"), ("", "")),
}
ATARI_MINUTES = {INVADERS: INVADERS_MINUTES, PONG: 20}
ATARI_EPISODE_COUNTS = {INVADERS: 100, PONG: 16}  # a game of Pong has at least 21 rallies
ATARI_TASKS = {
    PONG: (f"{ATARI_MINUTES[PONG]} minutes", "18"),
    INVADERS: (f"{INVADERS_MINUTES} minutes", "above SB3's DQN"),
    INVADERS_PEER_NAME: (f"{INVADERS_MINUTES} minutes", ""),
}
SEED_OVERRIDES = {"DefendCenter-v0": (201, 202, 203)}  # `IMAGE_TASK_SEEDS` were used in tuning this preset


def train_sb3_on_invaders(seed: int) -> Result:
    """Use rl_zoo3's Atari settings, with the warm-up and the exploration shortened to fit the budget."""
    preset = settings.read_settings(INVADERS, DQN_ALGO)
    kwargs: dict[str, Any] = {"buffer_size": 100_000, "learning_starts": 10_000, "target_update_interval": 1000}
    kwargs |= {"exploration_fraction": 5e-5, "exploration_final_eps": 0.01}
    model = DQN("CnnPolicy", make_envs(INVADERS, preset, 1), seed=seed, **kwargs)
    budget = runs.BudgetCallback(INVADERS_MINUTES)
    return runs.train_and_evaluate(model, budget, make_envs(INVADERS, preset, 8), ATARI_EPISODE_COUNTS[INVADERS])


def measure_kills(model: PolicyPredictor | None, env_kwargs: dict[str, Any]) -> float:
    """Return the mean kills in Deathmatch of the greedy `model`, or else of uniformly random actions."""
    kill_count = 0
    with gym.make(DEATHMATCH, **env_kwargs) as env:
        env.action_space.seed(0)
        for seed in range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + EPISODE_COUNT):
            (observation, info), is_done = env.reset(seed=seed), False
            while not is_done:
                action = model.predict(observation, deterministic=True)[0] if model else env.action_space.sample()
                observation, _, terminated, truncated, info = env.step(action)
                is_done = terminated or truncated
            kill_count += info["kills"]
    return kill_count / EPISODE_COUNT


def measure_random_kills() -> Result:
    env_kwargs = settings.read_settings(DEATHMATCH, DQN_ALGO)["env_kwargs"]
    return {"all buttons": measure_kills(None, {}), "the preset's buttons": measure_kills(None, env_kwargs)}


def train_preset(env_id: str, algo: str, seed: int) -> Result:
    """Return a result whose curve has only its last row."""
    flags = ["--algo", algo, "--seed", seed, "--episodes", ATARI_EPISODE_COUNTS.get(env_id, EPISODE_COUNT)]
    flags += ["--minutes", ATARI_MINUTES[env_id]] if env_id in ATARI_MINUTES else []
    snapshots: runs.Snapshots | None = [] if env_id == DEATHMATCH else None
    result = runs.run_cli_training(f"{env_id} {algo} {seed}", env_id, *flags, snapshots=snapshots)
    if snapshots:
        result["kills"] = measure_kills(snapshots[-1][1], settings.read_settings(env_id, algo)["env_kwargs"])
    return result | {"curve": result["curve"][-1:]}


def measure_section(store: ResultStore) -> None:
    task_seeds = dict.fromkeys([*DOOM_TASKS, *ATARI_MINUTES], IMAGE_TASK_SEEDS)
    for env_id, seeds in (task_seeds | SEED_OVERRIDES).items():
        for seed in seeds:
            store.measure_run(f"{env_id}, seed {seed}", train_preset, env_id, DQN_ALGO, seed)
            if env_id in DOOM_TASKS:
                store.measure_run(f"{env_id}, {QUANTILE_ALGO}, seed {seed}", train_preset, env_id, QUANTILE_ALGO, seed)
    store.measure_run(RANDOM_RUN_NAME, measure_random_kills)
    for seed in IMAGE_TASK_SEEDS:
        store.measure_run(f"{INVADERS_PEER_NAME}, seed {seed}", run_in_subprocess, train_sb3_on_invaders, seed)


def _format_group(group: list[Result] | None) -> list[Any]:
    if not group:
        return [NOT_MEASURED]
    format_spec = ".2f" if all(abs(result["mean_score"]) <= 1 for result in group) else ",.1f"
    return [
        runs.format_per_seed(group, "mean_score", format_spec),
        group[0]["episodes"],
        *runs.format_cost(group),
        *format_platform(group),
    ]


def _format_kills(group: list[Result] | None, baselines: Result | None) -> str:
    if not (group and baselines):
        return f"Kills in Deathmatch: {NOT_MEASURED}."
    kills = runs.format_per_seed(group, "kills", ".1f")
    rows = [
        [name, baseline, kills, " / ".join(format_ratio(result["kills"], baseline) for result in group)]
        for name, baseline in drop_platform(baselines).items()
    ]
    return format_table(["Deathmatch: a random policy with", "its kills", "ours, each seed", "ratio (mark: 5x)"], rows)


def format_section(results: dict[str, Result]) -> str:
    groups, tasks = group_by_name(results), DOOM_TASKS
    rows = [[name, *target, *_format_group(groups.get(name))] for name, target in (tasks | ATARI_TASKS).items()]
    quantile_rows = [[name, *_format_group(groups.get(f"{name}, {QUANTILE_ALGO}"))] for name in tasks]
    header = ["score, each seed", "episodes", *runs.COST_HEADER, *PLATFORM_HEADER]
    return (
        format_table(["task", "budget", "mark", *header], rows)
        + f"\n\n{_format_kills(groups.get(DEATHMATCH), results.get(RANDOM_RUN_NAME))}"
        + f"\n\nThe same settings with `--algo {QUANTILE_ALGO}`:\n\n"
        + format_table(["task", *header], quantile_rows)
    )
