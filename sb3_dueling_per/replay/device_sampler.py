"""Samples a `PrioritizedReplayBuffer` onto a device, from a copy of its frames there.

The host buffer remains complete, so checkpoints do not depend on the device. It also selects the slots and computes the
returns, so that logic exists once. The results are small, and take one transfer.
"""

from typing import Any

import numpy as np
import torch as th

from sb3_dueling_per.replay.buffer import PrioritizedReplayBuffer, PrioritizedSamples, convert_batch
from sb3_dueling_per.replay.frame_store import FrameStore
from sb3_dueling_per.torch_internals import copy_tensors, describe_tensors, list_tensors, map_tensors

UPLOAD_BLOCK_BYTES = 2**26  # bounds the host's temporary copy of the frames
_ALIGNMENT_BYTES = 16


class DeviceSampler:
    """Gives the result of `buffer.sample` for the same random numbers.

    :param buffer: It may be extended or reset between samples.
    :param device: Holds the frames and receives the batches.
    :param max_bytes: The limit for the frames. Above it, each batch's observations are transferred from the host.
    """

    def __init__(self, buffer: PrioritizedReplayBuffer, device: th.device, max_bytes: int) -> None:
        self.buffer, self._device, self._max_bytes = buffer, device, max_bytes
        self._frames: dict[FrameStore, th.Tensor] = {}  # uint8 (frame_count, frame_bytes), indexed by frame id
        self._insert_count = 0  # the buffer's, at the last upload
        self._transfer: _PackedTransfer | None = None

    def sample(self, batch_size: int) -> PrioritizedSamples:
        """The next call overwrites the batch's tensors. Read a result from the device before that call."""
        if not self._upload_new_frames():
            return self._transfer_batch(self.buffer.sample_arrays(batch_size))
        batch = self._transfer_batch(self.buffer._sample_batch(batch_size, None, FrameStore.read_frame_ids))
        return batch._replace(
            observations=self._gather_observations(batch.observations),
            next_observations=self._gather_observations(batch.next_observations),
        )

    def _upload_new_frames(self) -> bool:
        """Returns false if the frames exceed `max_bytes`."""
        stores, insert_count = list(self.buffer._frame_stores.values()), self.buffer._priorities.insert_count
        if stores != list(self._frames) or any(len(self._frames[store]) < store.frame_count for store in stores):
            self._frames, self._insert_count = {}, 0
            shapes = {store: (store.estimate_max_frame_count(), store.frame_bytes) for store in stores}
            if sum(count * size for count, size in shapes.values()) > self._max_bytes:
                return False
            self._frames = {
                store: th.empty(shape, dtype=th.uint8, device=self._device) for store, shape in shapes.items()
            }
        capacity = self.buffer.capacity
        new_slots = np.arange(max(self._insert_count, insert_count - capacity), insert_count) % capacity
        for store, frames in self._frames.items() if len(new_slots) else ():
            frame_ids = np.unique(store.read_frame_ids(new_slots, new_slots)).astype(np.int64)
            block_size = max(UPLOAD_BLOCK_BYTES // store.frame_bytes, 1)
            for block in np.split(frame_ids, range(block_size, len(frame_ids), block_size)):
                indices, values = (th.from_numpy(each).to(self._device) for each in (block, store.read_frames(block)))
                frames.index_copy_(0, indices, values)
        self._insert_count = insert_count
        return True

    def _gather_observations(self, frame_ids: Any, key: str | None = None) -> Any:
        if isinstance(frame_ids, dict):
            return {key: self._gather_observations(part, key) for key, part in frame_ids.items()}
        store = self.buffer._frame_stores[key]
        return store.view_observations(self._frames[store].index_select(0, frame_ids.flatten()))

    def _transfer_batch(self, arrays: PrioritizedSamples) -> PrioritizedSamples:
        batch = convert_batch(arrays, th.device("cpu"))
        sources = list_tensors(batch)
        if self._transfer is None or self._transfer.layout != describe_tensors(sources):
            self._transfer = _PackedTransfer(sources, self._device)
        tensors = iter(self._transfer.send_tensors(sources))
        return map_tensors(lambda _: next(tensors), batch)


class _PackedTransfer:
    """Copies tensors with the shapes and dtypes of `examples` to `device` in one asynchronous transfer."""

    def __init__(self, examples: list[th.Tensor], device: th.device) -> None:
        self.layout = describe_tensors(examples)
        sizes = [-(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for tensor in examples]
        self._host_bytes = th.empty(sum(sizes), dtype=th.uint8, pin_memory=device.type == "cuda")
        self._device_bytes = th.empty_like(self._host_bytes, device=device)
        self._host_views, self._device_views = (
            [
                part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for part, tensor in zip(memory.split(sizes), examples, strict=True)
            ]
            for memory in (self._host_bytes, self._device_bytes)
        )

    def send_tensors(self, sources: list[th.Tensor]) -> list[th.Tensor]:
        copy_tensors(self._host_views, sources)
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)
        return self._device_views
