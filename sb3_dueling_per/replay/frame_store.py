"""Stores observations, with each frame of a stack stored once."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_dueling_per.jit import compile_function
from sb3_dueling_per.replay.columns import STARTS_SEGMENT, check_finite, restore_column
from sb3_dueling_per.replay.frame_pool import FramePool, copy_frames, find_frame, gather_frames, write_frame
from sb3_dueling_per.replay.memory import require_memory

# The items of `_allocator_state`: frames with a reference, frames ever written, and the head of the free list or -1.
_USED_COUNT, _ALLOCATED_COUNT, _FREE_LIST_HEAD = range(3)
_MAX_FRAME_COUNT = 2**31  # ids are int32
_MIN_ROWS_FOR_ESTIMATE = 32


def get_subspaces(observation_space: spaces.Space) -> dict[str | None, spaces.Space]:
    """Return the subspaces of a `Dict` by key, or another space under `None`. Raise for an unsupported space."""
    subspaces: dict[Any, spaces.Space] = (
        dict(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else {None: observation_space}
    )
    for key, space in subspaces.items():
        is_flat_multi_discrete = isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1
        if not (is_flat_multi_discrete or isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary)):
            location = "" if key is None else f" at key {key!r}"
            raise ValueError(
                f"The observation space {space}{location} is not supported. Use Box, Discrete, MultiBinary, "
                f"one-dimensional MultiDiscrete or a Dict of those, for example through "
                f"gymnasium.wrappers.FlattenObservation"
            )
    return subspaces


class FrameStore:
    """The observation and next observation of each slot, for one space.

    An image is split into its channels; any other observation is a single frame. A slot stores the ids of its frames
    in a reference-counted pool. A new frame reuses an id only if its bytes equal those of a frame in the previous
    observation, so nothing is assumed about how, or whether, the images are stacked.

    :param space: A space from `get_subspaces`.
    :param key: Its key in a `Dict` space, or `None`.
    :param capacity: The number of slots.
    :param n_envs: The number of slots in a row.
    """

    def __init__(self, space: spaces.Space, key: str | None, capacity: int, n_envs: int) -> None:
        self._shape: tuple[int, ...] = get_obs_shape(space)  # type: ignore[assignment]
        self._dtype = np.dtype(space.dtype)
        self._key, self._name = key, "an observation" if key is None else f"observation[{key!r}]"
        self._is_channels_last = len(self._shape) == 3 and self._shape[2] < min(self._shape[:2])
        if self._is_channels_last:
            self._shape = (self._shape[2], *self._shape[:2])
        self._depth = int(self._shape[0]) if len(self._shape) >= 3 else 1
        self.frame_bytes = int(math.prod(self._shape)) * self._dtype.itemsize // self._depth
        self._capacity, self._n_envs = capacity, n_envs
        self._filled_slot_count = 0
        self._ids = np.zeros((capacity, 2, self._depth), np.int32)
        # A slot's old frames are released after its new ones are written, hence `capacity + 1`.
        self._max_frame_count = 2 * self._depth * (capacity + 1)
        self._pool = FramePool(self.frame_bytes, self._max_frame_count)
        self._reference_counts = np.zeros(self._max_frame_count, np.int32)  # of a free frame: the next free id
        self._allocator_state = np.array([0, 0, -1])
        self._checked_frame_count = 0

    @property
    def min_nbytes(self) -> int:
        """The size of the full store if each transition adds one frame."""
        return self._ids.nbytes + self._capacity * (self.frame_bytes + 4)

    @property
    def frame_count(self) -> int:
        """The number of frame ids that have been used."""
        return self._allocator_state.item(_ALLOCATED_COUNT)

    @property
    def nbytes(self) -> int:
        """The size of the memory written so far."""
        return self._ids[: self._filled_slot_count].nbytes + self.frame_count * (self.frame_bytes + 4)

    def prepare_frames(self, observations: Any, count: int) -> np.ndarray:
        """Validate `count` observations, reserve memory, and return them as uint8 (count, depth, frame_bytes)."""
        source = np.asarray(observations if self._key is None else observations[self._key])
        if source.size * self._dtype.itemsize != count * self._depth * self.frame_bytes:
            raise ValueError(f"Expected {self._name} of the buffer's space for {count} envs, got shape {source.shape}")
        if self._dtype.kind == "f":
            source = source.astype(self._dtype, copy=False)  # may overflow to infinity
        if source.dtype.kind == "f":
            check_finite(source, self._name, count, self._n_envs)
        frame_count = min(self._allocator_state.item(_USED_COUNT) + 2 * self._depth * count, self._max_frame_count)
        if frame_count > self._pool.frame_count:
            self._grow_pool(frame_count)
        if self._is_channels_last:
            source = np.moveaxis(source, -1, -3)
        return np.ascontiguousarray(source, self._dtype).view(np.uint8).reshape(count, self._depth, -1)

    def write_frames(self, first_slot: int, frames: np.ndarray, next_frames: np.ndarray, flags: np.ndarray) -> None:
        """Fill consecutive slots from `first_slot` on with two results of `prepare_frames`.

        Sets `STARTS_SEGMENT` in `flags`, (count, 3), where an observation is not the env's previous next observation.
        """
        _write_frames(
            self._pool.chunk_addresses,
            self._pool.chunk_bits,
            self._reference_counts,
            self._allocator_state,
            self._ids,
            self._n_envs,
            self._filled_slot_count,
            first_slot,
            frames,
            next_frames,
            flags,
        )
        self._filled_slot_count = max(self._filled_slot_count, first_slot + len(frames))

    def read_observations(self, slots: np.ndarray, last_slots: np.ndarray) -> np.ndarray:
        """Return the observations of `slots` and the next observations of `last_slots`, (2, batch_size, *obs_shape)."""
        frames = np.empty((2, len(slots), self._depth, self.frame_bytes), np.uint8)
        gather_frames(self._pool.chunk_addresses, self._pool.chunk_bits, self._ids, slots, last_slots, frames)
        observations = np.ndarray((2, len(slots), *self._shape), self._dtype, frames)
        return observations.transpose(0, 1, 3, 4, 2) if self._is_channels_last else observations

    def read_frame_ids(self, slots: np.ndarray, last_slots: np.ndarray) -> np.ndarray:
        """Return the ids of the frames that `read_observations` would copy, int32 (2, batch_size, depth)."""
        return np.stack([self._ids[slots, 0], self._ids[last_slots, 1]])

    def read_frames(self, frame_ids: np.ndarray) -> np.ndarray:
        """Return uint8 (count, frame_bytes) for `frame_ids`, (count,)."""
        frames = np.empty((len(frame_ids), self.frame_bytes), np.uint8)
        copy_frames(self._pool.chunk_addresses, self._pool.chunk_bits, frame_ids, frames)
        return frames

    def view_observations(self, frames: th.Tensor) -> th.Tensor:
        """View uint8 (batch_size * depth, frame_bytes) as (batch_size, *obs_shape)."""
        observations = frames.view(getattr(th, self._dtype.name)).view(-1, *self._shape)
        return observations.permute(0, 2, 3, 1) if self._is_channels_last else observations

    def estimate_max_frame_count(self) -> int:
        """An upper estimate of `frame_count` for the full store, from the frames per slot so far."""
        has_estimate = self._filled_slot_count >= _MIN_ROWS_FOR_ESTIMATE * self._n_envs
        frames_per_slot = self.frame_count / self._filled_slot_count if has_estimate else 1
        return int(1.1 * max(frames_per_slot * self._capacity, self.frame_count))

    def get_state(self) -> dict[str, Any]:
        """Return the state for `set_state`, as views of the filled parts."""
        return {
            "ids": self._ids[: self._filled_slot_count],
            "frames": self._pool.get_frames(self.frame_count),
            "reference_counts": self._reference_counts[: self.frame_count],
            "allocator_state": self._allocator_state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state` into an empty instance, which takes ownership of the arrays."""
        self._filled_slot_count = len(state["ids"])
        self._ids = restore_column(self._ids, state["ids"])
        self._pool.set_frames(state["frames"])
        self._reference_counts = restore_column(self._reference_counts, state["reference_counts"])
        self._allocator_state[:] = state["allocator_state"]

    def _grow_pool(self, frame_count: int) -> None:
        """Reserve `frame_count` frames. Raise early if the full store, at the observed frame rate, cannot fit."""
        estimated_count = frame_count
        if self._filled_slot_count >= _MIN_ROWS_FOR_ESTIMATE * self._n_envs:
            frames_per_slot = self._allocator_state.item(_USED_COUNT) / self._filled_slot_count
            estimated_count = max(frame_count, int(frames_per_slot * self._capacity))
        if estimated_count >= _MAX_FRAME_COUNT:
            raise MemoryError(f"The replay buffer needs {estimated_count:,} frames, above 2**31: lower buffer_size")
        if estimated_count > 1.05 * self._checked_frame_count:
            require_memory(estimated_count * (self.frame_bytes + 4), self._capacity, self.nbytes)
            self._checked_frame_count = estimated_count
        self._pool.reserve_frames(frame_count)


