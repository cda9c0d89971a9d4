"""Detects user code that an optimized path would skip."""

from collections.abc import Callable
from typing import Any


def is_overridden(method: Callable[..., Any], *defaults: Callable[..., Any]) -> bool:
    """Whether a bound method is none of the `defaults`, through a subclass or an assignment to the instance."""
    return getattr(method, "__func__", None) not in defaults
