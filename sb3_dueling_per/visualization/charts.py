"""Plots learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from sb3_dueling_per.experiments.logs import EVAL_SUCCESS_RATE, STEPS, SUCCESS_RATE, Curve
from sb3_dueling_per.experiments.statistics import estimate_interquartile_mean

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
POINT_COUNT = 150


def plot_curves(axes: Axes, curves: Sequence[Curve], x: str, y: str, color: str, **style: Any) -> bool:
    """Plot the interquartile mean of `curves` and its 95% bootstrap interval, over the range that all of them cover.

    :param axes: The axes to plot on.
    :param curves: One learning curve per seed.
    :param x: The column for the horizontal axis, `STEPS` or `MINUTES`.
    :param y: The column for the vertical axis.
    :param color: The color of the line and of the band.
    :param style: Keyword arguments of `Axes.plot`.
    :return: Whether any curve has both columns.
    """
    series = [np.array([(row[x], row[y]) for row in curve if x in row and y in row]) for curve in curves]
    if not (series := [points for points in series if len(points)]):
        return False
    start, stop = max(points[0, 0] for points in series), min(points[-1, 0] for points in series)
    grid = np.linspace(min(start, stop), stop, POINT_COUNT)
    estimate = estimate_interquartile_mean([np.interp(grid, *points.T) for points in series])
    axes.plot(grid, estimate.value, color=color, marker="o" if start >= stop else "", **style)
    if len(series) > 1:
        axes.fill_between(grid, estimate.low, estimate.high, color=color, alpha=0.18, linewidth=0)
    axes.set_xlabel("steps" if x == STEPS else "minutes")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if x == STEPS:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y in (SUCCESS_RATE, EVAL_SUCCESS_RATE):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return True
