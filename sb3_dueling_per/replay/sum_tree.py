"""A sum tree: samples indices in proportion to their priority."""

import numpy as np

from sb3_dueling_per.jit import compile_function

BRANCHING_FACTOR = 8  # 8 float64 children fill one cache line
_BLOCK_SIZE = 2**16


class SumTree:
    """Priorities start at zero. Parents are recomputed from their children, so rounding errors do not accumulate.

    :param capacity: The number of leaves.
    """

    def __init__(self, capacity: int) -> None:
        level_sizes = [_round_up(capacity)]
        while level_sizes[-1] > BRANCHING_FACTOR:
            level_sizes.append(_round_up(level_sizes[-1] // BRANCHING_FACTOR))
        self.level_offsets = np.cumsum([0, *level_sizes])  # from the leaves to the root
        self.nodes = np.zeros(self.level_offsets[-1] + 1)
        self.capacity = capacity

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return self.nodes.item(-1)

    @property
    def leaves(self) -> np.ndarray:
        """A view of the priorities, (capacity,)."""
        return self.nodes[: self.capacity]

    def assign_leaves(self, priorities: np.ndarray) -> None:
        """Set the first `len(priorities)` leaves, in blocks that bound the size of the temporaries."""
        for start in range(0, len(priorities), _BLOCK_SIZE):
            block = np.array(priorities[start : start + _BLOCK_SIZE], np.float64)
            set_priorities(self.nodes, self.level_offsets, np.arange(start, start + len(block)), block)


def _round_up(count: int) -> int:
    return -(-count // BRANCHING_FACTOR) * BRANCHING_FACTOR


@compile_function
def set_priorities(nodes: np.ndarray, level_offsets: np.ndarray, indices: np.ndarray, priorities: np.ndarray) -> None:
    """Set the leaves at `indices`, (count,), to `priorities`, (count,), and recompute their ancestors."""
    for i in range(len(indices)):
        nodes[indices[i]] = priorities[i]
    node_indices = indices.copy()
    for level in range(len(level_offsets) - 1):  # level by level, so that the batch's cache misses overlap
        for i in range(len(node_indices)):
            node_indices[i] //= BRANCHING_FACTOR
            if i == 0 or node_indices[i] != node_indices[i - 1]:
                total = 0.0
                for child in range(BRANCHING_FACTOR):
                    total += nodes[level_offsets[level] + node_indices[i] * BRANCHING_FACTOR + child]
                nodes[level_offsets[level + 1] + node_indices[i]] = total


@compile_function
def sample_indices(nodes: np.ndarray, level_offsets: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Stratified sampling: one leaf index for each of `uniforms`, (count,). A zero priority is never sampled."""
    count = len(uniforms)
    node_indices = np.zeros(count, np.int64)
    residuals = np.empty(count)
    for i in range(count):
        residuals[i] = (i + uniforms[i]) / count * nodes[-1]
    for level in range(len(level_offsets) - 2, -1, -1):
        for i in range(count):
            first_child = node_indices[i] * BRANCHING_FACTOR
            selected_child, prefix_sum, selected_prefix_sum = 0, 0.0, 0.0
            for child in range(BRANCHING_FACTOR):  # the last nonzero child whose prefix sum is at most the residual
                priority = nodes[level_offsets[level] + first_child + child]
                if (priority > 0) & (prefix_sum <= residuals[i]):
                    selected_child, selected_prefix_sum = child, prefix_sum
                prefix_sum += priority
            node_indices[i] = first_child + selected_child
            residuals[i] -= selected_prefix_sum
    return node_indices
