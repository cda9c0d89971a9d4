"""The search space of `-optimize`. Each dimension either keeps the preset's settings or replaces some."""

from collections.abc import Collection
from fractions import Fraction
from typing import Any

from gymnasium import spaces
from optuna import Trial

from sb3_dueling_per.algorithm.defaults import get_defaults, has_image
from sb3_dueling_per.config.expressions import is_encoded_object
from sb3_dueling_per.config.parsing import parse_schedule_endpoints
from sb3_dueling_per.config.settings import Settings, build_model_kwargs, merge_policy_kwargs
from sb3_dueling_per.replay import PrioritizedReplayBuffer

type Choices = dict[str, Settings]  # from each choice's label to the settings that it replaces

KEEP_PRESET = "preset"
LEARNING_RATE_FACTOR = "learning_rate_factor"
# Pairs of `tau` and `target_update_interval` with a lag of 100 to 4,000 transitions. Sampled independently, most pairs
# would freeze the target network.
TARGET_UPDATES = [(1.0, 100), (1.0, 250), (1.0, 1000), (1.0, 4000), (0.1, 32), (0.02, 32)]


class SearchSpace:
    """The settings that a study samples.

    :param preset: The resolved settings, with `policy`, that each trial starts from.
    :param observation_space: Selects the defaults for the settings that `preset` omits.
    :param fixed_keys: A dimension that would replace one of these settings is not searched.
    """

    def __init__(self, preset: Settings, observation_space: spaces.Space, fixed_keys: Collection[str] = ()) -> None:
        self._preset, defaults = preset, get_defaults(observation_space)
        self._dimensions = {
            name: choices
            for name, choices in _build_dimensions(preset, has_image(observation_space)).items()
            if not any(key in fixed_keys for choice in choices.values() for key in choice)
        }
        self._learning_rate = preset.get("learning_rate")
        if self._learning_rate is None:
            self._learning_rate = f"lin_{defaults['learning_rate'].start}_{defaults['learning_rate'].end}"
        self._searches_learning_rate = "learning_rate" not in fixed_keys and not is_encoded_object(self._learning_rate)

    def get_preset_params(self) -> dict[str, Any]:
        """Return the trial parameters that reproduce the preset."""
        return dict.fromkeys(self._dimensions, KEEP_PRESET) | {LEARNING_RATE_FACTOR: 1.0}

    def sample_settings(self, trial: Trial) -> Settings:
        """Return the complete settings of `trial`."""
        settings = dict(self._preset)
        factor = trial.suggest_float(LEARNING_RATE_FACTOR, 0.1, 10, log=True) if self._searches_learning_rate else 1
        if factor != 1:
            settings["learning_rate"] = _scale_learning_rate(self._learning_rate, factor)
        for name, choices in self._dimensions.items():
            settings |= choices.get(trial.suggest_categorical(name, [KEEP_PRESET, *choices]), {})
        return settings


def _scale_learning_rate(learning_rate: Any, factor: float) -> float | str:
    if not isinstance(learning_rate, str):
        return float(f"{factor * learning_rate:.4g}")
    start, end = parse_schedule_endpoints("learning_rate", learning_rate)
    return f"lin_{factor * start:.4g}_{factor * end:.4g}"


def _build_dimensions(preset: Settings, has_images: bool) -> dict[str, Choices]:
    n_envs, kwargs = preset["n_envs"], build_model_kwargs(preset)
    values: dict[str, tuple[Any, ...]] = {
        "gamma": (0.95, 0.98, 0.99, 0.995),
        "batch_size": (32, 64, 128, 256),
        "exploration_fraction": (0.01, 0.05, 0.2),
        "exploration_final_eps": (0.0, 0.01, 0.05),
        "exploration_temperature": (0.0, 0.03, 0.1),
        "advantage_learning": (0.0, 0.5, 0.9),
    }
    if issubclass(kwargs.get("replay_buffer_class") or PrioritizedReplayBuffer, PrioritizedReplayBuffer):
        values |= {
            "n_steps": (1, 3, 5, 10),
            "truncate_returns": (False, True),
            "per_alpha": (0.1, 0.3, 0.5, 0.7),
            "per_beta": ("lin_0.4_1", "lin_0.7_1", 1.0),
        }
    dimensions = {key: {str(value): {key: value} for value in choices} for key, choices in values.items()}
    dimensions["transitions_per_update"] = {
        str(count): {"train_freq": (ratio := Fraction(count, n_envs)).numerator, "gradient_steps": ratio.denominator}
        for count in ((4, 8, 16, 32) if has_images else (1, 2, 4, 8))
    }
    dimensions["target_update"] = {
        f"tau {tau} every {interval}": {"tau": tau, "target_update_interval": max(interval, n_envs)}
        for tau, interval in TARGET_UPDATES
    }
    has_convolutions = has_images and preset["policy"] != "MlpPolicy"
    architectures = [[], [128], [256]] if has_convolutions else [[64, 64], [128, 128], [256, 256]]
    dimensions["head_layers" if has_convolutions else "hidden_layers"] = {
        str(net_arch): {"policy_kwargs": merge_policy_kwargs(preset, net_arch=net_arch)} for net_arch in architectures
    }
    return dimensions
