"""Brings the attributes of a saved model to the current format. The model keeps the behavior that it was saved with."""

from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_dueling_per.algorithm.defaults import SWITCHES_OFF
from sb3_dueling_per.checks import check_format
from sb3_dueling_per.replay.buffer import PrioritizedReplayBuffer

FORMAT = 2
UPSTREAM_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def migrate_model(model: Any) -> None:
    """Run after `load` has copied the saved attributes and its keyword arguments. Other settings are still `None`."""
    state = vars(model)
    if "format_version" not in state:  # SB3 saves its schedule, and a new model has none yet
        state["format_version"] = 0 if "lr_schedule" in state else FORMAT
    check_format("model", model.format_version, FORMAT)
    if model.format_version < 1:  # saved by SB3 or sb3-contrib
        state |= {"dueling": False, "noisy": False, "policy_class": model._resolve_policy_class(model.policy_class)}
        _set_missing(state, n_steps=1)
    if model.format_version < 2:
        _set_missing(state, **SWITCHES_OFF)
        state |= {"_default_policy_kwargs": {}, "_corrects_q_values": False, "_transitions_per_update": None}
        state["_pending_gradient_steps"] = state.pop("_updates_owed", 0)
        if model.format_version == 1 and issubclass(model.replay_buffer_class, PrioritizedReplayBuffer):
            state["replay_buffer_kwargs"] = {"max_priority_decay": 1.0} | model.replay_buffer_kwargs
        if model.format_version < 1 and model.replay_buffer_class in UPSTREAM_BUFFERS:
            kwargs = {
                key: value for key, value in model.replay_buffer_kwargs.items() if key not in ("n_steps", "gamma")
            }
            state |= {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": kwargs}
    model.format_version = FORMAT


def _set_missing(state: dict[str, Any], **values: Any) -> None:
    state |= {name: value for name, value in values.items() if state[name] is None}
