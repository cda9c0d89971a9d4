"""Point estimates and 95% confidence intervals."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A statistic and the bounds of its 95% confidence interval: three floats, or three arrays of one shape."""

    value: Any
    low: Any
    high: Any


def estimate_interquartile_mean(samples: ArrayLike) -> Estimate:
    """Aggregate seeds as Agarwal et al. 2021 recommend, with a percentile bootstrap interval.

    :param samples: `(seed_count,)`, or `(seed_count, point_count)` to aggregate each column.
    :return: The mean without the `seed_count // 4` lowest and highest samples: scalars, or `(point_count,)` arrays.
    """
    return _bootstrap_statistic(samples, _compute_interquartile_mean)


def estimate_mean(samples: ArrayLike) -> Estimate:
    """Return the mean over the first axis of `samples`, with a percentile bootstrap interval."""
    return _bootstrap_statistic(samples, lambda values: values.mean(axis=0))


def estimate_proportion(success_count: int, trial_count: int) -> Estimate:
    """Return `success_count / trial_count`, with Wilson's score interval."""
    z = NormalDist().inv_cdf(0.975)
    center, denominator = success_count + z**2 / 2, trial_count + z**2
    half_width = z * math.sqrt(success_count * (trial_count - success_count) / trial_count + z**2 / 4)
    low, high = (center - half_width) / denominator, (center + half_width) / denominator
    return Estimate(success_count / trial_count, max(low, 0.0), min(high, 1.0))


def _compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    trim_count = len(values) // 4
    return np.sort(values, axis=0)[trim_count : len(values) - trim_count].mean(axis=0)


def _bootstrap_statistic(samples: ArrayLike, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    values = np.asarray(samples, dtype=float)
    if not len(values):
        raise ValueError("samples must not be empty")
    if len(values) == 1:
        return Estimate(values[0], values[0], values[0])
    generator = np.random.default_rng(0)
    replicates = [statistic(values[generator.integers(len(values), size=len(values))]) for _ in range(RESAMPLE_COUNT)]
    return Estimate(statistic(values), *np.percentile(replicates, [2.5, 97.5], axis=0))
