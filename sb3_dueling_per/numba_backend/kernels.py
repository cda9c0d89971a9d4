"""The forward and backward pass of each layer. A batch is `(batch_size, feature_count)`, float32 and contiguous.

A backward pass receives the output's gradient `dy`, which it may overwrite, and returns the input's gradient.
"""

import numpy as np

from sb3_dueling_per.jit import compile_kernel
from sb3_dueling_per.numba_backend.matmul import make_strided_offsets, make_zeros, matmul

MAX_DOT_PRODUCT_ROWS = 4  # of either operand; up to here, dot products are faster than packing the weights
# Added to a conditional value that is stored in place. Otherwise LLVM emits a masked store, which is slow on AMD.
_ZERO = np.float32(0)


@compile_kernel
def _make_patch_starts(batch_size: int, sample_size: int, positions: np.ndarray) -> np.ndarray:
    starts = np.empty(batch_size * len(positions), np.int64)
    for i in range(batch_size):
        for j in range(len(positions)):
            starts[i * len(positions) + j] = i * sample_size + positions[j]
    return starts


@compile_kernel
def gather_columns(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`x[:, columns]`, which may be `x` itself."""
    is_identity = len(columns) == x.shape[1]
    for k in range(len(columns)):
        is_identity &= columns[k] == k
    if is_identity:
        return x
    y = np.empty((len(x), len(columns)), np.float32)
    for m in range(len(x)):
        for k in range(len(columns)):
            y[m, k] = x[m, np.uint64(columns[k])]
    return y


@compile_kernel
def _sum_rows(x: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(out)):
        out[n] = 0
    for m in range(len(x)):
        for n in range(len(out)):
            out[n] += x[m, n]


@compile_kernel
def compute_affine(
    x: np.ndarray, positions: np.ndarray, patch: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Apply the weights to the `patch` of offsets at each of a sample's `positions`. The output is channels-last."""
    unit_count, patch_size = weight.shape
    if len(positions) == 1:  # strided reads would miss the cache
        x, patch = gather_columns(x, patch), make_strided_offsets(patch_size, np.int64(1))
    flat, starts = x.ravel(), _make_patch_starts(x.shape[0], x.shape[1], positions)
    y = np.empty((len(starts), unit_count), np.float32)
    if len(positions) == 1 and min(len(x), unit_count) <= MAX_DOT_PRODUCT_ROWS:
        for m in range(len(x)):
            for n in range(unit_count):
                total = bias[n]
                for k in range(patch_size):
                    total += weight[n, k] * x[m, k]
                y[m, n] = total
    else:
        rows, columns = make_strided_offsets(len(y), unit_count), make_strided_offsets(unit_count, np.int64(1))
        matmul(flat, starts, patch, weight, np.bool_(True), bias, y.ravel(), rows, columns)
    return y.reshape(len(x), len(positions) * unit_count)


@compile_kernel
def compute_affine_gradients(
    x: np.ndarray, positions: np.ndarray, patch: np.ndarray, dy: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray
) -> None:
    unit_count, patch_size = d_weight.shape
    dy, out, transposed = dy.reshape(len(x) * len(positions), unit_count), d_weight.ravel(), np.bool_(False)
    _sum_rows(dy, d_bias)
    rows, columns = make_strided_offsets(unit_count, patch_size), make_strided_offsets(patch_size, np.int64(1))
    if len(positions) == 1 and patch_size >= 16:  # this product writes contiguous vectors
        units, samples = make_strided_offsets(unit_count, np.int64(1)), make_strided_offsets(len(x), unit_count)
        inputs = gather_columns(x, patch)
        matmul(dy.ravel(), units, samples, inputs, transposed, make_zeros(patch_size), out, rows, columns)
    else:
        starts = _make_patch_starts(x.shape[0], x.shape[1], positions)
        matmul(x.ravel(), patch, starts, dy, transposed, make_zeros(unit_count), out, columns, rows)


@compile_kernel
def backpropagate_affine(
    sample_size: int, positions: np.ndarray, patch: np.ndarray, dy: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    starts = _make_patch_starts(len(dy), sample_size, positions)
    rows, columns = make_strided_offsets(len(starts), len(weight)), make_strided_offsets(len(weight), np.int64(1))
    if len(patch) == sample_size:  # each input is in exactly one patch
        dx, bias = np.empty(len(dy) * sample_size, np.float32), make_zeros(sample_size)
    else:
        dx, bias = make_zeros(len(dy) * sample_size), make_zeros(np.int64(0))
    matmul(dy.ravel(), rows, columns, weight, np.bool_(False), bias, dx, starts, patch)
    return dx.reshape(len(dy), sample_size)


@compile_kernel
def compute_embedding(indices: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A linear layer whose input is 1 at `indices` and 0 elsewhere."""
    y = np.empty((len(indices), len(bias)), np.float32)
    for n in range(len(bias)):
        for m in range(len(indices)):
            total = bias[n]
            for k in range(indices.shape[1]):
                total += weight[n, np.uint32(indices[m, k])]
            y[m, n] = total
    return y


@compile_kernel
def compute_embedding_gradients(indices: np.ndarray, dy: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray) -> None:
    _sum_rows(dy, d_bias)
    for n in range(len(d_bias)):
        row = d_weight[n]
        for k in range(len(row)):
            row[k] = 0
        for m in range(len(indices)):
            for k in range(indices.shape[1]):
                row[np.uint32(indices[m, k])] += dy[m, n]


@compile_kernel
def apply_relu(x: np.ndarray) -> None:
    flat = x.ravel()
    for i in range(len(flat)):
        flat[i] = _ZERO + (_ZERO if flat[i] < 0 else flat[i])


@compile_kernel
def backpropagate_relu(y: np.ndarray, dy: np.ndarray) -> None:
    flat, gradient = y.ravel(), dy.ravel()
    for i in range(len(flat)):
        gradient[i] = _ZERO + (gradient[i] if flat[i] > 0 else _ZERO)


@compile_kernel
def apply_tanh(x: np.ndarray) -> None:
    """Lambert's continued fraction, which vectorizes. Beyond 9, tanh is 1 in float32."""
    flat, limit = x.ravel(), np.float32(9)
    for i in range(len(flat)):
        value = limit if flat[i] > limit else -limit if flat[i] < -limit else flat[i]
        numerator, denominator = np.float32(29), np.float32(1)
        for odd in range(27, 0, -2):
            numerator, denominator = np.float32(odd) * numerator + value * value * denominator, numerator
        flat[i] = value * (denominator / numerator)


@compile_kernel
def backpropagate_tanh(y: np.ndarray, dy: np.ndarray) -> None:
    flat, gradient = y.ravel(), dy.ravel()
    for i in range(len(flat)):
        gradient[i] *= np.float32(1) - flat[i] * flat[i]


@compile_kernel
def standardize_rows(x: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Each sample at mean 0 and variance 1, and its inverse standard deviation as `(batch_size, 1)`."""
    y, inverse_stds = np.empty(x.shape, np.float32), np.empty((len(x), 1), np.float32)
    size = np.float32(x.shape[1])
    for i in range(len(x)):
        source, row, total, squares = x[i], y[i], np.float32(0), np.float32(0)
        for j in range(len(row)):
            total += np.float32(source[j])
        mean = total / size
        for j in range(len(row)):
            squares += (np.float32(source[j]) - mean) * (np.float32(source[j]) - mean)
        inverse_std = inverse_stds[i, 0] = np.float32(1 / np.sqrt(squares / size + eps))
        for j in range(len(row)):
            row[j] = (np.float32(source[j]) - mean) * inverse_std
    return y, inverse_stds


@compile_kernel
def backpropagate_standardization(y: np.ndarray, inverse_stds: np.ndarray, dy: np.ndarray) -> None:
    size = np.float32(y.shape[1])
    for i in range(len(y)):
        row, gradient, total, dot_product = y[i], dy[i], np.float32(0), np.float32(0)
        for j in range(len(row)):
            total += gradient[j]
            dot_product += gradient[j] * row[j]
        mean, projection, inverse_std = total / size, dot_product / size, inverse_stds[i, 0]
        for j in range(len(row)):
            gradient[j] = (gradient[j] - mean - row[j] * projection) * inverse_std


@compile_kernel
def compute_elementwise_affine(x: np.ndarray, order: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Column `j` of `x` has the parameters at `order[j]`. `weight` and `bias` are `(1, feature_count)`."""
    y, weights, biases = np.empty(x.shape, np.float32), gather_columns(weight, order)[0], gather_columns(bias, order)[0]
    for i in range(len(x)):
        for j in range(len(order)):
            y[i, j] = x[i, j] * weights[j] + biases[j]
    return y


@compile_kernel
def backpropagate_elementwise_affine(
    x: np.ndarray, order: np.ndarray, weight: np.ndarray, dy: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray
) -> None:
    weights = gather_columns(weight, order)[0]
    weight_sums, bias_sums = make_zeros(len(order)), make_zeros(len(order))
    for i in range(len(x)):
        for j in range(len(order)):
            weight_sums[j] += dy[i, j] * x[i, j]
            bias_sums[j] += dy[i, j]
            dy[i, j] *= weights[j]
    for j in range(len(order)):
        d_weight[0, order[j]], d_bias[order[j]] = weight_sums[j], bias_sums[j]


@compile_kernel
def _center_groups(terms: np.ndarray, group_offsets: np.ndarray) -> None:
    for row in range(len(terms)):
        for group in range(len(group_offsets) - 1):
            start, stop, total = np.uint64(group_offsets[group]), np.uint64(group_offsets[group + 1]), np.float32(0)
            for j in range(start, stop):
                total += terms[row, j]
            mean = total / np.float32(stop - start)
            for j in range(start, stop):
                terms[row, j] -= mean


@compile_kernel
def compute_aggregation(
    x: np.ndarray, term_indices: np.ndarray, group_offsets: np.ndarray, value_weight: float
) -> np.ndarray:
    """`DuelingAggregation`: output `a` sums the terms `term_indices[:, a]`, and term 0 times `value_weight`.

    A `value_weight` of 0 means that there is no value, and no centering. Overwrites `x`.
    """
    term_count, output_size = group_offsets[-1], term_indices.shape[1]
    terms = x.reshape(x.size // term_count, term_count)
    if value_weight:
        _center_groups(terms, group_offsets)
    y = np.empty((len(terms), output_size), np.float32)
    for row in range(len(terms)):
        value = terms[row, 0] * np.float32(value_weight)
        for action in range(output_size):
            total = value
            for k in range(len(term_indices)):
                total += terms[row, np.uint64(term_indices[k, action])]
            y[row, action] = total
    return y.reshape(len(x), x.shape[1] // term_count * output_size)


@compile_kernel
def backpropagate_aggregation(
    dy: np.ndarray, term_indices: np.ndarray, group_offsets: np.ndarray, value_weight: float
) -> np.ndarray:
    term_count, output_size = group_offsets[-1], term_indices.shape[1]
    gradients = dy.reshape(dy.size // output_size, output_size)
    dx = make_zeros(len(gradients) * term_count).reshape(len(gradients), term_count)
    for row in range(len(gradients)):
        for action in range(output_size):
            gradient = gradients[row, action]
            if gradient != 0:
                dx[row, 0] += gradient * np.float32(value_weight)
                for k in range(len(term_indices)):
                    dx[row, np.uint64(term_indices[k, action])] += gradient
    if value_weight:
        _center_groups(dx, group_offsets)
    return dx.reshape(len(dy), dy.shape[1] // output_size * term_count)


@compile_kernel
def multiply_inplace(x: np.ndarray, factor: np.float32) -> None:
    flat = x.ravel()
    for i in range(len(flat)):
        flat[i] *= factor
