from contextlib import suppress

import numpy as np
import psutil


def run_episode(env, seed, action=None, max_steps=None, **reset_kwargs):
    """Return `(observation bytes, reward, terminated, truncated, info)` for the reset and each step."""
    env.action_space.seed(seed)
    observation, info = env.reset(seed=seed, **reset_kwargs)
    steps = [(to_bytes(observation), 0.0, False, False, info)]
    while not any(steps[-1][2:4]) and len(steps) - 1 != max_steps:
        observation, *result = env.step(env.action_space.sample() if action is None else action)
        steps.append((to_bytes(observation), *result))
    return steps


def to_bytes(observation):
    return b"".join(map(np.ndarray.tobytes, observation.values() if isinstance(observation, dict) else [observation]))


def find_action(env, meaning):
    return env.unwrapped.get_action_meanings().index(meaning)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
