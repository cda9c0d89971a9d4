"""Argument checks whose errors name the argument and what it allows."""

import math
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Require a finite number from `low` (or, with `above`, greater than it) to `high`."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high) or (
        above and value == low
    ):
        start = f"above {low}" if above else f"at least {low}"
        end = f" and at most {high}" if math.isfinite(high) else ""
        raise ValueError(f"{name} must be a number {start}{end}, not {value!r}")


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        end = f" and at most {high}" if math.isfinite(high) else ""
        raise ValueError(f"{name} must be an integer, at least {low}{end}, not {value!r}")


def check_format(kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"This {kind} has format {version}, and this version reads up to {newest}: upgrade the package"
        )
