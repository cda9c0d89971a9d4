"""Reads and validates settings in rl_zoo3's format, for the zoo and for `dueling-per train`.

Settings are JSON data (see `expressions`) until `build_kwargs` converts them to a model's arguments.
"""

import difflib
import inspect
from collections.abc import Collection, Mapping
from importlib import import_module
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule

import sb3_dueling_per
from doom_envs.registration import is_doom
from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.algorithm.defaults import QUANTILE_COUNT
from sb3_dueling_per.checks import check_integer
from sb3_dueling_per.config import ALGORITHMS
from sb3_dueling_per.config.components import import_object, parse_components
from sb3_dueling_per.config.expressions import (
    PYTHON_CONFIG_KEY,
    decode_objects,
    encode_objects,
    evaluate_expression,
    execute_python_config,
    is_encoded_object,
)
from sb3_dueling_per.config.parsing import format_yaml, parse_scalar, parse_schedule_endpoints, parse_yaml

type Settings = dict[str, Any]

PRESETS = Path(__file__).with_name("presets.yml")
MIN_CNN_IMAGE_SIZE = 36  # NatureCNN's smallest input

RUN_KEYS = {
    *("n_timesteps", "n_envs", "env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "normalize"),
    *("callback", "monitor_kwargs", PYTHON_CONFIG_KEY),
}
_FLAG_KEYS = {"self", "env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
_MODEL_KEYS = inspect.signature(DuelingDoubleBase.__init__).parameters.keys() - _FLAG_KEYS
_SCHEDULE_KEYS = {"learning_rate", "per_beta", "exploration_temperature"}
_EXPRESSION_KEYS = {"policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "normalize", "monitor_kwargs"}
_INTEGER_KEYS = {
    *("n_envs", "frame_stack", "buffer_size", "learning_starts", "batch_size", "train_freq", "gradient_steps"),
    *("n_steps", "target_update_interval", "stats_window_size"),
}
_FRAME_STACK_WRAPPER = "stable_baselines3.common.vec_env.VecFrameStack"


def get_algorithm_class(name: str) -> type[DuelingDoubleBase]:
    """Return the class for `name`, "dueling_dqn" or "dueling_qrdqn"."""
    return getattr(sb3_dueling_per, ALGORITHMS[name])


def get_env_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    """Look up `env_id`, which may have the form `module:Id`, after importing the module that registers it."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    if name not in gym.registry and find_spec("ale_py"):
        import_module("ale_py")
    if name not in gym.registry:
        atari_hint = " (Atari games need the `atari` extra)" * ("NoFrameskip" in name or name.startswith("ALE/"))
        raise ValueError(f"Unknown environment {name!r}{atari_hint}{_format_closest_match(name, gym.registry)}")
    return gym.registry[name]


def is_atari(env_id: str) -> bool:
    """Return whether `env_id` names a game of the Arcade Learning Environment."""
    return "AtariEnv" in str(get_env_spec(env_id).entry_point)


def read_settings(
    env_id: str, algo: str, file: str | Path | None = None, overrides: Mapping[str, Any] = {}
) -> Settings:
    """Read the settings for an environment, as validated JSON data.

    :param env_id: Selects the entry: the id itself, else `atari` or `doom` for such a game, else `default`.
    :param algo: "dueling_dqn" or "dueling_qrdqn".
    :param file: A YAML file, a `.py` file or the name of a module that defines `hyperparams`. `None` reads the presets.
    :param overrides: Values that replace the entry's. A key such as `env_kwargs.skill` replaces one nested value.
    """
    settings = _read_env_entry(Path(file or PRESETS), env_id)
    if file is None and algo == "dueling_qrdqn":
        settings["policy_kwargs"] = merge_policy_kwargs(settings, n_quantiles=QUANTILE_COUNT)
    settings = resolve_settings(settings, env_id, overrides)
    if is_atari(env_id) and get_env_spec(env_id).kwargs.get("frameskip") != 1:
        wrappers = parse_components(settings, "env_wrapper")
        if any(wrapper is AtariWrapper and kwargs.get("frame_skip") != 1 for wrapper, kwargs in wrappers):
            # The emulator's own frame skip would multiply the wrapper's.
            settings["env_kwargs"] = {"frameskip": 1} | settings.get("env_kwargs", {})
    return settings


def resolve_settings(settings: Settings, env_id: str, overrides: Mapping[str, Any] = {}) -> Settings:
    """Apply `overrides` to the settings for `env_id`, validate the keys, and convert values to their canonical form."""
    settings = encode_objects(settings)
    for path, value in encode_objects(dict(overrides)).items():
        key, _, nested_key = path.partition(".")
        group = settings.get(key) or {}
        if nested_key and (not isinstance(group, dict) or is_encoded_object(group)):
            raise ValueError(f"Cannot set {path}, since {key} is not a YAML mapping; set all of {key}")
        settings[key] = group | {nested_key: value} if nested_key else value
    known_keys = RUN_KEYS | _MODEL_KEYS
    for key in settings:
        if key not in known_keys:
            hint = ": it is set by a flag" if key in _FLAG_KEYS else _format_closest_match(key, known_keys)
            raise ValueError(f"Unknown setting {key!r}{hint}")
    settings = {key: _canonicalize_value(key, value) for key, value in settings.items()}
    settings = {"n_timesteps": 100_000, "n_envs": 1} | {
        key: value for key, value in settings.items() if value is not None or key not in {*RUN_KEYS, "policy"}
    }
    for key in settings.keys() & {"n_timesteps", "n_envs", "frame_stack"}:
        check_integer(key, settings[key], 1)
    if not isinstance(settings.get("env_kwargs", {}), dict):
        raise ValueError(f"env_kwargs of {env_id} must be `key: value` lines, not {settings['env_kwargs']!r}")
    if settings.get("normalize") and "frame_stack" in settings:
        _move_frame_stack_before_normalization(settings)
    return settings


def select_policy(observation_space: gym.Space) -> str:
    """Return the policy name for `observation_space`, which must be that of the env with all its wrappers."""
    if isinstance(observation_space, gym.spaces.Dict):
        return "MultiInputPolicy"
    if is_image_space(observation_space) and sorted(observation_space.shape or ())[1] >= MIN_CNN_IMAGE_SIZE:
        return "CnnPolicy"
    return "MlpPolicy"


def build_kwargs(settings: Settings) -> Settings:
    """Convert settings to Python objects: schedules, expressions, encoded objects and a dotted policy name."""
    python_config = settings.get(PYTHON_CONFIG_KEY)
    kwargs = {}
    for key, encoded_value in settings.items():
        value = decode_objects(key, encoded_value, python_config)
        if isinstance(value, str) and key in _SCHEDULE_KEYS:
            value = LinearSchedule(*parse_schedule_endpoints(key, value), 1.0)
        elif isinstance(value, str) and key in _EXPRESSION_KEYS:
            value = evaluate_expression(key, value)
        elif isinstance(value, str) and key == "policy" and "." in value:
            value = import_object(key, value)
        elif isinstance(value, list) and key == "train_freq":
            value = tuple(value)
        kwargs[key] = value
    kwargs.pop(PYTHON_CONFIG_KEY, None)
    return kwargs


def build_model_kwargs(settings: Settings) -> Settings:
    """Return the items of `build_kwargs` that a model's constructor takes."""
    return build_kwargs({key: value for key, value in settings.items() if key in {*_MODEL_KEYS, PYTHON_CONFIG_KEY}})


def merge_policy_kwargs(settings: Settings, **kwargs: Any) -> Settings | str:
    """Return the settings' `policy_kwargs` updated with `kwargs`, in the same form: a mapping or an expression."""
    policy_kwargs = settings.get("policy_kwargs") or {}
    return f"{policy_kwargs} | {kwargs}" if isinstance(policy_kwargs, str) else policy_kwargs | kwargs


def dump_settings(env_id: str, settings: Settings) -> str:
    """Return the text of a YAML file from which `read_settings` reads `settings` for `env_id`."""
    return format_yaml({get_env_spec(env_id).id: settings})


def _read_env_entry(path: Path, env_id: str) -> Settings:
    python_config, expression = None, None
    if path.suffix == ".py":
        python_config = {"path": str(path.resolve()), "source": decode_source(path.read_bytes())}
        entries, expression = execute_python_config(**python_config), "hyperparams"
    elif path.is_file() or path.suffix.lower() in (".yml", ".yaml"):
        entries = parse_yaml(path.read_bytes(), path)
    else:
        entries = import_object("settings file or module", f"{path}:hyperparams")
        expression = f"resolve_name('{path}:hyperparams')"
    name = _select_entry_name(entries, env_id, path)
    settings = encode_objects(entries[name], expression and f"{expression}[{name!r}]")
    if python_config and "hyperparams[" in repr(settings):
        settings[PYTHON_CONFIG_KEY] = python_config
    return settings


def _select_entry_name(entries: Any, env_id: str, source: Path) -> str:
    spec = get_env_spec(env_id)
    if not isinstance(entries, dict):
        raise ValueError(f"{source} must map environment ids to their settings")
    for name in [spec.id, *["atari"] * is_atari(env_id), *["doom"] * is_doom(env_id), "default"]:
        if name in entries:
            if not isinstance(entries[name], dict) or not all(isinstance(key, str) for key in entries[name]):
                raise ValueError(f"The entry for {name} in {source} must be indented `key: value` lines")
            return name
    raise ValueError(f"{source} has no entry for {spec.id}, nor a `default`; it has {list(entries)}")


def _canonicalize_value(key: str, value: Any) -> Any:
    value = parse_scalar(value)
    if isinstance(value, float) and (
        (key in _INTEGER_KEYS and value.is_integer()) or (key == "n_timesteps" and 1 <= value < float("inf"))
    ):
        return int(value)
    if key == "normalize" and isinstance(value, dict):
        return {name: parse_scalar(item) for name, item in value.items()} or True
    if key == "normalize" and isinstance(value, str) and not (options := evaluate_expression(key, value)):
        return options == {}  # no options: VecNormalize with its defaults
    return value


def _move_frame_stack_before_normalization(settings: Settings) -> None:
    """Replace `frame_stack` with a `vec_env_wrapper`, which is applied before `normalize`.

    SB3 stores the observations that `VecNormalize` receives, so those must already be stacked.
    """
    wrappers = settings.get("vec_env_wrapper", [])
    wrappers = list(wrappers) if isinstance(wrappers, list) else [wrappers]
    if wrappers and isinstance(wrappers[-1], dict) and _FRAME_STACK_WRAPPER in wrappers[-1]:
        wrappers.pop()  # an override of `frame_stack` replaces the stored value
    settings["vec_env_wrapper"] = [*wrappers, {_FRAME_STACK_WRAPPER: {"n_stack": settings.pop("frame_stack")}}]


def _format_closest_match(name: str, known_names: Collection[str]) -> str:
    return f"; did you mean {difflib.get_close_matches(name, known_names, n=1, cutoff=0)[0]!r}?"
