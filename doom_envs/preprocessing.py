"""Converts the engine's 160x120 buffers to stacks of cropped and resized frames."""

from contextlib import suppress

import numpy as np
from numba import config, njit

from doom_envs.scenarios import SCREEN_WIDTH


class FrameStack:
    """The latest frames of one buffer, oldest first, as a `(length * channel_count, height, width)` array.

    The engine returns palette indices, and only the cropped rows are converted here: its own conversion of the
    whole screen would take a quarter of each step.

    :param palettes: `(channel_count, 256)` of `uint8`: each channel's value for each byte of the buffer.
    :param crop: The first row that is kept, and the row after the last.
    :param length: The number of frames.
    :param size: The height and width of a frame.
    :param average: If true, a pixel is the mean of those that it covers. Otherwise it is the central one.
    """

    def __init__(
        self, palettes: np.ndarray, crop: tuple[int, int], length: int, size: tuple[int, int], *, average: bool = True
    ) -> None:
        self.shape = (length * len(palettes), *size)
        self._palettes = np.ascontiguousarray(palettes)
        self._rows = _compute_spans(*crop, size[0], average)
        self._columns = _compute_spans(0, SCREEN_WIDTH, size[1], average)
        self._stack = np.zeros(self.shape, np.uint8)

    def reset(self, buffer: np.ndarray) -> np.ndarray:
        """Fill the stack with an episode's first frame, and return a copy."""
        channel_count = len(self._palettes)
        self._stack.reshape(-1, channel_count, *self.shape[1:])[:] = self.push_frame(buffer)[-channel_count:]
        return self._stack.copy()

    def push_frame(self, buffer: np.ndarray | None) -> np.ndarray:
        """Append a frame, or repeat the last one if `buffer` is None, and return a copy of the stack."""
        channel_count = len(self._palettes)
        if channel_count < self.shape[0]:
            self._stack[:-channel_count] = self._stack[channel_count:]
        if buffer is not None:
            _downsample_frame(buffer, self._palettes, self._rows, self._columns, self._stack)
        return self._stack.copy()


def _compute_spans(start: int, stop: int, count: int, average: bool) -> np.ndarray:
    """Split a range of pixels into `(count, 2)` half-open spans of at least one pixel."""
    edges = start + np.arange(count + 1) * (stop - start) // count
    starts, stops = edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)
    if not average:
        starts = (starts + stops) // 2
        stops = starts + 1
    return np.stack([starts, stops], axis=1).astype(np.uint32)


@njit(error_model="numpy")
def _downsample_frame(
    buffer: np.ndarray, palettes: np.ndarray, rows: np.ndarray, columns: np.ndarray, stack: np.ndarray
) -> None:
    """Write the mean of each span of `rows` and `columns` into the last channels of `stack`."""
    width = len(columns)
    column_counts = (columns[:, 1] - columns[:, 0]).astype(np.float32)
    is_half_width = 2 * width == buffer.shape[1] and column_counts[0] == 2  # the default, which has a faster loop
    sums = np.empty(width, np.int32)
    for channel in range(len(palettes)):
        palette, frame = palettes[channel], stack[len(stack) - len(palettes) + channel]
        for y in range(len(rows)):
            sums[:] = 0
            for row in range(rows[y, 0], rows[y, 1]):
                pixels = buffer[row]
                if is_half_width:
                    for x in range(width):
                        sums[x] += palette[pixels[2 * x]] + palette[pixels[2 * x + 1]]
                else:
                    for x in range(width):
                        for column in range(columns[x, 0], columns[x, 1]):
                            sums[x] += palette[pixels[column]]
            row_count = np.float32(rows[y, 1] - rows[y, 0])
            for x in range(width):
                frame[y, x] = np.uint8(np.float32(sums[x]) / (row_count * column_counts[x]) + np.float32(0.5))


if not config.DISABLE_JIT:  # type: ignore[attr-defined]
    with suppress(RuntimeError):  # no cache directory is writable: compile in each process
        _downsample_frame.enable_caching()
