"""The default learning-rate schedule, and a form of any schedule that every Python version can load."""

import math
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

TABLE_PROGRESS = np.linspace(0, 1, 1001)


class WarmRestartSchedule(LinearSchedule):
    """Goes from `start` to `end` in each call of `learn` (Loshchilov and Hutter 2017).

    A call that continues a run with the fraction `call_fraction` of the new total is scaled by its square root.
    """

    def __init__(self, start: float, end: float) -> None:
        super().__init__(start, end, end_fraction=1.0)
        self.call_fraction = 1.0

    def __call__(self, progress_remaining: float) -> float:
        return super().__call__(min(progress_remaining / self.call_fraction, 1)) * math.sqrt(self.call_fraction)


@dataclass(frozen=True)
class TabulatedSchedule:
    """Interpolates `values`, which are equally spaced from no progress remaining to all of it."""

    values: tuple[float, ...]

    def __call__(self, progress_remaining: float) -> float:
        position = min(max(progress_remaining, 0), 1) * (len(self.values) - 1)
        index = min(int(position), len(self.values) - 2)
        return self.values[index] + (position - index) * (self.values[index + 1] - self.values[index])


class PortableSchedule:
    """Pickles a schedule's bytecode, which would crash another Python version, beside a table of its values."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __reduce__(self) -> tuple[Callable[..., Schedule], tuple[Any, ...]]:
        pickled = cloudpickle.dumps(self._schedule)
        schedule = pickle.loads(pickled)  # a schedule may have state, so evaluate a copy
        values = [float(schedule(progress)) for progress in TABLE_PROGRESS[::-1].tolist()]
        return restore_schedule, (sys.implementation.cache_tag, pickled, tuple(reversed(values)))


def restore_schedule(cache_tag: str, pickled: bytes, values: tuple[float, ...]) -> Schedule:
    """Saved models refer to this function by name."""
    return pickle.loads(pickled) if cache_tag == sys.implementation.cache_tag else TabulatedSchedule(values)


def holds_code(schedule: Any) -> bool:
    """Whether pickling `schedule`, a number or a function of the remaining progress, may store bytecode."""
    if type(schedule) is FloatSchedule:
        return holds_code(schedule.value_schedule)
    is_from_package = type(schedule).__module__.startswith("sb3_dueling_per.")
    return callable(schedule) and not is_from_package and type(schedule) not in (ConstantSchedule, LinearSchedule)