@compile_function
def _allocate_frame(reference_counts: np.ndarray, allocator_state: np.ndarray) -> int:
    frame_id = allocator_state[_FREE_LIST_HEAD]
    if frame_id >= 0:
        allocator_state[_FREE_LIST_HEAD] = reference_counts[frame_id]
    else:
        frame_id = allocator_state[_ALLOCATED_COUNT]
        allocator_state[_ALLOCATED_COUNT] += 1
    allocator_state[_USED_COUNT] += 1
    reference_counts[frame_id] = 0
    return frame_id


@compile_function
def _release_frame(reference_counts: np.ndarray, allocator_state: np.ndarray, frame_id: int) -> None:
    reference_counts[frame_id] -= 1
    if reference_counts[frame_id] == 0:
        reference_counts[frame_id], allocator_state[_FREE_LIST_HEAD] = allocator_state[_FREE_LIST_HEAD], frame_id
        allocator_state[_USED_COUNT] -= 1


@compile_function
def _write_frames(
    chunk_addresses: np.ndarray,
    chunk_bits: int,
    reference_counts: np.ndarray,
    allocator_state: np.ndarray,
    ids: np.ndarray,
    n_envs: int,
    filled_slot_count: int,
    first_slot: int,
    frames: np.ndarray,
    next_frames: np.ndarray,
    flags: np.ndarray,
) -> None:
    count, depth, _ = frames.shape
    new_ids = np.empty((2, depth), np.int32)
    for i in range(count):
        slot = first_slot + i
        has_previous = filled_slot_count > 0 or slot >= n_envs
        previous_ids = ids[(slot - n_envs) % len(ids), 1][: depth if has_previous else 0]
        for is_next in range(2):
            for j in range(depth):
                frame = next_frames[i, j] if is_next else frames[i, j]
                candidate_ids = new_ids[0] if is_next else previous_ids
                frame_id = find_frame(chunk_addresses, chunk_bits, frame, candidate_ids, j + is_next)
                if not is_next and not (has_previous and frame_id == previous_ids[j]):
                    flags[i, STARTS_SEGMENT] = True
                if frame_id < 0 and j > 0:  # the padding at an episode's start repeats one frame
                    frame_id = find_frame(chunk_addresses, chunk_bits, frame, new_ids[is_next, j - 1 : j], j)
                if frame_id < 0:
                    frame_id = _allocate_frame(reference_counts, allocator_state)
                    write_frame(chunk_addresses, chunk_bits, frame_id, frame)
                reference_counts[frame_id] += 1
                new_ids[is_next, j] = frame_id
        for is_next in range(2):
            for j in range(depth):
                if slot < filled_slot_count:
                    _release_frame(reference_counts, allocator_state, ids[slot, is_next, j])
                ids[slot, is_next, j] = new_ids[is_next, j]
