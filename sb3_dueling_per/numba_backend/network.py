"""A Q-network as records for the interpreter, which point into the PyTorch module's own weights."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_dueling_per.networks import DuelingAggregation, NoisyLinear
from sb3_dueling_per.normalization import ObservationNormalizer, ReturnScaler
from sb3_dueling_per.numba_backend import inputs, interpreter
from sb3_dueling_per.numba_backend.lowering import UnsupportedNetworkError, list_layers
from sb3_dueling_per.numba_backend.noise import NoisyWeights

# The backward pass of these layers does not read their output, so the next layer may overwrite it.
_OVERWRITABLE = (interpreter.AFFINE, interpreter.EMBEDDING, interpreter.ELEMENTWISE_AFFINE, interpreter.AGGREGATION)
_ACTIVATIONS = {nn.ReLU: interpreter.RELU, nn.Tanh: interpreter.TANH}


class NumbaNetwork:
    """Gives the results of `network`, up to the rounding of reordered sums.

    Activations are channels-last. A `memory_layout` has a sample's shape in PyTorch, and holds each value's offset.
    """

    def __init__(self, network: BasePolicy) -> None:
        modules = list_layers(network)
        tensors = [*network.parameters(), *network.buffers()]
        if not all(tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous() for tensor in tensors):
            raise UnsupportedNetworkError("the weights are not contiguous float32 tensors on the CPU")
        self.parameters = list(network.parameters())
        self.gradient = np.empty(sum(parameter.numel() for parameter in self.parameters), np.float32)
        self.multiplication_count = 0  # for one sample
        self._referenced: list[Any] = [tensor.detach() for tensor in tensors]  # keeps each address valid
        self._records: list[np.ndarray] = []
        self._gradient_offset = 0
        self.noisy_weights: list[NoisyWeights] = []
        memory_layout = self._lower_input(network, modules)
        for module in modules:
            memory_layout = self._lower_layer(module, memory_layout)
        self.layers = np.array(self._records, interpreter.LAYER)

    def sample_noise(self, enabled: bool) -> list[np.ndarray]:
        """The `noise` of one pass. It consumes PyTorch's random numbers as a pass through the module would."""
        generate = th.randn if enabled else th.zeros
        return [generate(weights.noise_size).numpy() for weights in self.noisy_weights]

    def apply_noise(self, noise: list[np.ndarray]) -> None:
        for weights, normal_samples in zip(self.noisy_weights, noise, strict=True):
            weights.apply_noise(normal_samples)

    def compute_outputs(self, observations: Any, use_noise: bool) -> np.ndarray:
        """The network's outputs for a batch of arrays, as `(batch_size, n_quantiles * output_size)`."""
        if self.noisy_weights:
            self.apply_noise(self.sample_noise(use_noise))
        return interpreter.run_forward(self.layers, self.encode(observations), False)[0]

    def _lower_input(self, network: BasePolicy, modules: list[nn.Module]) -> np.ndarray:
        """Select the encoder, and remove from `modules` the layers that it replaces."""
        space, normalizer = network.observation_space, getattr(network, "observation_normalizer", None)
        if normalizer is not None and type(normalizer) is not ObservationNormalizer:
            raise UnsupportedNetworkError(f"{type(normalizer).__name__} is a custom normalizer")
        self.encode = inputs.make_encoder(space, normalizer, network.normalize_images)
        self.encoder_key: tuple[object, ...] = (space, normalizer, network.normalize_images)  # equal for equal encoders
        feature_count, first = spaces.flatdim(space), modules[0]
        if isinstance(space, spaces.Dict):
            extractors = getattr(network.features_extractor, "extractors", {})
            if list(extractors) != list(space) or not all(map(_is_flatten, extractors.values())):
                raise UnsupportedNetworkError("an entry of the Dict observation has an extractor other than Flatten")
        elif inputs.is_one_hot(space):
            if _is_flatten(first) and _is_plain_linear(modules[1], (feature_count,)) and feature_count < 2**24:
                self.encode, self.encoder_key = inputs.make_index_encoder(space), (space,)
                self._append_record(interpreter.EMBEDDING, modules[1])
                feature_count = len(modules[1].weight)  # type: ignore[arg-type]
                del modules[:2]
        else:
            is_standardized = type(first) is nn.LayerNorm and first.normalized_shape == space.shape
            if is_image_space(space) and is_standardized and first.weight is None and normalizer is None:
                self.encode = inputs.make_standardizing_encoder(space, network.normalize_images, first.eps)
                self.encoder_key += (first.eps,)
                del modules[0]
            return np.arange(feature_count).reshape(space.shape or ())
        return np.arange(feature_count)

    def _lower_layer(self, module: nn.Module, memory_layout: np.ndarray) -> np.ndarray:
        may_overwrite = bool(self._records) and self._records[-1]["kind"] in _OVERWRITABLE
        is_in_order = memory_layout.ndim == 1 and (memory_layout == np.arange(len(memory_layout))).all()
        if _is_flatten(module):
            return memory_layout.ravel()
        if type(module) in _ACTIVATIONS and may_overwrite:
            self._append_record(_ACTIVATIONS[type(module)])
        elif type(module) is ReturnScaler and may_overwrite:
            self._append_record(interpreter.SCALE, weight=module.scale.data_ptr(), row_count=1, column_count=1)
        elif type(module) is DuelingAggregation and may_overwrite and is_in_order:
            return self._lower_aggregation(module, len(memory_layout))
        elif type(module) is nn.LayerNorm and module.normalized_shape == memory_layout.shape:
            self._append_record(interpreter.STANDARDIZATION, constant=module.eps)
            if module.weight is not None:
                if module.bias is None:
                    raise UnsupportedNetworkError(f"{module} has no bias")
                order, shape = memory_layout.argsort(axis=None), {"row_count": 1, "column_count": memory_layout.size}
                self._append_record(interpreter.ELEMENTWISE_AFFINE, module, indices=order, **shape)
        elif _is_plain_linear(module, memory_layout.shape) or _is_plain_convolution(module, memory_layout.shape):
            return self._lower_affine(module, memory_layout)
        else:
            raise UnsupportedNetworkError(f"Numba has no kernel for this {type(module).__name__}")
        return memory_layout

    def _lower_affine(self, module: Any, memory_layout: np.ndarray) -> np.ndarray:
        fields: dict[str, Any] = {}
        if isinstance(module, nn.Linear):
            positions, patch, output_layout = np.zeros(1), memory_layout, np.arange(module.out_features)
        else:
            windows = sliding_window_view(memory_layout, module.kernel_size, (1, 2))
            windows = windows[:, :: module.stride[0], :: module.stride[1]]
            positions, patch = windows[0, :, :, 0, 0].flatten(), windows[:, 0, 0].flatten()
            outputs = np.arange(len(positions) * module.out_channels)
            output_layout = outputs.reshape(*windows.shape[1:3], -1).transpose(2, 0, 1)
            fields = {"sort_order": patch.argsort(), "sorted_indices": np.sort(patch)}
        self._append_record(interpreter.AFFINE, module, indices=patch, offsets=positions, **fields)
        self.multiplication_count += len(positions) * module.weight.numel()
        return output_layout

    def _lower_aggregation(self, module: DuelingAggregation, input_size: int) -> np.ndarray:
        if input_size % module.term_count:
            raise UnsupportedNetworkError(f"DuelingAggregation takes a multiple of {module.term_count} terms")
        group_offsets = np.cumsum([module.dueling, *module.group_sizes])
        if module.branched:
            term_indices = np.arange(module.dueling, module.term_count)[None]
        else:
            actions = np.arange(math.prod(module.factors))
            choices = [*np.unravel_index(actions, module.factors), *[actions] * module.joint_term]
            term_indices = np.array(choices) + group_offsets[:-1, None]
        value_weight = module.dueling / (len(module.factors) if module.branched else 1)
        shape = {"row_count": len(term_indices), "column_count": term_indices.shape[1]}
        self._append_record(
            interpreter.AGGREGATION, indices=term_indices, offsets=group_offsets, constant=value_weight, **shape
        )
        return np.arange(input_size // module.term_count * term_indices.shape[1])

    def _append_record(self, kind: int, module: Any = None, **fields: Any) -> None:
        """`module` has the weight and the bias. Arrays among `fields` are stored as addresses of int64 copies."""
        record = np.zeros((), interpreter.LAYER)
        record["kind"] = kind
        if module is not None:
            gradient, weight, bias = self.gradient[self._gradient_offset :], module.weight, module.bias
            if type(module) is NoisyLinear:
                self.noisy_weights.append(noisy_weights := NoisyWeights(module, gradient))
                weight, bias = noisy_weights.weight, noisy_weights.bias
            record["weight"], record["bias"], record["bias_size"] = weight.data_ptr(), bias.data_ptr(), bias.numel()
            record["row_count"], record["column_count"] = len(weight), weight[0].numel()
            record["gradient"] = gradient.ctypes.data
            self._gradient_offset += sum(parameter.numel() for parameter in module.parameters())
        record["index_count"], record["offset_count"] = (np.size(fields.get(k, ())) for k in ("indices", "offsets"))
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                self._referenced.append(array := value.astype(np.int64, order="C"))
                value = array.ctypes.data
            record[name] = value
        self._records.append(record)


def _is_flatten(module: nn.Module) -> bool:
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)


def _is_plain_linear(module: Any, shape: tuple[int, ...]) -> bool:
    return type(module) in (nn.Linear, NoisyLinear) and module.bias is not None and shape == module.weight.shape[1:]


def _is_plain_convolution(module: nn.Module, shape: tuple[int, ...]) -> bool:
    if type(module) is not nn.Conv2d or module.bias is None or len(shape) != 3:
        return False
    is_dense = (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)
    return is_dense and module.weight.shape[1:] == (shape[0], *module.kernel_size)
