"""Small, seeded versions of the papers' experiments."""

import numpy as np

from benchmarks.papers import compute_corridor_error, compute_overestimation, count_cliffwalk_updates


def test_priorities_halve_the_updates_on_cliffwalk():
    uniform_count, prioritized_count = (
        np.median([count_cliffwalk_updates(5, is_prioritized, seed) for seed in range(3)])
        for is_prioritized in (False, True)
    )
    assert prioritized_count < uniform_count / 2


def test_dueling_head_lowers_the_error_with_many_actions():
    baseline_error, dueling_error = (
        np.mean([compute_corridor_error(10, dueling, seed, 300) for seed in range(2)]) for dueling in (False, True)
    )
    assert dueling_error < 0.8 * baseline_error


def test_double_q_lowers_overestimation():
    baseline_bias, double_q_bias = (
        np.mean([compute_overestimation(double_q, seed, 3000) for seed in range(2)]) for double_q in (False, True)
    )
    assert abs(double_q_bias) < 0.8 * baseline_bias
