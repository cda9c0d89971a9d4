"""The default settings. They depend on the kind of observation, and never on the env's id."""

import inspect
import math
from copy import copy, deepcopy
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import LinearSchedule

from sb3_dueling_per.algorithm.schedules import WarmRestartSchedule
from sb3_dueling_per.policies import DuelingPolicy, is_compact_cnn_input
from sb3_dueling_per.replay.buffer import PrioritizedReplayBuffer

MIN_IMAGE_SIZE = 18  # rows and columns; no default convolution fits a smaller image
UPSTREAM_TRAIN_FREQ = 4
MIN_EXPLORATION_STEPS_PER_ENV = 1000
MAX_CPU_MULTIPLICATIONS = 10_000_000  # in a batch's forward pass, for which a Numba update takes about 2 ms
_MODEL_OPTIONS = ("dueling", "noisy", "normalize_observations", "normalize_rewards", "use_action_masks")

SWITCHES_OFF: dict[str, Any] = {
    "truncate_returns": False,
    "huber_delta": 1.0,
    "advantage_learning": 0.0,
    "exploration_temperature": 0.0,
    "exploration_min_steps": 0,
    "exploration_max_repeat": 1,
    "normalize_observations": False,
    "normalize_rewards": False,
}
VECTOR_DEFAULTS: dict[str, Any] = SWITCHES_OFF | {
    "learning_rate": WarmRestartSchedule(1e-3, 0.0),
    "batch_size": 64,
    "transitions_per_update": 2,
    "n_steps": 5,
    "final_n_steps": 2,
    "truncate_returns": True,
    "huber_delta": math.inf,
    "target_update_interval": 100,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.02,
    "exploration_min_steps": 5000,
    "exploration_max_repeat": 100,
    "normalize_observations": True,
    "normalize_rewards": True,
    "policy_kwargs": {"net_arch": [128, 128, 128], "layer_norm": True, "output_gain": 1e-3},
    "optimizer": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.1, "fused": True}},
}
# A table: the states share nothing, and an untried action keeps its initial value, which hidden layers would change.
DISCRETE_DEFAULTS: dict[str, Any] = VECTOR_DEFAULTS | {
    "learning_rate": WarmRestartSchedule(1.5e-3, 0.0),
    "final_n_steps": 1,
    "exploration_min_steps": 50_000,
    "exploration_max_repeat": 1,
    "policy_kwargs": VECTOR_DEFAULTS["policy_kwargs"] | {"net_arch": []},
    "optimizer": {},
}
# Goal-conditioned tasks have these, and three layers diverged on them at a constant learning rate.
DICT_DEFAULTS: dict[str, Any] = VECTOR_DEFAULTS | {
    "policy_kwargs": VECTOR_DEFAULTS["policy_kwargs"] | {"net_arch": [128, 128]},
}
IMAGE_DEFAULTS: dict[str, Any] = SWITCHES_OFF | {
    "learning_rate": WarmRestartSchedule(1e-3, 5e-5),
    "batch_size": 32,
    "transitions_per_update": 8,
    "n_steps": 5,
    "target_update_interval": 500,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.05,
    "exploration_temperature": 0.02,
    "advantage_learning": 0.9,
    "normalize_observations": True,
    "normalize_rewards": True,
}
# `CompactCNN` has layer normalization, which keeps it stable with a target network that lags by only 8 updates.
COMPACT_IMAGE_DEFAULTS: dict[str, Any] = IMAGE_DEFAULTS | {
    "learning_rate": WarmRestartSchedule(1e-3, 0.0),
    "batch_size": 64,
    "final_n_steps": 3,
    "huber_delta": math.inf,
    "optimizer": VECTOR_DEFAULTS["optimizer"],
    "target_update_interval": 64,
    "exploration_fraction": 0.005,
    "exploration_min_steps": 5000,
    "exploration_final_eps": 0.007,
    "exploration_temperature": LinearSchedule(0.025, 0.005, 1.0),
}
QUANTILE_COUNT = 32  # sb3-contrib's 200 take several times as long on a CPU


def has_image(space: spaces.Space) -> bool:
    """Whether the space is or holds an image, also one of floats, that is large enough for a default convolution."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    images = [part for part in parts if is_image_space(part, normalized_image=True)]
    return any(sorted(image.shape or ())[1] >= MIN_IMAGE_SIZE for image in images)


def get_defaults(observation_space: spaces.Space) -> dict[str, Any]:
    if has_image(observation_space):
        return COMPACT_IMAGE_DEFAULTS if is_compact_cnn_input(observation_space) else IMAGE_DEFAULTS
    if isinstance(observation_space, spaces.Discrete):
        return DISCRETE_DEFAULTS
    return DICT_DEFAULTS if isinstance(observation_space, spaces.Dict) else VECTOR_DEFAULTS


def apply_defaults(model: Any, upstream_class: type) -> None:
    """Set each of the model's settings that is `None`."""
    upstream = {name: each.default for name, each in inspect.signature(upstream_class).parameters.items()}
    if model.double_q or model.dueling or model.per_alpha:
        defaults = _adapt_defaults(
            model, get_defaults(model.observation_space), is_quantile_model=upstream_class is not DQN
        )
    else:
        defaults = SWITCHES_OFF | {name: upstream[name] for name in upstream.keys() & VECTOR_DEFAULTS.keys()}
    if model.final_n_steps is None and defaults.get("final_n_steps"):
        model._default_n_steps = defaults["n_steps"]
    transitions_per_update, policy_kwargs = defaults.pop("transitions_per_update", None), defaults.pop("policy_kwargs")
    for name, value in defaults.items():
        if getattr(model, name) is None:
            setattr(model, name, copy(value))
    if model._default_policy_kwargs is None:
        model._default_policy_kwargs = deepcopy(policy_kwargs or {})
    if model.max_grad_norm == "auto":
        model.max_grad_norm = upstream["max_grad_norm"]
    if model.train_freq is None and model.gradient_steps is None:
        model._transitions_per_update = transitions_per_update
    _set_update_frequency(model)


