"""Layers that make learning independent of the scale of observations and rewards.

Their running statistics are buffers, so `state_dict` saves them. They are float32, which every device supports, and
are updated in float64. A count therefore stops at 2**24, and from there the statistics are moving averages.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dueling_per.jit import compile_function

MEAN, STD, COUNT, INVERSE_STD = range(4)  # rows of `statistics`
MAX_RETURN, SCALE = 3, 4
OBSERVATION_LIMIT = 10.0  # standard deviations
MIN_RELATIVE_STD = 1e-6  # a feature that varies less than this fraction of its mean holds only rounding errors
MAX_SCALED_RETURN = 5.0
MIN_SCALE = 1e-37  # its inverse is finite in float32


class ObservationNormalizer(nn.Module):
    """Standardizes each feature with its running mean and deviation. A constant feature becomes 0.

    It applies to a `Box`, and to each `Box` of fewer than three dimensions in a `Dict`, unless it is binary.
    """

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._buffer_names: dict[str | None, str] = {}
        for index, (key, part) in enumerate(parts.items()):
            if _is_continuous(part) and (key is None or len(part.shape or ()) < 3):
                statistics = th.zeros(4, math.prod(part.shape or ()))
                statistics[INVERSE_STD] = 1
                self._buffer_names[key] = f"statistics_{index}"
                self.register_buffer(self._buffer_names[key], statistics)

    @property
    def is_fitted(self) -> bool:
        return all(statistics[COUNT].any() for statistics in self.buffers())

    def get_statistics(self, key: str | None) -> th.Tensor | None:
        """`(4, feature_count)` for the entry `key` of a `Dict`, or for `None`; `None` if that is not normalized."""
        return self.get_buffer(self._buffer_names[key]) if key in self._buffer_names else None

    def forward(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return {key: self._normalize_part(key, part) for key, part in observations.items()}
        return self._normalize_part(None, observations)

    def update_statistics(self, observations: Any, rows: slice | list[int] = slice(None)) -> None:
        """Add the `rows` of a batch of NumPy observations."""
        for key, name in self._buffer_names.items():
            batch = (observations if key is None else observations[key])[rows]
            samples = np.ascontiguousarray(batch, np.float32).reshape(len(batch), -1)
            _update_buffer(getattr(self, name), _add_observations, samples)

    def _normalize_part(self, key: str | None, batch: th.Tensor) -> th.Tensor:
        if key not in self._buffer_names:
            return batch
        mean, _, _, inverse_std = getattr(self, self._buffer_names[key]).unbind()
        if batch.ndim == 2:
            return ((batch.float() - mean) * inverse_std).clamp(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)
        return self._normalize_part(key, batch.reshape(-1, len(mean))).view_as(batch)


class ReturnScaler(nn.Module):
    """Multiplies a network's outputs by the scale of the returns, so that the weights learn values of order 1.

    The scale is the deviation of the discounted sum of an episode's rewards so far, or a fifth of the largest such sum
    if that is more, as with sparse rewards (Lee et al. 2025). It is 1 until a reward is not 0.
    """

    statistics: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("statistics", th.eye(5)[SCALE].clone())

    @property
    def scale(self) -> th.Tensor:
        """A scalar view of the buffer."""
        return self.statistics[SCALE]

    @property
    def is_fitted(self) -> bool:
        return bool(self.statistics[COUNT])

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        return outputs * self.scale

    def update_statistics(self, returns: np.ndarray, hold_scale: bool = False) -> None:
        """Add discounted sums of rewards, `(count,)`. With `hold_scale`, the scale changes only by a factor above 2."""
        _update_buffer(self.statistics, _add_returns, np.asarray(returns, np.float64), hold_scale)


def _is_continuous(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    return space.dtype.kind == "f" or bool((space.low < -1).any() or (space.high > 1).any())


def _update_buffer(buffer: th.Tensor, update: Callable[..., None], *args: Any) -> None:
    if buffer.is_cpu:
        update(buffer.numpy(), *args)
    else:
        update(array := buffer.numpy(force=True), *args)
        buffer.copy_(th.from_numpy(array))


@compile_function
def _add_sample(mean: float, std: float, count: float, value: float) -> tuple[float, float]:
    """Welford's update, where `count` includes `value`. The deviation is stored, since a variance could underflow."""
    deviation = np.float64(value) - np.float64(mean)
    variance = (1 - 1 / np.float64(count)) * (np.float64(std) ** 2 + deviation**2 / count)
    return mean + deviation / count, np.sqrt(variance)


@compile_function
def _add_observations(statistics: np.ndarray, samples: np.ndarray) -> None:
    for i in range(len(samples)):
        for j in range(samples.shape[1]):
            statistics[COUNT, j] += 1
            mean, std = _add_sample(statistics[MEAN, j], statistics[STD, j], statistics[COUNT, j], samples[i, j])
            statistics[MEAN, j], statistics[STD, j] = mean, std
            statistics[INVERSE_STD, j] = 1 / max(std, MIN_RELATIVE_STD * abs(mean)) if std > MIN_SCALE else 0


@compile_function
def _add_returns(statistics: np.ndarray, returns: np.ndarray, hold_scale: bool) -> None:
    hold_scale &= statistics[MAX_RETURN] > 0
    for value in returns:
        statistics[COUNT] += 1
        statistics[MEAN], statistics[STD] = _add_sample(statistics[MEAN], statistics[STD], statistics[COUNT], value)
        statistics[MAX_RETURN] = max(statistics[MAX_RETURN], abs(value))
    scale = max(statistics[STD], statistics[MAX_RETURN] / MAX_SCALED_RETURN)
    if scale > MIN_SCALE and not (hold_scale and 0.5 <= scale / statistics[SCALE] <= 2):
        statistics[SCALE] = scale
