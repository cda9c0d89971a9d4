"""Runs all the layers of a network in one call. `lowering` builds the array of `LAYER` records."""

import numpy as np

from sb3_dueling_per.jit import compile_function
from sb3_dueling_per.numba_backend import kernels
from sb3_dueling_per.numba_backend.losses import LossBatch, compute_loss_gradient
from sb3_dueling_per.numba_backend.pointers import view_floats, view_indices

AFFINE, EMBEDDING, RELU, TANH, STANDARDIZATION, ELEMENTWISE_AFFINE, AGGREGATION, SCALE = range(8)

# Arrays are stored as addresses. A kernel's docstring gives the meaning of its arguments.
LAYER = np.dtype(
    [
        ("kind", np.int64),
        ("weight", np.int64),  # (row_count, column_count)
        ("bias", np.int64),
        ("gradient", np.int64),  # of the weight, and then of the bias
        ("row_count", np.int64),
        ("column_count", np.int64),
        ("bias_size", np.int64),
        ("indices", np.int64),  # `patch`, `order` or `term_indices`
        ("index_count", np.int64),
        ("offsets", np.int64),  # `positions` or `group_offsets`
        ("offset_count", np.int64),
        ("sort_order", np.int64),  # sorts a convolution's patch; 0 for a linear layer
        ("sorted_indices", np.int64),
        ("constant", np.float64),  # `eps` or `value_weight`
    ]
)


@compile_function
def run_forward(layers: np.ndarray, x: np.ndarray, save_activations: bool | np.bool_) -> list[np.ndarray]:
    """Returns the output last. With `save_activations`, each layer's input and auxiliary array come before it."""
    activations = []
    for index in range(len(layers)):
        layer = layers[index]
        indices, offsets = (
            view_indices(layer.indices, layer.index_count),
            view_indices(layer.offsets, layer.offset_count),
        )
        shape = (layer.row_count, layer.column_count)
        weight, bias = (
            view_floats(layer.weight, shape[0] * shape[1]).reshape(shape),
            view_floats(layer.bias, layer.bias_size),
        )
        inputs = auxiliary = x
        if layer.kind == AFFINE:
            x = kernels.compute_affine(x, offsets, indices, weight, bias)
        elif layer.kind == EMBEDDING:
            x = kernels.compute_embedding(x, weight, bias)
        elif layer.kind == RELU:
            kernels.apply_relu(x)
        elif layer.kind == TANH:
            kernels.apply_tanh(x)
        elif layer.kind == STANDARDIZATION:
            x, auxiliary = kernels.standardize_rows(x, layer.constant)
        elif layer.kind == ELEMENTWISE_AFFINE:
            x = kernels.compute_elementwise_affine(x, indices, weight, bias.reshape(shape))
        elif layer.kind == AGGREGATION:
            x = kernels.compute_aggregation(x, indices.reshape(shape), offsets, layer.constant)
        else:
            kernels.multiply_inplace(x, weight[0, 0])
        if save_activations:
            activations.append(inputs)
            activations.append(auxiliary)
    activations.append(x)
    return activations


@compile_function
def compute_gradients(
    passes: tuple[np.ndarray, ...], inputs: tuple[np.ndarray, ...], batch: LossBatch
) -> tuple[float, float, float, np.ndarray]:
    """Run an update's forward passes, its loss and its backward pass. Returns all but the last of the loss's results.

    :param passes: The layers of the online, the target and the selection pass. Without double-Q, the last has none.
    :param inputs: The input of each pass.
    """
    selection_outputs = target_outputs = run_forward(passes[1], inputs[1], np.bool_(False))[0]
    if len(passes[2]):
        selection_outputs = run_forward(passes[2], inputs[2], np.bool_(False))[0]
    layers = passes[0]
    activations = run_forward(layers, inputs[0], np.bool_(True))
    loss, mean_q, mean_td_error, td_errors, dy = compute_loss_gradient(
        activations[-1], selection_outputs, target_outputs, batch
    )
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        x, auxiliary, y = activations[2 * index], activations[2 * index + 1], activations[2 * index + 2]
        indices, offsets = (
            view_indices(layer.indices, layer.index_count),
            view_indices(layer.offsets, layer.offset_count),
        )
        shape, size = (layer.row_count, layer.column_count), layer.row_count * layer.column_count
        weight, d_weight = (
            view_floats(layer.weight, size).reshape(shape),
            view_floats(layer.gradient, size).reshape(shape),
        )
        d_bias = view_floats(layer.gradient + 4 * size, layer.bias_size)
        if layer.kind == AFFINE:
            kernels.compute_affine_gradients(x, offsets, indices, dy, d_weight, d_bias)
            if index > 0:
                if layer.sort_order:  # gradients accumulate fastest in memory order
                    weight = kernels.gather_columns(weight, view_indices(layer.sort_order, layer.index_count))
                    indices = view_indices(layer.sorted_indices, layer.index_count)
                dy = kernels.backpropagate_affine(x.shape[1], offsets, indices, dy, weight)
        elif layer.kind == EMBEDDING:
            kernels.compute_embedding_gradients(x, dy, d_weight, d_bias)
        elif layer.kind == RELU:
            kernels.backpropagate_relu(y, dy)
        elif layer.kind == TANH:
            kernels.backpropagate_tanh(y, dy)
        elif layer.kind == STANDARDIZATION:
            kernels.backpropagate_standardization(y, auxiliary, dy)
        elif layer.kind == ELEMENTWISE_AFFINE:
            kernels.backpropagate_elementwise_affine(x, indices, weight, dy, d_weight, d_bias)
        elif layer.kind == AGGREGATION:
            dy = kernels.backpropagate_aggregation(dy, indices.reshape(shape), offsets, layer.constant)
        else:
            kernels.multiply_inplace(dy, weight[0, 0])
    return loss, mean_q, mean_td_error, td_errors
