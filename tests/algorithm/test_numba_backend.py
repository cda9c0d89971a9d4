"""The Numba learner gives the PyTorch learner's results, or is not selected."""

import multiprocessing
import os
import threading
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_dueling_per import CompactCNN, DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.learners import numba_learner
from sb3_dueling_per.learners.torch_learner import TrainingMetrics
from sb3_dueling_per.numba_backend.kernels import apply_tanh
from sb3_dueling_per.numba_backend.matmul import matmul
from tests.helpers import VECTOR, RandomObservationEnv, flatten_parameters, make_image_space, run_python_checked

# Each network's policy, observation space and policy_kwargs.
NETWORKS = {
    "default": ("MlpPolicy", spaces.Box(100, 900, (3,), np.float64), {}),
    "mlp": ("MlpPolicy", VECTOR, {"net_arch": [50, 17]}),
    "tanh": ("MlpPolicy", spaces.MultiBinary([2, 3]), {"net_arch": [20], "activation_fn": nn.Tanh, "layer_norm": True}),
    "linear": ("MlpPolicy", make_image_space(2, 5, 5), {"net_arch": []}),
    "discrete": ("MlpPolicy", spaces.Discrete(7), {"net_arch": [9]}),
    "multi_discrete": ("MlpPolicy", spaces.MultiDiscrete([3, 4]), {"net_arch": [9]}),
    "dict": ("MultiInputPolicy", spaces.Dict(b=VECTOR, a=spaces.Discrete(3)), {"net_arch": [9]}),
    "compact": ("CnnPolicy", make_image_space(2, 36, 20), {"features_extractor_class": CompactCNN}),
    "nature": ("CnnPolicy", make_image_space(3, 44, 53), {"features_extractor_kwargs": {"features_dim": 32}}),
}
# Each head's action space and policy_kwargs.
HEADS = {
    "discrete": (spaces.Discrete(3), {}),
    "offset": (spaces.Discrete(3, start=-1), {}),
    "factored": (spaces.Discrete(6), {"action_factors": (3, 2)}),
    "joint": (spaces.MultiDiscrete([2, 3], start=[1, -1]), {}),
    "branched": (spaces.MultiDiscrete([2, 3, 4]), {"joint_actions": False}),
    "binary": (spaces.MultiBinary(2), {}),
}
SWITCHES = ("double_q", "dueling", "noisy", "normalize_observations", "normalize_rewards", "use_action_masks")


def build_model(network, head="discrete", algorithm=DuelingDoubleDQN, policy_kwargs=None, **kwargs):
    (policy, observation_space, network_kwargs), (action_space, head_kwargs) = NETWORKS[network], HEADS[head]
    policy_kwargs = {"output_gain": 1.0} | network_kwargs | head_kwargs | (policy_kwargs or {})
    if algorithm is DuelingDoubleQRDQN:
        policy_kwargs["n_quantiles"] = 5
    kwargs = {"buffer_size": 200, "batch_size": 8, "seed": 0, "device": "cpu"} | kwargs
    return algorithm(
        policy, RandomObservationEnv(observation_space, action_space), policy_kwargs=policy_kwargs, **kwargs
    )


@contextmanager
def split_each_batch(enabled=True):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(numba_learner, "MIN_SPLIT_MULTIPLICATIONS", 0)
        monkeypatch.setattr(th, "get_num_threads", lambda: 1 + enabled)
        yield


