"""Determines whether a CUDA graph of a network gives the network's own results.

A graph replays kernels, and not Python. Without any error, it would freeze a counter, a NumPy random number or an
attribute that a callback changes.
"""

from torch import nn

from sb3_dueling_per.networks import DuelingAggregation
from sb3_dueling_per.normalization import ObservationNormalizer, ReturnScaler
from sb3_dueling_per.numba_backend.lowering import UnsupportedNetworkError, list_layers

# The layers whose graphs have passed the GPU tests. Types must match exactly, since a subclass may compute anything.
_CAPTURABLE_TYPES = {
    *(nn.Linear, nn.Conv2d, nn.LayerNorm, nn.ReLU, nn.Flatten),
    *(DuelingAggregation, ObservationNormalizer, ReturnScaler),
}


def check_capture_safety(network: nn.Module) -> None:
    """Raise `UnsupportedNetworkError` unless every layer of `network` is known to be safe in a graph."""
    for layer in (*list_layers(network), getattr(network, "observation_normalizer", None)):
        if layer is not None and type(layer) not in _CAPTURABLE_TYPES:
            raise UnsupportedNetworkError(f"{type(layer).__name__} is not known to be safe in a CUDA graph")
