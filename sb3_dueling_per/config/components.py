"""Builds the wrappers and callbacks that settings name.

`env_wrapper`, `vec_env_wrapper` and `callback` each hold one entry or a list. An entry is a dotted name, a class or a
function, or a mapping from one of those to its keyword arguments. A callback may also be an instance.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling_per.config.expressions import PYTHON_CONFIG_KEY, decode_objects


def import_object(key: str, name: str) -> Any:
    """Import the object with the dotted `name`, which the setting `key` holds."""
    try:
        return resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"Unknown {key} {name!r}: {error}") from error


def parse_components(settings: Mapping[str, Any], key: str) -> list[tuple[Any, dict[str, Any]]]:
    """Return the object and the keyword arguments of each entry of the setting `key`."""
    entries = decode_objects(key, settings.get(key), settings.get(PYTHON_CONFIG_KEY)) or []
    components = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict) and len(entry) != 1:
            raise ValueError(f"Each {key} must map one name to its keyword arguments; check the indentation of {entry}")
        ((component, kwargs),) = entry.items() if isinstance(entry, dict) else [(entry, None)]
        components.append((import_object(key, component) if isinstance(component, str) else component, kwargs or {}))
    return components


def build_wrapper(settings: Mapping[str, Any], key: str = "env_wrapper") -> Callable[[Any], Any]:
    """Return a function that applies the wrappers of `key`, "env_wrapper" or "vec_env_wrapper", in their order."""
    return partial(_apply_wrappers, parse_components(settings, key))


def build_callbacks(settings: Mapping[str, Any]) -> list[BaseCallback]:
    """Instantiate the entries of `callback`."""
    return [
        callback if isinstance(callback, BaseCallback) else callback(**kwargs)
        for callback, kwargs in parse_components(settings, "callback")
    ]


def _apply_wrappers(wrappers: list[tuple[Any, dict[str, Any]]], env: Any) -> Any:
    for wrapper, kwargs in wrappers:
        env = wrapper(env, **kwargs)
    return env
