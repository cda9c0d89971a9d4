"""Runs a `NoisyLinear` as a plain linear layer, on a copy of its weights that includes the noise."""

import numpy as np
import torch as th

from sb3_dueling_per.jit import compile_kernel
from sb3_dueling_per.networks import NoisyLinear


class NoisyWeights:
    """`weight` and `bias` are what the interpreter reads.

    :param module: The layer.
    :param gradient: Its part of the network's gradient: of the weight and the bias, and then of their sigmas.
    """

    def __init__(self, module: NoisyLinear, gradient: np.ndarray) -> None:
        self.weight, self.bias = th.empty_like(module.weight), th.empty_like(module.bias)
        self.noise_size = module.in_features + module.out_features
        tensors = (*module.parameters(), self.weight, self.bias)
        self._arrays = [tensor.detach().numpy() for tensor in tensors]
        self._gradient, self._input_size = gradient, module.in_features

    def apply_noise(self, normal_samples: np.ndarray) -> None:
        """Set `weight` and `bias` from `(noise_size,)` standard normal samples. Zeros give the mean weights."""
        noise = np.sign(normal_samples) * np.sqrt(np.abs(normal_samples))
        self._noise = [noise[: self._input_size], noise[self._input_size :]]
        _perturb_weights(*self._arrays, *self._noise)

    def compute_sigma_gradients(self) -> None:
        """Derive the sigmas' gradients from those of `weight` and `bias`, for the latest noise."""
        _compute_sigma_gradients(self._gradient, *self._noise)


@compile_kernel
def _perturb_weights(
    weight: np.ndarray,
    bias: np.ndarray,
    weight_sigma: np.ndarray,
    bias_sigma: np.ndarray,
    noisy_weight: np.ndarray,
    noisy_bias: np.ndarray,
    input_noise: np.ndarray,
    output_noise: np.ndarray,
) -> None:
    for n in range(len(bias)):
        noisy_bias[n] = bias[n] + bias_sigma[n] * output_noise[n]
        for k in range(len(input_noise)):
            noisy_weight[n, k] = weight[n, k] + weight_sigma[n, k] * output_noise[n] * input_noise[k]


@compile_kernel
def _compute_sigma_gradients(gradient: np.ndarray, input_noise: np.ndarray, output_noise: np.ndarray) -> None:
    input_size, weight_size = len(input_noise), len(input_noise) * len(output_noise)
    sigma_gradient = gradient[weight_size + len(output_noise) :]
    for n in range(len(output_noise)):
        sigma_gradient[weight_size + n] = gradient[weight_size + n] * output_noise[n]
        source, target = gradient[n * input_size :], sigma_gradient[n * input_size :]
        for k in range(input_size):
            target[k] = source[k] * output_noise[n] * input_noise[k]
