"""Which networks `backend="auto"` may capture as a CUDA graph. The check itself needs no GPU."""

import pytest
from gymnasium import spaces
from torch import nn

from examples.impala import ImpalaCNN
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.learners.capture_safety import check_capture_safety
from sb3_dueling_per.numba_backend.lowering import UnsupportedNetworkError
from tests.helpers import VECTOR, RandomObservationEnv, make_image_space


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", VECTOR),
        ("MlpPolicy", spaces.Discrete(5)),
        ("CnnPolicy", make_image_space(2, 36, 80)),
        ("CnnPolicy", make_image_space(3, 50, 61)),
        ("MultiInputPolicy", spaces.Dict(a=VECTOR, b=make_image_space(1, 40, 40))),
    ],
)
def test_default_network_is_accepted_until_it_has_a_hook(algorithm, policy, space):
    network = algorithm(policy, RandomObservationEnv(space), buffer_size=10)._get_selection().learner.networks.online
    check_capture_safety(network)
    network.features_extractor.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedNetworkError, match="hook"):
        check_capture_safety(network)


@pytest.mark.parametrize(
    ("kwargs", "layer_name"),
    [
        ({"noisy": True}, "NoisyLinear"),
        ({"policy_kwargs": {"activation_fn": nn.RReLU, "net_arch": [8]}}, "RReLU"),
        ({"policy_kwargs": {"features_extractor_class": ImpalaCNN}}, "ImpalaCNN"),
    ],
)
def test_random_or_custom_layer_is_rejected(kwargs, layer_name):
    model = DuelingDoubleDQN("CnnPolicy", RandomObservationEnv(make_image_space(2, 36, 80)), buffer_size=10, **kwargs)
    with pytest.raises(UnsupportedNetworkError, match=layer_name):
        check_capture_safety(model.q_net)
