"""The layers that the policies add to SB3's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling_per.torch_internals import list_modules, set_training_flags


class DuelingAggregation(nn.Module):
    """Computes Q-values from a state value and advantage terms (Wang et al. 2016), in time linear in the outputs.

    For each quantile, the input holds the value (if `dueling`), one term for each choice of each factor (Tavakoli et
    al. 2018), and then one term for each action (if `joint_term`). An action's advantage is the sum of its terms.

    :param factors: The number of choices of each factor, slowest-changing first.
    :param dueling: Add the value, and subtract the mean from each group of terms.
    :param joint_term: Give each combination of choices a term of its own.
    :param branched: Output one value per choice, with an equal fraction of the state value for each factor.
    """

    def __init__(self, factors: Sequence[int], dueling: bool, joint_term: bool = False, branched: bool = False) -> None:
        super().__init__()
        self.factors, self.dueling, self.joint_term, self.branched = tuple(factors), dueling, joint_term, branched
        self.group_sizes = (*factors, math.prod(factors)) if joint_term else self.factors
        self.term_count = dueling + sum(self.group_sizes)

    def forward(self, terms: th.Tensor) -> th.Tensor:
        """From `(batch_size, n_quantiles * term_count)` to `(batch_size, n_quantiles * output_size)`."""
        if terms.shape[1] > self.term_count:  # without quantiles, skip two views: each call costs more than its work
            terms = terms.unflatten(1, (-1, self.term_count))
        if self.dueling:
            value, *groups = terms.split([1, *self.group_sizes], dim=-1)
            groups = [group - group.mean(dim=-1, keepdim=True) for group in groups]
        else:
            groups = list(terms.split(list(self.group_sizes), dim=-1))
        if self.branched:
            q_values = th.cat(groups, dim=-1)
        else:
            q_values = groups[0]
            for group in groups[1 : len(self.factors)]:
                q_values = (q_values[..., None] + group[..., None, :]).flatten(-2)
            if self.joint_term:
                q_values = q_values + groups[-1]
        if self.dueling:
            q_values = q_values + (value / len(groups) if self.branched else value)
        return q_values if q_values.ndim == 2 else q_values.flatten(1)


class NoisyLinear(nn.Linear):
    """A linear layer with factorized Gaussian noise (Fortunato et al. 2018), which is off outside `enable_noise`."""

    def __init__(self, in_features: int, out_features: int, sigma: float = 0.5) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma / math.sqrt(in_features)))
        self.noisy = False

    def forward(self, input: th.Tensor) -> th.Tensor:
        output = super().forward(input)
        if not self.noisy:
            return output
        normal = th.randn(self.in_features + self.out_features, device=input.device)
        input_noise, output_noise = (normal.sign() * normal.abs().sqrt()).split([self.in_features, self.out_features])
        perturbation = nn.functional.linear(input * input_noise, self.weight_sigma, self.bias_sigma)
        return th.addcmul(output, perturbation, output_noise)


@contextmanager
def enable_noise(network: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Inside the block, each forward pass through the noisy layers of `network` samples new noise."""
    layers = [module for module in network.modules() if isinstance(module, NoisyLinear)] if enabled else []
    for layer in layers:
        layer.noisy = True
    try:
        yield
    finally:
        for layer in layers:
            layer.noisy = False


@contextmanager
def use_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Inside the block, dropout is off and batch normalization uses its running statistics."""
    modules = [module for module in list_modules(network) if module.training]
    set_training_flags(modules, False)
    try:
        yield
    finally:
        set_training_flags(modules, True)


class CompactCNN(BaseFeaturesExtractor):
    """Two convolutions and a linear layer, with layer normalization (Gallici et al. 2025), for small images.

    Its horizontal resolution exceeds its vertical one: a 36x80 image becomes 6x20 features, then 2x18.

    :param observation_space: Images, channels first.
    :param features_dim: Units of the linear layer.
    :param channels: Filters of the two convolutions.
    :param patch: Height and width of the first convolution's patches.
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        features_dim: int = 96,
        channels: Sequence[int] = (16, 16),
        patch: Sequence[int] = (6, 4),
    ) -> None:
        super().__init__(observation_space, features_dim)
        shape, size = observation_space.shape, (patch[0], patch[1])
        if shape is None or len(shape) != 3 or shape[1] < 3 * size[0] or shape[2] < 3 * size[1]:
            raise ValueError(f"CompactCNN needs images of 3x3 patches of {size} or more, not {observation_space}")
        rows, columns = shape[1] // size[0] // 3, shape[2] // size[1] - 2
        flat = channels[1] * rows * columns
        self.layers = nn.Sequential(
            nn.LayerNorm(list(shape), elementwise_affine=False),
            nn.Conv2d(shape[0], channels[0], size, stride=size),
            nn.ReLU(),
            nn.Conv2d(channels[0], channels[1], 3, stride=(3, 1)),
            nn.Flatten(),
            nn.LayerNorm(flat),
            nn.ReLU(),
            nn.Linear(flat, features_dim),
            nn.LayerNorm(features_dim),
            nn.ReLU(),
        )

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)