@given(
    height=st.integers(1, 30) | st.just(110),
    depth=st.integers(1, 40) | st.integers(250, 530),
    width=st.integers(1, 70) | st.sampled_from([8, 16, 48, 288, 300]),
    transposed=st.booleans(),
    column_stride=st.integers(1, 2),
    accumulates=st.booleans(),
)
def test_matmul_matches_numpy(height, depth, width, transposed, column_stride, accumulates):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape, np.float32) for shape in (2000, (depth, width), width))
    rows, columns = rng.integers(1000, size=height), rng.integers(1000, size=depth)
    out_rows = np.arange(height) * (3 if accumulates else 2 * width + 1)  # 3 makes the rows overlap
    out_columns = np.arange(width) * column_stride
    actual = rng.standard_normal(out_rows[-1] + out_columns[-1] + 50, np.float32)
    expected, product = actual.copy(), a[rows[:, None] + columns] @ b
    if accumulates:
        np.add.at(expected, out_rows[:, None] + out_columns, product)
    else:
        expected[out_rows[:, None] + out_columns] = product + bias
    b, bias = b.T.copy() if transposed else b, bias[:0] if accumulates else bias
    matmul(a, rows, columns, b, transposed, bias, actual, out_rows, out_columns)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_matmul_matches_numpy_on_generic_cpu(tmp_path):
    code = """
import numpy as np
from sb3_dueling_per.numba_backend.matmul import LANES, matmul
a, b, out = (np.random.rand(*shape).astype("f") for shape in ((13, 250), (37, 250), (13, 37)))
rows, columns = np.arange(13), np.arange(250)
matmul(a.ravel(), rows * 250, columns, b, True, np.zeros(37, "f"), out.ravel(), rows * 37, columns[:37])
print(LANES, np.allclose(out, a @ b.T))
"""
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python_checked("-c", code, env=os.environ | variables).split() == ["8", "True"]


def test_tanh_matches_numpy():
    x = np.float32([[*np.linspace(-12, 12, 2001), 1e-20, 1e30, -np.inf, np.nan]])
    expected = np.tanh(x)
    apply_tanh(x)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
@settings(max_examples=80)
@given(
    network=st.sampled_from(list(NETWORKS)),
    head=st.sampled_from(list(HEADS)),
    batch_size=st.sampled_from([1, 3, 21, 70]),
    is_parallel=st.booleans(),
    kwargs=st.fixed_dictionaries(
        dict.fromkeys(SWITCHES, st.booleans())
        | {
            "advantage_learning": st.sampled_from([0, 0.7]),
            "huber_delta": st.sampled_from([0.3, np.inf]),
            "per_alpha": st.sampled_from([0, 0.6]),
            "n_steps": st.sampled_from([1, 3]),
            "max_grad_norm": st.sampled_from([None, 0.05]),
        }
    ),
)
def test_loss_gradients_and_td_errors_match_torch(algorithm, network, head, batch_size, is_parallel, kwargs):
    model = build_model(network, head, algorithm, learning_rate=0.0, **kwargs).learn(30)
    with th.no_grad():  # makes the target network differ
        for parameter in model.policy.parameters():
            parameter += 0.2 * parameter.abs().mean().clamp(min=0.05) * th.randn_like(parameter)
    model.replay_buffer.update_priorities(np.arange(30), np.linspace(0, 3, 30))
    observations, results = model.env.reset(), []
    for backend in ("torch", "numba"):
        model.backend, result = backend, {}
        model.replay_buffer.update_priorities = lambda _, errors, result=result: result.update(td_errors=errors)
        np.random.seed(0)
        th.manual_seed(0)
        with split_each_batch(is_parallel):
            model.train(1, batch_size)
        assert model.active_backend == backend
        result |= {name: model.logger.name_to_value[f"train/{name}"] for name in TrainingMetrics._fields}
        result |= {name: each.grad.clone() for name, each in model.policy.named_parameters() if each.grad is not None}
        results.append(result | {"q_values": model.q_values(observations)})
    expected, actual = results
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            actual[name], value, atol=2e-4 * np.abs(np.asarray(value)).max() + 2e-6, err_msg=name
        )


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {},
        {"optimizer_class": th.optim.Adam},
        {"optimizer_kwargs": {"weight_decay": 0.1}},
        {"optimizer_class": th.optim.RMSprop},
    ],
    ids=["adamw", "adam", "coupled_weight_decay", "rmsprop"],
)
def test_parameters_match_torch_after_training(policy_kwargs):
    actual, expected = (
        build_model("mlp", policy_kwargs=policy_kwargs, backend=backend).learn(140) for backend in ("numba", "torch")
    )
    assert th.allclose(flatten_parameters(actual), flatten_parameters(expected), atol=1e-4)
    assert not th.allclose(flatten_parameters(actual), flatten_parameters(build_model("mlp")), atol=1e-4)


