"""Memory for frames, which are byte strings of one size, and the kernels that access a frame by its id."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_dueling_per.jit import compile_function

_CACHE_LINE_BYTES = 64
_MAX_CHUNK_BYTES = 2**24  # saved buffers are split at this size, so it must not increase

_memcmp: Any = types.ExternalFunction("memcmp", types.intc(types.voidptr, types.voidptr, types.intp))
_memmove: Any = types.ExternalFunction("memmove", types.voidptr(types.voidptr, types.voidptr, types.intp))


class FramePool:
    """A list of equal chunks of `2 ** chunk_bits` frames. Growing appends a chunk, so no frame is ever copied.

    :param frame_bytes: The size of a frame.
    :param max_frame_count: Bounds the chunk size of a small pool.
    """

    def __init__(self, frame_bytes: int, max_frame_count: int) -> None:
        chunk_size = min(_MAX_CHUNK_BYTES // max(frame_bytes, 1), 2 * max_frame_count)
        self.chunk_bits = max(chunk_size.bit_length() - 1, 0)
        self._frame_bytes = frame_bytes
        self._set_chunks([])

    def reserve_frames(self, frame_count: int) -> None:
        """Grow to at least `frame_count` frames. Their pages become resident when they are first written."""
        chunk_count = -((self.frame_count - frame_count) >> self.chunk_bits)  # rounded up
        self._set_chunks(self._chunks + [self._allocate_chunk() for _ in range(chunk_count)])

    def get_frames(self, frame_count: int) -> list[np.ndarray]:
        """Return views of the first `frame_count` frames, uint8 (at most the chunk size, frame_bytes) each."""
        starts = range(0, frame_count, 1 << self.chunk_bits)
        return [chunk[: frame_count - start] for start, chunk in zip(starts, self._chunks, strict=False)]

    def set_frames(self, arrays: list[np.ndarray]) -> None:
        """Use `arrays`, from `get_frames` or concatenated, as the chunks. Only a partial last chunk is copied."""
        size = 1 << self.chunk_bits
        chunks = [array[start : start + size] for array in arrays for start in range(0, len(array), size)]
        if chunks and len(partial_chunk := chunks[-1]) < size:
            chunks[-1] = self._allocate_chunk()
            chunks[-1][: len(partial_chunk)] = partial_chunk
        self._set_chunks([np.require(chunk, requirements=["C", "W"]) for chunk in chunks])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has its own addresses."""
        vars(self).update(state)
        self.set_frames(self._chunks)

    def _allocate_chunk(self) -> np.ndarray:
        return np.empty((1 << self.chunk_bits, self._frame_bytes), np.uint8)

    def _set_chunks(self, chunks: list[np.ndarray]) -> None:
        self._chunks, self.frame_count = chunks, len(chunks) << self.chunk_bits
        self.chunk_addresses = np.array([chunk.ctypes.data for chunk in chunks], np.uintp)


@intrinsic
def _prefetch_address(_: Any, address: Any) -> Any:
    """Emit a prefetch instruction for the cache line at `address`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), int32(0), int32(2), int32(1)])

    return types.void(types.uintp), generate_code


@compile_function
def _get_address(chunk_addresses: np.ndarray, chunk_bits: int, frame_id: int, frame_bytes: int) -> np.uintp:
    return chunk_addresses[frame_id >> chunk_bits] + np.uintp((frame_id & ((1 << chunk_bits) - 1)) * frame_bytes)


@compile_function
def find_frame(chunk_addresses: np.ndarray, chunk_bits: int, frame: np.ndarray, ids: np.ndarray, start: int) -> int:
    """Return the id in `ids` whose bytes equal `frame`, or -1. The search starts at `ids[start]`."""
    for step in range(len(ids)):
        frame_id = ids[(start + step) % len(ids)]
        if _memcmp(_get_address(chunk_addresses, chunk_bits, frame_id, len(frame)), frame.ctypes.data, len(frame)) == 0:
            return frame_id
    return -1


@compile_function
def write_frame(chunk_addresses: np.ndarray, chunk_bits: int, frame_id: int, frame: np.ndarray) -> None:
    """Copy `frame`, uint8 (frame_bytes,), into the pool at `frame_id`."""
    _memmove(_get_address(chunk_addresses, chunk_bits, frame_id, len(frame)), frame.ctypes.data, len(frame))


@compile_function
def copy_frames(chunk_addresses: np.ndarray, chunk_bits: int, frame_ids: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, uint8 (count, frame_bytes), with the frames at `frame_ids`, (count,)."""
    for i in range(len(frame_ids)):
        _memmove(
            out[i].ctypes.data, _get_address(chunk_addresses, chunk_bits, frame_ids[i], out.shape[1]), out.shape[1]
        )


@compile_function
def gather_frames(
    chunk_addresses: np.ndarray,
    chunk_bits: int,
    ids: np.ndarray,
    slots: np.ndarray,
    last_slots: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out[0]` with the observations of `slots`, and `out[1]` with the next observations of `last_slots`.

    `ids` is (capacity, 2, depth), and `out` is uint8 (2, batch_size, depth, frame_bytes). The hardware prefetcher
    cannot predict the addresses, so each sample is prefetched while the previous one is copied.
    """
    _, batch_size, depth, frame_bytes = out.shape
    addresses = np.empty((batch_size, 2, depth), np.uintp)
    for i in range(batch_size):
        for j in range(depth):
            addresses[i, 0, j] = _get_address(chunk_addresses, chunk_bits, ids[slots[i], 0, j], frame_bytes)
            addresses[i, 1, j] = _get_address(chunk_addresses, chunk_bits, ids[last_slots[i], 1, j], frame_bytes)
    for i in range(batch_size):
        for is_next in range(2):
            for j in range(depth):
                next_address = addresses[min(i + 1, batch_size - 1), is_next, j]
                for offset in range(0, frame_bytes, _CACHE_LINE_BYTES):
                    _prefetch_address(next_address + np.uintp(offset))  # type: ignore[call-arg]
                _memmove(out[is_next, i, j].ctypes.data, addresses[i, is_next, j], frame_bytes)
