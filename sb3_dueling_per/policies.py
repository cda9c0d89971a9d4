"""SB3's and sb3-contrib's Q-policies, with the networks of `q_networks`."""

from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as qrdqn
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn
from torch import nn

from sb3_dueling_per.networks import CompactCNN
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.q_networks import DuelingNetwork, DuelingQNetwork, DuelingQuantileNetwork, NetworkOptions
from sb3_dueling_per.torch_internals import list_modules, set_training_flags


class DuelingPolicy(BasePolicy):
    """Takes the arguments of the SB3 policy that it is mixed into, and the fields of `NetworkOptions`."""

    net_args: dict[str, Any]

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.options = NetworkOptions(**{name: kwargs.pop(name) for name in NetworkOptions._fields if name in kwargs})
        is_cnn_policy = isinstance(self, dqn.CnnPolicy | qrdqn.CnnPolicy)
        has_default_extractor = "features_extractor_class" not in kwargs and kwargs.get("normalize_images") is not False
        if (
            self.options.dueling
            and is_cnn_policy
            and has_default_extractor
            and not args
            and is_compact_cnn_input(observation_space)
        ):
            kwargs |= {"features_extractor_class": CompactCNN, "net_arch": kwargs.get("net_arch") or []}
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)
        online, target = self._get_networks()
        if isinstance(online, DuelingNetwork) and isinstance(target, DuelingNetwork):
            target.observation_normalizer = online.observation_normalizer
            target.return_scaler = online.return_scaler

    @property
    def action_factors(self) -> tuple[int, ...]:
        """The number of choices of each factor of the actions."""
        return self._get_networks()[0].action_factors

    def compute_actions_and_q_values(
        self, observations: PyTorchObs, action_masks: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor]:
        """The greedy actions and `model.q_values`, in differentiable PyTorch that ONNX can export.

        :param observations: A batch, as the env returns it.
        :param action_masks: True for each valid choice, `(batch_size, mask_size)`.
        :return: `(batch_size, *action_space.shape)` and `(batch_size, mask_size)`.
        """
        network: DuelingNetwork = self._get_networks()[0]
        outputs, layout = network.compute_mean_outputs(observations), network.action_layout
        actions = layout.decode_actions(layout.select_greedy(outputs, action_masks))
        return actions, network.estimate_q_values(outputs, action_masks)

    def set_training_mode(self, mode: bool) -> None:
        """As SB3's, which would take longer than a small network's forward pass, at each rollout and update."""
        network = self._get_networks()[0]
        modules = [module for module in list_modules(network) if module.training != mode]
        has_override = is_overridden(network.set_training_mode, BasePolicy.set_training_mode)
        if has_override or any(is_overridden(module.train, nn.Module.train) for module in modules):
            super().set_training_mode(mode)
        else:
            set_training_flags([self, *modules], mode)

    def _get_networks(self) -> tuple[Any, Any]:
        if isinstance(self, qrdqn.QRDQNPolicy):
            return self.quantile_net, self.quantile_net_target
        return self.q_net, self.q_net_target

    def _make_network[N: DuelingNetwork](self, network_class: type[N]) -> N:
        kwargs = self._update_features_extractor(self.net_args, features_extractor=None)
        return network_class(**kwargs, options=self.options).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.options._asdict()


def is_compact_cnn_input(space: spaces.Space) -> bool:
    """Whether NatureCNN would shrink the image to a single row, and CompactCNN's patches cover it exactly."""
    if not is_image_space(space) or space.shape is None:
        return False
    _, height, width = space.shape
    return height in (18, 36) and width >= 12 and width % 4 == 0


class MlpPolicy(DuelingPolicy, dqn.DQNPolicy):
    """SB3's `DQNPolicy` with a `DuelingQNetwork`."""

    def make_q_net(self) -> dqn.QNetwork:
        return self._make_network(DuelingQNetwork)


class CnnPolicy(MlpPolicy, dqn.CnnPolicy):
    """The extractor is NatureCNN, as in SB3; a dueling network has `CompactCNN` on images 18 or 36 rows high."""


class MultiInputPolicy(MlpPolicy, dqn.MultiInputPolicy):
    """For `Dict` observations."""


class QuantileMlpPolicy(DuelingPolicy, qrdqn.QRDQNPolicy):
    """sb3-contrib's `QRDQNPolicy` with a `DuelingQuantileNetwork`."""

    def make_quantile_net(self) -> qrdqn.QuantileNetwork:
        return self._make_network(DuelingQuantileNetwork)


class QuantileCnnPolicy(QuantileMlpPolicy, qrdqn.CnnPolicy):
    """As `CnnPolicy`, with quantiles."""


class QuantileMultiInputPolicy(QuantileMlpPolicy, qrdqn.MultiInputPolicy):
    """For `Dict` observations, with quantiles."""
