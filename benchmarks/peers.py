"""SB3's and sb3-contrib's algorithms on the corridor: tuned on this package's env and network, or untuned."""

import contextlib
import tempfile
from typing import Any

from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

import doom_envs
from benchmarks.common import CORRIDOR, Result
from benchmarks.runs import BudgetCallback, add_time_to_threshold, train_and_evaluate
from sb3_dueling_per import CompactCNN

ALGORITHMS: dict[str, Any] = {"PPO": PPO, "DQN": DQN, "QR-DQN": QRDQN}
INITIAL_LEARNING_RATES = {"PPO": 2e-3, "DQN": 1e-3, "QR-DQN": 1e-3}
_Q_LEARNING_KWARGS = {
    **{"gamma": 0.98, "n_steps": 8, "batch_size": 128, "train_freq": 4, "buffer_size": 40_000},
    **{"target_update_interval": 1000, "learning_starts": 1000, "exploration_final_eps": 0.02},
    "exploration_fraction": 1.6e-5,  # 16,000 steps, of the `total_timesteps` that `train_and_evaluate` passes
}
_PPO_KWARGS = {"gamma": 0.98, "n_steps": 32, "batch_size": 128, "n_epochs": 4, "ent_coef": 0.01, "gae_lambda": 0.8}
TUNED_KWARGS = {"PPO": _PPO_KWARGS, "DQN": _Q_LEARNING_KWARGS, "QR-DQN": _Q_LEARNING_KWARGS}


def train_tuned(name: str, seed: int, minutes: float | None, step_count: int | None = None) -> Result:
    """Train with this package's vector env and network, and a learning rate that decays to zero like the preset's."""
    budget = BudgetCallback(minutes, step_count)
    policy_kwargs: dict[str, Any] = {"features_extractor_class": CompactCNN, "net_arch": []}
    if name == "QR-DQN":
        policy_kwargs["n_quantiles"] = 32
    model = ALGORITHMS[name](
        "CnnPolicy",
        doom_envs.make_vec_env(CORRIDOR, 16),
        lambda _: INITIAL_LEARNING_RATES[name] * budget.get_remaining_fraction(),
        policy_kwargs=policy_kwargs,
        seed=seed,
        **TUNED_KWARGS[name],
    )
    result = train_and_evaluate(model, budget, doom_envs.make_vec_env(CORRIDOR, 8), 200)
    return add_time_to_threshold(result, budget.snapshots) if minutes else result


def train_untuned(name: str, seed: int, minutes: float) -> Result:
    """Train with the default settings, on ViZDoom's own wrapper."""
    from benchmarks.upstream_env import make_upstream_env

    kwargs = {} if name == "PPO" else {"buffer_size": 50_000}  # the default would need 56 GB
    # ViZDoom writes files into the working directory.
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        model = ALGORITHMS[name]("CnnPolicy", make_upstream_env(), seed=seed, **kwargs)
        return train_and_evaluate(model, BudgetCallback(minutes), make_vec_env(make_upstream_env), 50, 100_000)
