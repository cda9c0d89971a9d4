"""A matrix product that reads and writes through offsets, so a convolution needs no copy of its patches."""

import numpy as np

from sb3_dueling_per.jit import compile_function
from sb3_dueling_per.numba_backend import simd
from sb3_dueling_per.numba_backend.simd import BLOCK_SIZE, LANES, PANEL_WIDTH, ROWS

# A panel is `PANEL_WIDTH` columns of the right operand, `DEPTH` rows deep: it fits the L1 cache. `PANEL_COUNT` panels
# and `ROW_BLOCK` rows of the left operand fit the L2 cache.
DEPTH, PANEL_COUNT, ROW_BLOCK = 256, 8, 12 * ROWS


@compile_function
def make_strided_offsets(count: int | np.int64, stride: int | np.int64) -> np.ndarray:
    offsets = np.empty(count, np.int64)
    for i in range(count):
        offsets[i] = i * stride
    return offsets


@compile_function
def make_zeros(count: int | np.int64) -> np.ndarray:
    zeros = np.empty(count, np.float32)
    for i in range(count):
        zeros[i] = 0
    return zeros


@compile_function
def _allocate_aligned(count: int | np.int64) -> np.ndarray:
    """Uninitialized floats that start on a cache line."""
    unaligned_buffer = np.empty(count + 16, np.float32)
    skip = (-np.int64(unaligned_buffer.ctypes.data) % 64) // 4
    return unaligned_buffer[skip : skip + count]


@compile_function
def _pack_panels(
    b: np.ndarray, transposed: bool | np.bool_, first_term: int, depth: int, left: int, right: int, panels: np.ndarray
) -> None:
    """Copy `depth` rows and the columns from `left` to `right` of `b`, or of its transpose. The padding is zero."""
    stride, full_right = b.shape[1], right - (right - left) % PANEL_WIDTH
    full_depth = depth - depth % BLOCK_SIZE if transposed else depth
    if transposed:
        for n in range(left, full_right, BLOCK_SIZE):
            start = (n - left) // PANEL_WIDTH * PANEL_WIDTH * depth + (n - left) % PANEL_WIDTH
            for k in range(0, full_depth, BLOCK_SIZE):
                simd.transpose_block(b, n * stride + first_term + k, stride, panels, start + k * PANEL_WIDTH)
    else:
        for k in range(depth):
            for n in range(left, full_right, PANEL_WIDTH):
                simd.copy_panel_row(b, (first_term + k) * stride + n, panels, (n - left) * depth + k * PANEL_WIDTH)
    for n in range(left, right, PANEL_WIDTH):
        for k in range(full_depth if n < full_right else 0, depth):
            start, span = (n - left) * depth + k * PANEL_WIDTH, min(PANEL_WIDTH, right - n)
            for j in range(PANEL_WIDTH):
                panels[np.uint64(start + j)] = 0
            for j in range(span):
                panels[np.uint64(start + j)] = b[n + j, first_term + k] if transposed else b[first_term + k, n + j]


@compile_function
def _has_contiguous_vectors(offsets: np.ndarray, left: int, span: int) -> bool:
    """Whether `offsets[left : left + span]` consists of runs of `LANES` adjacent offsets."""
    is_contiguous = span % LANES == 0
    for j in range(span):
        is_contiguous &= offsets[left + j] == offsets[left + j - j % LANES] + j % LANES
    return is_contiguous


@compile_function
def matmul(
    a: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    b: np.ndarray,
    transposed: bool | np.bool_,
    bias: np.ndarray,
    out: np.ndarray,
    out_rows: np.ndarray,
    out_columns: np.ndarray,
) -> None:
    """`out[out_rows[m] + out_columns[n]] = bias[n] + sum(a[rows[m] + columns[k]] * b[k, n])`, over `k`.

    With `transposed`, `b[n, k]` is read. With an empty `bias`, the sums are added to `out`, so its offsets may repeat.
    """
    height, width = len(rows), len(out_columns)
    # A tile that does not consist of contiguous vectors of `out` is computed in `tile`, and then scattered.
    full_span = np.int64(PANEL_WIDTH)  # Numba compiles a callee again for each literal argument
    tile = _allocate_aligned(ROWS * full_span)
    tile_rows, tile_columns = (
        make_strided_offsets(np.int64(ROWS), full_span),
        make_strided_offsets(full_span, np.int64(1)),
    )
    zeros, is_contiguous = make_zeros(full_span), np.empty(width, np.bool_)
    for n in range(0, width, PANEL_WIDTH):
        is_contiguous[n] = _has_contiguous_vectors(out_columns, n, min(PANEL_WIDTH, width - n))
    panels = _allocate_aligned(min(DEPTH, len(columns)) * min(PANEL_COUNT * PANEL_WIDTH, width + PANEL_WIDTH))
    for first_term in range(0, len(columns), DEPTH):
        depth, accumulates = min(DEPTH, len(columns) - first_term), first_term > 0 or len(bias) == 0
        for left in range(0, width, PANEL_COUNT * PANEL_WIDTH):
            right = min(left + PANEL_COUNT * PANEL_WIDTH, width)
            _pack_panels(b, transposed, first_term, depth, left, right, panels)
            for top in range(0, height, ROW_BLOCK):
                for n in range(left, right, PANEL_WIDTH):
                    span, panel_start = min(PANEL_WIDTH, right - n), (n - left) * depth
                    for m in range(top, min(top + ROW_BLOCK, height), ROWS):
                        row_count = min(ROWS, height - m)
                        # fmt: off
                        if is_contiguous[n]:
                            simd.multiply_tile(
                                a, rows, columns, panels, bias, out, out_rows, out_columns,
                                m, row_count, first_term, depth, panel_start, m, n, span, accumulates,
                            )
                            continue
                        simd.multiply_tile(
                            a, rows, columns, panels, zeros, tile, tile_rows, tile_columns,
                            m, row_count, first_term, depth, panel_start, 0, 0, span, False,
                        )
                        # fmt: on
                        # Inline, since a call makes products with few terms about 10% slower.
                        for r in range(row_count):
                            row = out_rows[m + r]
                            for j in range(span):
                                index = np.uint64(row + out_columns[np.uint64(n + j)])
                                addend = out[index] if accumulates else bias[np.uint64(n + j)]
                                out[index] = addend + tile[np.uint64(r * PANEL_WIDTH + j)]