@pytest.mark.parametrize("tau", [0, 0.3, 1])
def test_target_update_matches_torch_without_calling_it(tau, monkeypatch):
    model = build_model("compact", tau=tau, target_update_interval=1, train_freq=1)
    with th.no_grad():
        for parameter in model.q_net.parameters():
            parameter += th.randn_like(parameter)
    expected = th.lerp(*(th.tensor(each.parameters_to_vector()) for each in (model.q_net_target, model.q_net)), tau)
    monkeypatch.delattr(th, "_foreach_lerp_")  # it would start OpenMP's threads
    model.learn(1)
    np.testing.assert_allclose(model.q_net_target.parameters_to_vector(), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_second_thread_is_deterministic_and_survives_fork():
    with split_each_batch():
        model, other = (build_model("compact").learn(130) for _ in range(2))
        assert any(thread.name.startswith("sb3_dueling_per") for thread in threading.enumerate())
        assert th.equal(flatten_parameters(model), flatten_parameters(other))
        child = multiprocessing.get_context("fork").Process(target=model.train, args=(2, 8), daemon=True)
        child.start()
        child.join(timeout=30)
    assert child.exitcode == 0


def replace_layer(model):
    model.q_net.q_net[2] = nn.ELU()


def replace_weights(model):
    model.policy.load_from_vector(2 * model.policy.parameters_to_vector())


def add_hook(model):
    model.q_net.q_net[0].register_forward_hook(lambda _module, _input, output: -output)


def patch_forward(model):
    model.q_net.q_net[2].forward = th.sin


def parametrize_weight(model):
    nn.utils.parametrizations.orthogonal(model.q_net.q_net[0])


def edit_weights_inplace(model):
    model.q_net.q_net[0].weight.data.mul_(3)


def assign_policy(model):
    model.policy = build_model("mlp", seed=1).policy


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        *[(change, "torch") for change in (replace_layer, add_hook, patch_forward, parametrize_weight)],
        *[(change, "numba") for change in (replace_weights, edit_weights_inplace, assign_policy)],
    ],
)
def test_network_changes_take_effect(change, backend):
    model, observations = build_model("mlp").learn(120), np.float32([[1, 2], [3, -4]])
    before = model.q_values(observations)
    change(model)
    assert not np.allclose(model.q_values(observations), before)
    assert model.active_backend == backend
    expected = model.policy.q_net(th.tensor(observations)).detach()
    np.testing.assert_allclose(model.q_values(observations), expected, atol=1e-5)


def test_removing_hook_restores_numba_and_verbose_prints_reasons(capsys):
    model = build_model("mlp", verbose=1)
    with model.q_net_target.register_forward_hook(lambda *_: None):
        assert model.active_backend == "torch"
    assert model.active_backend == "numba"
    assert "Using the torch backend: DuelingQNetwork has a hook" in capsys.readouterr().out


class DoubledCNN(NatureCNN):
    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"network": "nature", "policy_kwargs": {"features_extractor_class": DoubledCNN}}, "DoubledCNN"),
        ({"network": "mlp", "policy_kwargs": {"activation_fn": nn.GELU}}, "GELU"),
    ],
)
def test_explicit_backend_raises_with_reason(kwargs, reason):
    assert build_model(**kwargs).active_backend == "torch"
    with pytest.raises(ValueError, match=f"backend='numba' cannot run.*{reason}"):
        build_model(**kwargs, backend="numba")
    with pytest.raises(ValueError, match="the device is cpu"):
        build_model(**kwargs, backend="cuda_graph")


def test_frozen_parameter_is_not_updated():
    model = build_model("mlp").learn(120)
    first, last = (model.q_net.q_net[index].weight for index in (0, 6))
    before = first.requires_grad_(False).clone(), last.clone()
    model.learn(200)
    assert th.equal(first, before[0])
    assert not th.equal(last, before[1])


def test_copied_target_network_receives_statistics():
    model = build_model("default", target_update_interval=10)
    model.q_net_target = deepcopy(model.q_net)
    model.learn(50)
    th.testing.assert_close(model.q_net_target.state_dict(), model.q_net.state_dict())


def test_observation_outside_discrete_space_raises():
    with pytest.raises(ValueError, match="outside its Discrete"):
        build_model("discrete").predict(np.array(7))
