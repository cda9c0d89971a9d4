import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.actions import ActionLayout

ROOT = Path(__file__).parents[1]
CORRIDOR = "DeadlyCorridor-v0"
VECTOR = spaces.Box(-np.inf, np.inf, (2,), np.float32)
# With these, and SB3's values for the other arguments, the update is SB3's.
ALL_OFF = {"double_q": False, "dueling": False, "per_alpha": 0, "advantage_learning": 0, "exploration_temperature": 0}


class CounterEnv(gym.Env):
    """The reward is 1, and episodes never end. The observation is (episode, step), or 0 if `constant_observation`."""

    observation_space = VECTOR
    action_space = spaces.Discrete(2)

    def __init__(self, constant_observation=False):
        self.constant_observation, self.episode, self.time = constant_observation, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        return self.get_observation(), 1.0, False, False, {}

    def get_observation(self):
        return np.float32([self.episode, self.time]) * (not self.constant_observation)


class RandomObservationEnv(gym.Env):
    """Random observations and action masks for any spaces, in episodes of 12 steps."""

    def __init__(self, space, action_space=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(3)

    def action_masks(self):
        choice_counts = ActionLayout(self.action_space).choice_counts
        return np.concatenate([self.np_random.permutation(count) < max(count - 1, 1) for count in choice_counts])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 3.0 * np.sum(action == 1), self.time == 12, False, {}


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def make_counting_buffer(size, rewards, ends=(), **kwargs):
    """A buffer whose transition `i` observes `(i, 0)`. `ends` maps a transition to "death" or "timeout"."""
    buffer = PrioritizedReplayBuffer(size, VECTOR, spaces.Discrete(2), "cpu", **kwargs)
    for i, reward in enumerate(rewards):
        add_counting_transition(buffer, i, reward, dict(ends).get(i))
    return buffer


def add_counting_transition(buffer, i, reward=0.0, end=None):
    info = {"TimeLimit.truncated": end == "timeout"}
    buffer.add(np.float32([[i, 0]]), np.float32([[i + 1, 0]]), np.array([0]), [reward], [end is not None], [info])


def flatten_parameters(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().cpu()


def run_python(*argv, **kwargs):
    """Run Python, and return the finished process with both streams in `stdout`."""
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300, **kwargs)


def run_python_checked(*argv, **kwargs):
    result = run_python(*argv, **kwargs)
    assert result.returncode == 0, result.stdout
    return result.stdout


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {seconds} s"
        time.sleep(0.05)
