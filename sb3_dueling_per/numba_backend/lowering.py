"""Lists the layers of a PyTorch Q-network, or raises the reason why an accelerator cannot run it."""

from collections.abc import Iterator

from sb3_contrib.qrdqn.policies import QuantileNetwork
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dueling_per.networks import CompactCNN
from sb3_dueling_per.q_networks import DuelingQNetwork, DuelingQuantileNetwork
from sb3_dueling_per.torch_internals import get_children, is_customized

# Types must match exactly, since a subclass may compute anything.
_NETWORKS = (QNetwork, QuantileNetwork, DuelingQNetwork, DuelingQuantileNetwork)
_CONTAINERS = (FlattenExtractor, NatureCNN, CompactCNN, CombinedExtractor, nn.ModuleDict, nn.Sequential)


class UnsupportedNetworkError(ValueError):
    """The network must run in plain PyTorch. The message is the reason."""


def list_layers(network: nn.Module) -> list[nn.Module]:
    """The leaf modules between the input and the output, without the observation normalizer, in execution order."""
    if type(network) not in _NETWORKS:
        raise UnsupportedNetworkError(f"{type(network).__name__} is a custom network")
    for module in network.modules():
        if is_customized(module):
            raise UnsupportedNetworkError(f"{type(module).__name__} has a hook or a replaced method")
    head = network.quantile_net if isinstance(network, QuantileNetwork) else network.q_net
    parts = [network.features_extractor, head, getattr(network, "return_scaler", None)]
    layers = [layer for part in parts if isinstance(part, nn.Module) for layer in _iterate_leaves(part)]
    if [id(each) for layer in layers for each in layer.parameters()] != list(map(id, network.parameters())):
        raise UnsupportedNetworkError("a parameter is unused or used twice")
    return layers


def _iterate_leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) in _CONTAINERS:
        for child in get_children(module):
            yield from _iterate_leaves(child)
    else:
        yield module
