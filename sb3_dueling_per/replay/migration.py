"""Converts the pickled state of an older replay buffer to the current format."""

from typing import Any

from sb3_dueling_per.checks import check_format

FORMAT = 2


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state`, from `PrioritizedReplayBuffer.__getstate__` of any version, in `FORMAT`. No array is copied."""
    check_format("replay buffer", state["format"], FORMAT)
    if state["format"] == FORMAT:
        return state
    capacity, observation_space, action_space, _ = state["arguments"]
    settings, columns = state["settings"], dict(state["columns"])
    n_envs = settings["n_envs"]
    columns["_has_successor"] = columns.pop("_linked")
    return {
        "format": FORMAT,
        "capacity": capacity,
        "observation_space": observation_space,
        "action_space": action_space,
        **settings,
        "action_mask_size": 0,
        "max_priority_decay": 1.0,
        **columns,
        "_frame_stores": {
            key: {
                "ids": store["ids"],
                "frames": [store["pool"]],
                "reference_counts": store["users"],
                "allocator_state": store["marks"],
            }
            for key, store in state["stores"].items()
        },
        "_priorities": {
            "values": state["priorities"],
            "insert_count": state["added"],
            "max_priority": state["max_priority"],
            "pending_count": min(min(settings["n_steps"] * n_envs, capacity) - n_envs, state["added"]),
        },
    }