def is_faster_on_cpu(model: Any) -> bool:
    """Whether Numba runs the model's network, and in less time than a GPU's kernel launches would take."""
    kwargs = build_policy_kwargs(model)
    is_plain_mlp = (
        model.backend in ("auto", "numba")
        and model.policy_class in model.policy_aliases.values()
        and not (has_image(model.observation_space) or "features_extractor_class" in kwargs)
        and kwargs.get("activation_fn", th.nn.ReLU) in (th.nn.ReLU, th.nn.Tanh)
    )
    output_size = model.action_layout.output_size * kwargs.get("n_quantiles", 1)
    net_arch = [64, 64] if kwargs.get("net_arch") is None else kwargs["net_arch"]
    sizes = [spaces.flatdim(model.observation_space), *net_arch, output_size]
    multiplication_count = model.batch_size * sum(map(math.prod, pairwise(sizes)))
    return model.backend == "numba" or (is_plain_mlp and multiplication_count <= MAX_CPU_MULTIPLICATIONS)


def build_policy_kwargs(model: Any) -> dict[str, Any]:
    """The policy's arguments: the model's own switches, the defaults, and `policy_kwargs`."""
    if misplaced := model.policy_kwargs.keys() & set(_MODEL_OPTIONS):
        raise ValueError(f"Pass {' and '.join(sorted(misplaced))} to the model itself, not in policy_kwargs")
    options = {name: getattr(model, name) for name in _MODEL_OPTIONS}
    if issubclass(model.policy_class, DuelingPolicy):
        options["gap_correction"] = model.advantage_learning if model._corrects_q_values else 0.0
        options["action_factors"] = model._env_action_factors
        return options | (model._default_policy_kwargs or {}) | model.policy_kwargs
    if unsupported := [f"{name}=False" for name in _MODEL_OPTIONS[:-1] if options[name]]:
        raise ValueError(
            f"{model.policy_class.__name__} lacks this package's layers: derive it from a policy in "
            f"sb3_dueling_per.policies, or pass {' and '.join(unsupported)}"
        )
    if not model.action_layout.is_identity:
        raise ValueError(f"For {model.action_space}, derive the policy from one in sb3_dueling_per.policies")
    return model.policy_kwargs


def _adapt_defaults(model: Any, defaults: dict[str, Any], is_quantile_model: bool) -> dict[str, Any]:
    """Drop the defaults that would change the meaning of an argument that the user has passed."""
    defaults = {"policy_kwargs": {}} | defaults
    if not issubclass(model.policy_class, DuelingPolicy):
        defaults["normalize_rewards"] = False
    if False in (model.normalize_rewards, defaults["normalize_rewards"]):  # these two suit values of order 1
        defaults["huber_delta"] = 1.0
        defaults.pop("optimizer", None)
    contrib_kwargs = {"eps": 0.01 / (model.batch_size or defaults["batch_size"])} if is_quantile_model else {}
    optimizer = defaults.pop("optimizer", {"optimizer_kwargs": contrib_kwargs | {"fused": True}})
    if not model.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
        defaults["policy_kwargs"] = defaults["policy_kwargs"] | optimizer
    if is_quantile_model:
        defaults |= {"policy_kwargs": defaults["policy_kwargs"] | {"n_quantiles": QUANTILE_COUNT}, "huber_delta": 1.0}
    if model.tau != 1:
        defaults["target_update_interval"] = 1
    if defaults["exploration_min_steps"]:  # epsilon must not have decayed before an env's first episodes end
        defaults["exploration_min_steps"] = max(
            defaults["exploration_min_steps"], MIN_EXPLORATION_STEPS_PER_ENV * model.n_envs
        )
    if model.exploration_fraction is not None:
        defaults["exploration_min_steps"] = 0
    if not issubclass(model.replay_buffer_class, PrioritizedReplayBuffer):
        defaults |= {"n_steps": 1, "final_n_steps": None}
    if issubclass(model.replay_buffer_class, HerReplayBuffer):  # relabeling supplies the rewards that exploration seeks
        defaults |= {"exploration_min_steps": 0, "exploration_max_repeat": 1}
    if model.n_steps is not None:
        defaults["final_n_steps"] = None
    if model.policy_class.__init__ is not DuelingPolicy.__init__:  # it may pass these arguments itself
        defaults |= {"policy_kwargs": {}, "normalize_observations": False}
    if "features_extractor_class" in model.policy_kwargs:  # it may need the raw values
        defaults["normalize_observations"] = False
    return defaults


def _set_update_frequency(model: Any) -> None:
    """Keep the ratio of transitions to updates, also after `load` with another number of envs."""
    frequency = model.train_freq.frequency if isinstance(model.train_freq, TrainFreq) else model.train_freq
    if [frequency, model.gradient_steps] != model._derived_update_frequency:  # the user has set one of the two
        model._transitions_per_update = None
    if model._transitions_per_update is None:
        model.train_freq = UPSTREAM_TRAIN_FREQ if model.train_freq is None else model.train_freq
        model.gradient_steps = 1 if model.gradient_steps is None else model.gradient_steps
        return
    divisor = math.gcd(model._transitions_per_update, model.n_envs)
    model.train_freq, model.gradient_steps = model._transitions_per_update // divisor, model.n_envs // divisor
    model._derived_update_frequency = [model.train_freq, model.gradient_steps]
