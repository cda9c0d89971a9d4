"""The tasks of the `defaults` section."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

import doom_envs
from benchmarks.common import CORRIDOR
from benchmarks.trials import EVALUATION_ENV_COUNT, Task

OBSERVATION_SCALE, OBSERVATION_OFFSET = 1000, 5000
MINATAR_EVALUATION_STEP_LIMIT = 2500  # MinAtar has no time limit


def make_reward_scaled_cartpole(scale: float) -> gym.Env:
    return TransformReward(gym.make("CartPole-v1"), lambda reward: scale * float(reward))


def make_observation_scaled_cartpole() -> gym.Env:
    space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    return TransformObservation(gym.make("CartPole-v1"), lambda x: OBSERVATION_SCALE * x + OBSERVATION_OFFSET, space)


def make_minatar(game: str) -> gym.Env:
    """Build the env that MinAtar registers as version 1, with the game's minimal action set."""
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def make_door_key() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def _define_task(env_id: str, step_count: int, mark: float, **kwargs: object) -> Task:
    return Task(partial(gym.make, env_id), step_count, mark, **kwargs)  # type: ignore[arg-type]


def _define_reward_scaled_task(scale: float) -> Task:
    unscaled_envs = partial(make_vec_env, _CARTPOLE.make_env, EVALUATION_ENV_COUNT)
    return replace(_CARTPOLE, make_env=partial(make_reward_scaled_cartpole, scale), make_evaluation_envs=unscaled_envs)


def _define_minatar_task(game: str) -> Task:
    def make_limited_env() -> gym.Env:
        return TimeLimit(make_minatar(game), MINATAR_EVALUATION_STEP_LIMIT)

    limited_envs = partial(make_vec_env, make_limited_env, EVALUATION_ENV_COUNT)
    return Task(partial(make_minatar, game), 50_000, make_evaluation_envs=limited_envs, score_format=".2f")


_CARTPOLE = _define_task("CartPole-v1", 30_000, 495)
UNSCALED_TASKS = {
    "CartPole-v1": _CARTPOLE,
    "Acrobot-v1": _define_task("Acrobot-v1", 50_000, -77),
    "MountainCar-v0": _define_task("MountainCar-v0", 100_000, -103),
    "LunarLander-v3": _define_task("LunarLander-v3", 100_000, 200),
    "FrozenLake-v1": _define_task("FrozenLake-v1", 50_000, 0.72, is_tabular=True, score_format=".3f"),
    "CliffWalking-v1": Task(partial(gym.make, "CliffWalking-v1", max_episode_steps=100), 30_000, -13, is_tabular=True),
    "Taxi-v4": _define_task("Taxi-v4", 100_000, 7.5, is_tabular=True, score_format=",.2f"),
}
VECTOR_TASKS = UNSCALED_TASKS | {
    "CartPole, rewards x1,000": _define_reward_scaled_task(1000),
    "CartPole, rewards x0.001": _define_reward_scaled_task(0.001),
    "CartPole, observations x1,000 + 5,000": replace(_CARTPOLE, make_env=make_observation_scaled_cartpole),
    "BitFlipping with HER": Task(
        partial(BitFlippingEnv, n_bits=10),
        1500,
        0.9,
        scores_success=True,
        policy="MultiInputPolicy",
        model_kwargs={
            "replay_buffer_class": HerReplayBuffer,
            "batch_size": 32,
            "train_freq": 1,
            "gradient_steps": 1,
            "learning_rate": 2e-3,
            "target_update_interval": 100,
        },
        score_format=".0%",
    ),
}
IMAGE_TASKS = {
    CORRIDOR: Task(
        partial(gym.make, CORRIDOR),
        500_000,
        0.95,
        make_evaluation_envs=partial(doom_envs.make_vec_env, CORRIDOR, 8),
        scores_success=True,
        episode_count=200,
        policy="CnnPolicy",
        score_format=".1%",
    )
}
UNSEEN_TASKS = {
    "MinAtar Breakout": _define_minatar_task("breakout"),
    "MinAtar Asterix": _define_minatar_task("asterix"),
    "MiniGrid-DoorKey-5x5-v0": Task(make_door_key, 30_000, score_format=".2f"),
    "highway-fast-v0": Task(partial(gym.make, "highway_env:highway-fast-v0"), 3000, episode_count=20),
}
