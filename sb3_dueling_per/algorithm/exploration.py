"""Selects actions from Q-values, independently for each env, and decides how long to explore."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_dueling_per.jit import compile_kernel

MIN_SIGNAL_COUNT = 5


@dataclass
class ExplorationClock:
    """Counts the steps of `exploration_min_steps`. Saved models refer to this class by name.

    While every step has the same reward, all policies have the same value, and acting greedily learns nothing. So the
    clock pauses halfway until there have been five signals: other rewards, or terminations of a non-zero reward stream.
    """

    first_reward: float | None = None
    signal_count: int = 0
    paused_steps: int = 0

    def count_signals(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if self.signal_count >= MIN_SIGNAL_COUNT:
            return
        if self.first_reward is None:
            self.first_reward = float(rewards[0])
        for reward, done, info in zip(rewards.tolist(), dones.tolist(), infos, strict=True):
            is_terminal = done and not info.get("TimeLimit.truncated")
            self.signal_count += reward != self.first_reward or (is_terminal and reward != 0)

    def advance_progress(self, num_timesteps: int, min_steps: int) -> float:
        """Return the elapsed fraction of `min_steps`, which may exceed 1."""
        if self.signal_count < MIN_SIGNAL_COUNT:
            self.paused_steps = max(num_timesteps - min_steps // 2, 0)
        return (num_timesteps - self.paused_steps) / min_steps


class ExplorationNoise:
    """The uniform samples of `select_outputs`. A random action repeats, since its samples do (Dabney et al. 2021).

    :param shape: `(n_envs, 1 + branch_count)`.
    :param max_duration: A random action lasts `k` steps, up to this many, with a probability proportional to `k ** -2`.
    """

    def __init__(self, shape: tuple[int, int], max_duration: int) -> None:
        weights = np.arange(1, max_duration + 1) ** -2.0
        self._cumulative_probabilities = np.cumsum(weights) / weights.sum()
        self._samples, self._remaining_steps = np.zeros(shape), np.zeros(shape[0], np.int64)

    def sample_uniforms(self, epsilon: float, dones: np.ndarray) -> np.ndarray:
        """The next step's samples. A random action starts with probability `epsilon`, and ends with its episode."""
        new_samples = np.random.random(self._samples.shape)
        _advance_noise(
            self._samples, self._remaining_steps, new_samples, dones, epsilon, self._cumulative_probabilities
        )
        return self._samples


@compile_kernel
def _advance_noise(
    samples: np.ndarray,
    remaining_steps: np.ndarray,
    new_samples: np.ndarray,
    dones: np.ndarray,
    epsilon: float,
    cumulative_probabilities: np.ndarray,
) -> None:
    for env in range(len(samples)):
        if remaining_steps[env] > 0 and not dones[env]:
            remaining_steps[env] -= 1
            continue
        for column in range(1, samples.shape[1]):
            samples[env, column] = new_samples[env, column]
        is_random, repeat_count = new_samples[env, 0] < epsilon, 0
        if is_random:  # the sample is uniform below `epsilon`, so it selects the duration too
            for probability in cumulative_probabilities[:-1]:
                repeat_count += new_samples[env, 0] >= probability * epsilon
        samples[env, 0], remaining_steps[env] = -1.0 if is_random else 1.0, repeat_count


@compile_kernel
def select_outputs(
    q_values: np.ndarray,
    masks: np.ndarray,
    branch_offsets: np.ndarray,
    epsilon: float,
    temperature: float,
    uniform_samples: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """With probability `epsilon`, any valid action; otherwise a softmax sample, which is greedy at temperature 0.

    :param q_values: `(n_envs, output_size)`.
    :param masks: True for each valid output, `(n_envs, output_size)`; without rows, all are valid.
    :param branch_offsets: The first output of each branch, and then `output_size`.
    :param uniform_samples: `(n_envs, 1 + branch_count)`. Without rows, the actions are greedy.
    :return: Output indices, `(n_envs, branch_count)`, and whether each action is not the greedy one, `(n_envs,)`.
    """
    n_envs, branch_count = len(q_values), len(branch_offsets) - 1
    indices, is_off_policy = np.empty((n_envs, branch_count), np.int64), np.zeros(n_envs, np.bool_)
    cumulative_weights = np.empty(q_values.shape[1])
    for env in range(n_envs):
        is_uniform = len(uniform_samples) > 0 and uniform_samples[env, 0] < epsilon
        for branch in range(branch_count):
            start, stop, greedy = branch_offsets[branch], branch_offsets[branch + 1], -1
            for output in range(start, stop):
                if (len(masks) == 0 or masks[env, output]) and (
                    greedy < 0 or q_values[env, output] > q_values[env, greedy]
                ):
                    greedy = output
            selected = greedy
            if is_uniform or (len(uniform_samples) > 0 and temperature > 0):
                total = 0.0
                for output in range(start, stop):
                    if len(masks) == 0 or masks[env, output]:
                        total += (
                            1 if is_uniform else np.exp((q_values[env, output] - q_values[env, greedy]) / temperature)
                        )
                    cumulative_weights[output] = total
                for output in range(start, stop):
                    if cumulative_weights[output] > uniform_samples[env, 1 + branch] * total:
                        selected = output
                        break
            indices[env, branch] = selected
            is_off_policy[env] |= selected != greedy
    return indices, is_off_policy
