"""Proportional prioritization (Schaul et al. 2016): entry priorities, sampling, importance weights and updates."""

import math
from typing import Any

import numpy as np

from sb3_dueling_per.jit import compile_function
from sb3_dueling_per.replay.columns import IS_DISCARDED
from sb3_dueling_per.replay.sum_tree import SumTree, sample_indices, set_priorities


class Priorities:
    """The priority of each slot of a ring buffer, with `alpha` applied.

    A transition's index is the number of transitions inserted before it, and its slot is `index % capacity`.
    A row is one transition of each env.
    """

    def __init__(self, capacity: int, n_envs: int) -> None:
        self.tree = SumTree(capacity)
        self.insert_count = 0
        self._n_envs = n_envs
        self._max_priority = 1.0
        self._pending_count = 0  # the newest transitions, which have not received `_max_priority` yet
        self._nonzero_count = 0  # the stored transitions that are not discarded

    @property
    def values(self) -> np.ndarray:
        """A view of the priorities of the filled slots."""
        return self.tree.leaves[: self.insert_count]

    def insert_rows(self, flags: np.ndarray, n_steps: int) -> None:
        """Append transitions with `flags`, (row_count * n_envs, 3).

        A transition has the mean priority until `n_steps` rows are stored, and then the maximum. With the maximum
        from the start, its first update would use a one-step return.
        """
        tree = self.tree
        self._pending_count, self._nonzero_count = _insert_priorities(
            tree.nodes,
            tree.level_offsets,
            tree.capacity,
            self._n_envs,
            flags,
            self.insert_count,
            self._pending_count,
            self._nonzero_count,
            n_steps,
            self._max_priority,
        )
        self.insert_count += len(flags)

    def sample_slots(self, batch_size: int, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return slots, (batch_size,), their indices, (batch_size,), and weights with mean 1, (batch_size, 1)."""
        tree, uniforms = self.tree, np.random.random(batch_size)
        return _sample_slots(tree.nodes, tree.level_offsets, tree.capacity, self.insert_count, uniforms, beta)

    def update_values(self, indices: np.ndarray, td_errors: np.ndarray, alpha: float, eps: float, decay: float) -> None:
        """Set the priorities at `indices`, (count,), from `td_errors`, (count,), and decay the maximum by `decay`."""
        tree = self.tree
        invalid_index, batch_max = _update_priorities(
            tree.nodes, tree.level_offsets, tree.capacity, self.insert_count, indices, td_errors, alpha, eps
        )
        if invalid_index >= 0:
            if not math.isfinite(td_error := td_errors[invalid_index]):
                raise FloatingPointError(
                    f"A TD error is NaN or infinite (td_errors[{invalid_index}]={td_error}); no priority was changed"
                )
            raise IndexError(
                f"indices[{invalid_index}]={indices[invalid_index]} is outside [0, {self.insert_count}); "
                f"pass `batch.indices` from `sample()`"
            )
        if batch_max > 0:
            self._max_priority = max(self._max_priority * decay, batch_max)

    def apply_exponent(self, exponent: float) -> None:
        """Raise each nonzero priority to the power `exponent`."""
        values = self.values
        self.tree.assign_leaves(np.power(values, exponent, out=values, where=values > 0))
        self._max_priority **= exponent

    def get_state(self) -> dict[str, Any]:
        """Return the state for `set_state`, without copying an array."""
        return {
            "values": self.values,
            "insert_count": self.insert_count,
            "max_priority": self._max_priority,
            "pending_count": self._pending_count,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state` into an empty instance."""
        self.tree.assign_leaves(state["values"])
        self.insert_count = state["insert_count"]
        self._nonzero_count = int(np.count_nonzero(state["values"]))
        self._max_priority, self._pending_count = state["max_priority"], state["pending_count"]


@compile_function
def _insert_priorities(
    nodes: np.ndarray,
    level_offsets: np.ndarray,
    capacity: int,
    n_envs: int,
    flags: np.ndarray,
    insert_count: int,
    pending_count: int,
    nonzero_count: int,
    n_steps: int,
    max_priority: float,
) -> tuple[int, int]:
    """Return the new `pending_count` and `nonzero_count`."""
    max_pending_count = min(n_steps * n_envs, capacity) - n_envs
    slots, priorities = np.empty(n_envs, np.int64), np.empty(n_envs)
    for start in range(0, len(flags), n_envs):
        mean_priority = nodes[-1] / nonzero_count if nonzero_count else max_priority
        for env in range(n_envs):
            slots[env] = (insert_count + env) % capacity
            priorities[env] = 0.0 if flags[start + env, IS_DISCARDED] else mean_priority
            nonzero_count += int(priorities[env] > 0) - int(nodes[slots[env]] > 0)
        set_priorities(nodes, level_offsets, slots, priorities)
        insert_count += n_envs
        pending_count += n_envs
        while pending_count > max_pending_count:  # several rows after `n_steps` decreases, none after it increases
            for env in range(n_envs):
                slots[env] = (insert_count - pending_count + env) % capacity
                priorities[env] = max_priority if nodes[slots[env]] > 0 else 0.0
            set_priorities(nodes, level_offsets, slots, priorities)
            pending_count -= n_envs
    return pending_count, nonzero_count


@compile_function
def _sample_slots(
    nodes: np.ndarray, level_offsets: np.ndarray, capacity: int, insert_count: int, uniforms: np.ndarray, beta: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    slots = sample_indices(nodes, level_offsets, uniforms)
    batch_size, total_weight = len(slots), 0.0
    indices, weights = np.empty(batch_size, np.int64), np.empty((batch_size, 1), np.float32)
    unnormalized_weights = np.empty(batch_size)
    for i in range(batch_size):
        unnormalized_weights[i] = nodes[slots[i]] ** -beta
        total_weight += unnormalized_weights[i]
        indices[i] = insert_count - 1 - (insert_count - 1 - slots[i]) % capacity
    for i in range(batch_size):
        weights[i, 0] = unnormalized_weights[i] * batch_size / total_weight
    return slots, indices, weights


@compile_function
def _update_priorities(
    nodes: np.ndarray,
    level_offsets: np.ndarray,
    capacity: int,
    insert_count: int,
    indices: np.ndarray,
    td_errors: np.ndarray,
    alpha: float,
    eps: float,
) -> tuple[int, float]:
    """Return the position of the first invalid input or -1, and the maximum priority written or 0."""
    slots, priorities = np.empty(len(indices), np.int64), np.empty(len(indices))
    count, max_priority = 0, 0.0
    for i in range(len(indices)):
        if not (math.isfinite(td_errors[i]) and 0 <= indices[i] < insert_count):
            return i, 0.0
        slot = indices[i] % capacity
        if indices[i] >= insert_count - capacity and nodes[slot] > 0:
            slots[count], priorities[count] = slot, (abs(td_errors[i]) + eps) ** alpha
            max_priority = max(max_priority, priorities[count])
            count += 1
    set_priorities(nodes, level_offsets, slots[:count], priorities[:count])
    return -1, max_priority
