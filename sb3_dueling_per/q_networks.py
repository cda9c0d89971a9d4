"""SB3's and sb3-contrib's Q-networks, with a dueling head and with normalization of their inputs and outputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn.policies import QuantileNetwork
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.losses import GAP_LIMIT
from sb3_dueling_per.networks import DuelingAggregation, NoisyLinear
from sb3_dueling_per.normalization import ObservationNormalizer, ReturnScaler

MISSING_MASKS = (
    "The model has use_action_masks=True and never trained its invalid actions: pass action_masks to predict"
)


class NetworkOptions(NamedTuple):
    """The keyword arguments that the policies add to SB3's. `policy_kwargs` takes the first four.

    :param action_factors: Treat `Discrete` actions as a product of choices, slowest-changing first.
    :param joint_actions: Whether each combination of `MultiDiscrete` or `MultiBinary` choices has a term of its own.
        By default, if there are at most 256.
    :param layer_norm: Put layer normalization before the activation of each layer of `net_arch`.
    :param output_gain: Multiplies the initial weights of the output layer.
    :param dueling: End in a value and advantages, which share the hidden layers.
    :param noisy: Make the layers after the features extractor noisy.
    :param normalize_observations: Standardize the `Box` inputs, except those of a convolution.
    :param normalize_rewards: Multiply the outputs by the scale of the returns.
    :param use_action_masks: Raise if asked for an action without masks.
    :param gap_correction: The advantage-learning coefficient that `estimate_q_values` undoes.
    """

    action_factors: Sequence[int] | None = None
    joint_actions: bool | None = None
    layer_norm: bool = False
    output_gain: float = 1.0
    dueling: bool = True
    noisy: bool = False
    normalize_observations: bool = False
    normalize_rewards: bool = False
    use_action_masks: bool = False
    gap_correction: float = 0.0


class DuelingNetwork(BasePolicy):
    """Takes the arguments of the SB3 network that it is mixed into, and `options`.

    Its inputs are the env's observations, and its outputs are in the env's reward units.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, *, options: NetworkOptions, **kwargs: Any
    ) -> None:
        layout = ActionLayout(action_space, options.joint_actions)
        super().__init__(observation_space, spaces.Discrete(layout.output_size), **kwargs)
        self.action_space, self.action_layout, self.options = action_space, layout, options
        self.observation_normalizer = self._make_normalizer() if options.normalize_observations else None
        self.return_scaler = ReturnScaler() if options.normalize_rewards else None

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        if self.observation_normalizer is not None:
            obs = self.observation_normalizer(obs)
            if not isinstance(obs, dict):  # SB3 would divide an image by 255 as well
                return features_extractor(obs)
        return super().extract_features(obs, features_extractor)

    def compute_mean_outputs(self, observations: PyTorchObs) -> th.Tensor:
        """The outputs, averaged over quantiles: `(batch_size, output_size)`."""
        outputs = self(observations)
        return outputs.mean(dim=1) if outputs.ndim == 3 else outputs

    def estimate_q_values(self, outputs: th.Tensor, action_masks: th.Tensor | None = None) -> th.Tensor:
        """Convert mean outputs to each choice's value, `(batch_size, mask_size)`, without advantage learning's bias.

        At the fixed point of advantage learning, an output is the true value less the term that the target subtracts.
        """
        q_values = self.action_layout.compute_choice_values(outputs, action_masks)
        if not self.options.gap_correction:
            return q_values
        limit = GAP_LIMIT if self.return_scaler is None else GAP_LIMIT * self.return_scaler.scale
        return q_values + self.options.gap_correction * (q_values.amax(dim=1, keepdim=True) - q_values).clamp(max=limit)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        if self.options.use_action_masks:
            raise ValueError(f"{MISSING_MASKS}, on the model and not on its policy")
        layout = self.action_layout
        return layout.decode_actions(layout.select_greedy(self.compute_mean_outputs(observation)))

    def _make_normalizer(self) -> ObservationNormalizer | None:
        """A convolution shares its weights across positions, so its input must not be standardized per position."""
        if len(self.observation_space.shape or ()) >= 3 and not isinstance(self.features_extractor, FlattenExtractor):
            return None
        normalizer = ObservationNormalizer(self.observation_space)
        return normalizer if list(normalizer.buffers()) else None

    def _compute_outputs(self, layers: nn.Sequential, observations: PyTorchObs) -> th.Tensor:
        outputs = layers(self.extract_features(observations, self.features_extractor))
        return outputs if self.return_scaler is None else self.return_scaler(outputs)

    def _build_head(self, sb3_layers: nn.Sequential, n_quantiles: int) -> nn.Sequential:
        """Extend the layers that SB3 built. Their order is part of the saved format."""
        options, layout, layers = self.options, self.action_layout, list(sb3_layers)
        factors = self.action_factors
        if options.dueling or (len(factors) > 1 and layout.is_joint):
            joint_term = layout.is_joint and len(layout.choice_counts) > 1
            aggregation = DuelingAggregation(factors, options.dueling, joint_term, branched=not layout.is_joint)
            layers[-1] = nn.Linear(cast(nn.Linear, layers[-1]).in_features, n_quantiles * aggregation.term_count)
            layers.append(aggregation)
        linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
        head = nn.Sequential()
        for layer in layers:
            is_noisy = options.noisy and isinstance(layer, nn.Linear)
            head.append(NoisyLinear(layer.in_features, layer.out_features) if is_noisy else layer)  # type: ignore[arg-type]
            if options.layer_norm and layer in linear_layers[:-1]:
                head.append(nn.LayerNorm(cast(nn.Linear, layer).out_features))
        output_layer = [layer for layer in head if isinstance(layer, nn.Linear)][-1]
        with th.no_grad():
            output_layer.weight.mul_(options.output_gain)
            output_layer.bias.mul_(options.output_gain)
        return head

    @property
    def action_factors(self) -> tuple[int, ...]:
        factors, layout = self.options.action_factors, self.action_layout
        if factors is None:
            return layout.choice_counts
        if len(layout.choice_counts) > 1:
            raise ValueError(f"action_factors is for Discrete actions; {self.action_space} is factored already")
        if not all(isinstance(size, int) and size > 0 for size in factors) or math.prod(factors) != layout.output_size:
            raise ValueError(
                f"action_factors must be positive integers whose product is the number of actions, "
                f"{layout.output_size}, not {factors}"
            )
        return tuple(factors)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"options": self.options}


class DuelingQNetwork(DuelingNetwork, QNetwork):
    """Outputs `(batch_size, output_size)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.q_net = self._build_head(self.q_net, 1)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self._compute_outputs(self.q_net, obs)


class DuelingQuantileNetwork(DuelingNetwork, QuantileNetwork):
    """Outputs `(batch_size, n_quantiles, output_size)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.quantile_net = self._build_head(self.quantile_net, self.n_quantiles)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self._compute_outputs(self.quantile_net, obs).unflatten(1, (self.n_quantiles, -1))
