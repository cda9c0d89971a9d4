"""Argument validation. Each function returns the value as plain JSON data, or raises `ValueError`."""

from collections.abc import Collection, Sequence

import numpy as np

from doom_envs.scenarios import SCREEN_HEIGHT


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def check_crop(crop: Sequence[int]) -> tuple[int, int]:
    if np.shape(crop) != (2,):
        raise ValueError(f"crop must be (top, bottom), not {crop!r}")
    top = check_integer("The top row in crop", crop[0], 0, SCREEN_HEIGHT - 1)
    return top, check_integer("The bottom row in crop", crop[1], top + 1, SCREEN_HEIGHT)


def check_choice[T](name: str, value: object, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return choices[choices.index(value)]


def check_names(name: str, values: object, choices: Collection[str]) -> list[str]:
    if not isinstance(values, list | tuple):
        raise ValueError(f"{name} must be a list of names, not {values!r}")
    if unknown := [value for value in values if not isinstance(value, str) or value not in choices]:
        raise ValueError(f"{name} contains {unknown}; the valid names are {', '.join(choices)}")
    return list(values)
