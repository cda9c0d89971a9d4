import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_dueling_per.replay.sum_tree import SumTree, sample_indices, set_priorities


@given(st.lists(st.integers(0, 9), min_size=1, max_size=200).filter(any), st.integers(0, 2**32))
def test_samples_match_search_in_cumulative_sum(priorities, seed):
    tree = SumTree(len(priorities))
    tree.assign_leaves(priorities)
    uniforms = np.random.default_rng(seed).random(32)
    targets = (np.arange(32) + uniforms) / 32 * sum(priorities)
    expected = np.searchsorted(np.cumsum(priorities), targets, side="right")
    assert tree.total == sum(priorities)
    assert (sample_indices(tree.nodes, tree.level_offsets, uniforms) == expected).all()


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0), 1.0])
def test_zero_priority_is_never_sampled(uniform):
    tree = SumTree(1000)
    set_priorities(tree.nodes, tree.level_offsets, np.array([3, 500, 600]), np.array([1e-9, 1e12, 0.1]))
    assert set(sample_indices(tree.nodes, tree.level_offsets, np.full(7, uniform))) <= {3, 500, 600}


def test_total_accumulates_no_rounding_error():
    tree, rng = SumTree(300), np.random.default_rng(0)
    indices, priorities = np.sort(rng.integers(300, size=10_000)), 10 ** rng.uniform(-9, 9, 11_000)
    for start in range(1000):
        set_priorities(tree.nodes, tree.level_offsets, indices, priorities[start : start + 10_000])
    assert tree.total == pytest.approx(math.fsum(tree.leaves), rel=1e-14)
    tree.assign_leaves(np.zeros(300))
    assert tree.total == 0


def test_assign_leaves_spans_several_blocks():
    tree, priorities = SumTree(200_000), np.arange(150_000.0)
    tree.assign_leaves(priorities)
    assert (tree.leaves[:150_000] == priorities).all()
    assert tree.total == priorities.sum()
