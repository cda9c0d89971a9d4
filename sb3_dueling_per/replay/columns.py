"""Helpers for the per-transition arrays: flags, bit-packed action masks, validation and restoration."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The columns of a `flags` array, bool (transition_count, 3). No n-step return extends into a transition that has
# `IS_DISCARDED` or `STARTS_SEGMENT`.
FLAG_COUNT = 3
IS_TIMEOUT, IS_DISCARDED, STARTS_SEGMENT = range(FLAG_COUNT)


def pack_action_masks(infos: Sequence[dict[str, Any]], keys: tuple[str, str], mask_size: int) -> np.ndarray:
    """Return the masks at `keys` of each info as bits, uint8 (len(infos), 2, ceil(mask_size / 8))."""
    masks = np.empty((len(infos), 2, mask_size), bool)
    for env_index, info in enumerate(infos):
        for key_index, key in enumerate(keys):
            if key not in info:
                raise ValueError(f"infos[{env_index}] has no {key!r}, which action_mask_size={mask_size} requires")
            mask = np.asarray(info[key])
            if mask.shape != (mask_size,):
                raise ValueError(f"infos[{env_index}][{key!r}] has shape {mask.shape}, expected ({mask_size},)")
            masks[env_index, key_index] = mask
    return np.packbits(masks, axis=-1)


def unpack_action_masks(packed_masks: np.ndarray, slots: np.ndarray, mask_size: int) -> np.ndarray:
    """Return bool (len(slots), mask_size) from the column `packed_masks`, uint8 (buffer_size, n_envs, byte_count)."""
    rows = packed_masks.reshape(-1, packed_masks.shape[-1]).take(slots, axis=0)
    return np.unpackbits(rows, axis=1, count=mask_size).view(bool)


def check_finite(values: np.ndarray, name: str, transition_count: int, n_envs: int) -> None:
    """Raise `FloatingPointError` if `values`, which has one item per transition in row order, has NaN or infinity."""
    is_finite = np.isfinite(values)
    if np.count_nonzero(is_finite) != values.size:
        flat_index = int(is_finite.argmin())
        env_index = flat_index // (values.size // transition_count) % n_envs
        raise FloatingPointError(
            f"Env {env_index} returned {values.flat[flat_index]} in {name}, which must be finite; "
            f"the transition was not stored"
        )


def restore_column(empty_column: np.ndarray, saved_rows: np.ndarray) -> np.ndarray:
    """Return a column that starts with `saved_rows`. A full column is reused without a copy."""
    if len(saved_rows) == len(empty_column):
        return np.require(saved_rows, requirements=["C", "A", "W"])
    empty_column[: len(saved_rows)] = saved_rows
    return empty_column
