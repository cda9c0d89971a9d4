"""Links consecutive transitions of each env, and follows the links to compute n-step returns."""

import numpy as np

from sb3_dueling_per.jit import compile_function
from sb3_dueling_per.replay.columns import IS_DISCARDED, STARTS_SEGMENT


@compile_function
def link_rows(
    has_successor: np.ndarray, can_continue: np.ndarray, dones: np.ndarray, first_row: int, flags: np.ndarray
) -> None:
    """Link the rows written from `first_row` on to their predecessors.

    :param has_successor: Whether a return may extend into the env's next row, (buffer_size, n_envs). Updated.
    :param can_continue: Whether the env's newest transition may get a successor, (n_envs,). Updated.
    :param dones: (buffer_size, n_envs), including the new rows.
    :param first_row: The index of the first new row.
    :param flags: Of the new transitions, (row_count * n_envs, 3).
    """
    buffer_size, n_envs = has_successor.shape
    for i in range(len(flags)):
        row, env = first_row + i // n_envs, i % n_envs
        is_kept = not flags[i, IS_DISCARDED]
        has_successor[(row - 1) % buffer_size, env] = can_continue[env] and is_kept and not flags[i, STARTS_SEGMENT]
        has_successor[row, env] = False
        can_continue[env] = is_kept and not dones[row, env]


@compile_function
def compute_n_step_returns(
    slots: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    has_successor: np.ndarray,
    n_steps: int,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Follow at most `n_steps` transitions from each of `slots`. The columns are (buffer_size, n_envs).

    :return: The zero-padded rewards, (batch_size, n_steps); the last slots, (batch_size,); and the returns, the
        bootstrap discounts and the termination flags, float32 (batch_size, 1) each.
    """
    batch_size, (buffer_size, n_envs) = len(slots), rewards.shape
    step_rewards = np.zeros((batch_size, n_steps), np.float32)
    last_slots = np.empty(batch_size, np.int64)
    discounts, terminations = np.empty((batch_size, 1), np.float32), np.empty((batch_size, 1), np.float32)
    for i in range(batch_size):
        row, env = divmod(slots[i], n_envs)
        discount = 1.0
        for step in range(n_steps):
            step_rewards[i, step] = rewards[row, env]
            discount *= gamma
            if step == n_steps - 1 or not has_successor[row, env]:
                break
            row = row + 1 if row + 1 < buffer_size else 0
        last_slots[i], discounts[i, 0] = row * n_envs + env, discount
        terminations[i, 0] = dones[row, env] and not timeouts[row, env]
    return step_rewards, last_slots, compute_discounted_sums(step_rewards, gamma), discounts, terminations


@compile_function
def compute_discounted_sums(step_rewards: np.ndarray, gamma: float) -> np.ndarray:
    """Return float32 (batch_size, 1) from `step_rewards`, (batch_size, n_steps)."""
    sums = np.empty((len(step_rewards), 1), np.float32)
    for i in range(len(step_rewards)):
        total = 0.0
        for step in range(step_rewards.shape[1] - 1, -1, -1):
            total = step_rewards[i, step] + gamma * total
        sums[i, 0] = total
    return sums
