"""Python expressions in settings, and the JSON form of Python objects.

Settings are JSON data, so that `run.json`, `settings.yml` and Optuna can store them. Any other value is stored as
`{"$eval": expression}`. If an expression refers to a `.py` settings file, the key `python_config` holds that file's
path and source, so that a later edit of the file does not change the run.
"""

import ast
import datetime
import importlib
import os
from contextlib import suppress
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from sb3_dueling_per.networks import CompactCNN
from sb3_dueling_per.replay import PrioritizedReplayBuffer

EXPRESSION_KEY = "$eval"
PYTHON_CONFIG_KEY = "python_config"

_create_linear_schedule = partial(LinearSchedule, end=0.0, end_fraction=1.0)
# The names that rl_zoo3's `eval` calls can use to build a setting, and this package's classes.
_NAMESPACE = {
    "th": th,
    "nn": th.nn,
    "np": np,
    "gym": gym,
    "spaces": gym.spaces,
    "sb3": sb3,
    "os": os,
    "importlib": importlib,
    "datetime": datetime,
    "resolve_name": resolve_name,
    "get_class_by_name": resolve_name,
    "linear_schedule": _create_linear_schedule,
    "SimpleLinearSchedule": _create_linear_schedule,
    "ConstantSchedule": ConstantSchedule,
    "RMSpropTFLike": RMSpropTFLike,
    "HerReplayBuffer": sb3.HerReplayBuffer,
    "NatureCNN": NatureCNN,
    "CompactCNN": CompactCNN,
    "PrioritizedReplayBuffer": PrioritizedReplayBuffer,
}


@cache
def execute_python_config(path: str, source: str) -> Any:
    """Execute a `.py` settings file, once per process, and return its `hyperparams`."""
    namespace: dict[str, Any] = {"__file__": path}
    try:
        exec(compile(source, path, "exec"), namespace)
    except (SyntaxError, NameError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if "hyperparams" not in namespace:
        raise ValueError(f"{path} must define `hyperparams`, a dict that maps environment ids to their settings")
    return namespace["hyperparams"]


def evaluate_expression(key: str, expression: str, python_config: dict[str, str] | None = None) -> Any:
    """Evaluate the expression of the setting `key`, with the `hyperparams` of `python_config` in scope."""
    config_names = {"hyperparams": execute_python_config(**python_config)} if python_config else {}
    try:
        return eval(expression, _NAMESPACE | config_names)
    except (SyntaxError, NameError, AttributeError) as error:
        raise ValueError(f"Cannot evaluate {key}: {error}") from error


def is_encoded_object(value: Any) -> bool:
    """Return whether `value` has the form `{"$eval": expression}`."""
    return isinstance(value, dict) and value.keys() == {EXPRESSION_KEY}


def encode_objects(value: Any, expression: str | None = None) -> Any:
    """Return `value` as JSON data.

    :param expression: Evaluates to `value`. It is stored for objects that have neither a literal nor an import path.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode_objects(item, expression and f"{expression}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: encode_objects(item, expression and f"{expression}[{key!r}]") for key, item in value.items()}
    if expression := _find_standalone_expression(value) or expression:
        return {EXPRESSION_KEY: expression}
    raise ValueError(f"Cannot store {value!r} in settings: it has no import path; define it in a .py settings file")


def decode_objects(key: str, value: Any, python_config: dict[str, str] | None = None) -> Any:
    """Invert `encode_objects` for the setting `key`. The result shares no list or dict with `value`."""
    if is_encoded_object(value):
        return evaluate_expression(key, value[EXPRESSION_KEY], python_config)
    if isinstance(value, list):
        return [decode_objects(key, item, python_config) for item in value]
    if isinstance(value, dict):
        return {name: decode_objects(key, item, python_config) for name, item in value.items()}
    return value


def _find_standalone_expression(value: Any) -> str | None:
    """Return a literal or an import that evaluates to `value` in any process, if there is one."""
    if isinstance(value, datetime.date):  # YAML's timestamps
        return repr(value)
    with suppress(AttributeError, ImportError, ValueError):
        import_path = f"{value.__module__}:{value.__qualname__}"
        if resolve_name(import_path) is value:
            return f"resolve_name({import_path!r})"
    with suppress(SyntaxError, ValueError):
        if type(literal := ast.literal_eval(repr(value))) is type(value) and literal == value:
            return repr(value)
    return None
