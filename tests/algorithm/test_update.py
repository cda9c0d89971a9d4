"""The update's mathematics, on both backends."""

import math
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import DQN

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.algorithm.defaults import SWITCHES_OFF
from sb3_dueling_per.losses import compute_quantile_losses
from sb3_dueling_per.networks import DuelingAggregation, NoisyLinear, enable_noise
from tests.helpers import (
    ALL_OFF,
    VECTOR,
    CounterEnv,
    RandomObservationEnv,
    add_counting_transition,
    flatten_parameters,
    make_image_space,
)


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


def build_constant_model(online, target, **kwargs):
    """A model with constant outputs, `(n_actions,)` or `(n_quantiles, n_actions)`, and one transition of action 0."""
    online, target = th.tensor(online, dtype=th.float32), th.tensor(target, dtype=th.float32)
    algorithm, policy_kwargs = (DuelingDoubleDQN, {}) if online.ndim == 1 else (DuelingDoubleQRDQN, {"n_quantiles": 2})
    kwargs = ALL_OFF | SWITCHES_OFF | {"gamma": 1.0, "n_steps": 1, "learning_rate": 0.0, "train_freq": 4} | kwargs
    model = algorithm("MlpPolicy", CounterEnv(), policy_kwargs=policy_kwargs | {"net_arch": []}, **kwargs)
    for name, outputs in zip(model._network_names, (online, target), strict=True):
        weight, bias = getattr(model, name).parameters()
        weight.data.zero_()
        bias.data.copy_(outputs.flatten())
    add_counting_transition(model.replay_buffer, 0)
    return model


def get_metrics(model, *names):
    return [model.logger.name_to_value[f"train/{name}"] for name in names]


def test_advantage_mean_is_over_actions():
    terms = th.tensor([[10.0, 1, 2, 6], [0, 30, 0, 0]])
    assert th.allclose(DuelingAggregation([3], dueling=True)(terms), th.tensor([[8.0, 9, 13], [20, -10, -10]]))


def test_factored_advantages_are_summed():
    value, first, second, joint = [5.0], [0, 6], [0, 1, 2], [6, 0, 0, 0, 0, 0]
    terms = th.tensor([value + first + second])
    assert DuelingAggregation([2, 3], dueling=True)(terms)[0].tolist() == pytest.approx([1, 2, 3, 7, 8, 9])
    assert DuelingAggregation([2, 3], True, branched=True)(terms)[0].tolist() == pytest.approx(
        [-0.5, 5.5, 1.5, 2.5, 3.5]
    )
    terms = th.tensor([value + first + second + joint])
    assert DuelingAggregation([2, 3], True, joint_term=True)(terms)[0].tolist() == pytest.approx([6, 1, 2, 6, 7, 8])


def test_aggregation_is_linear_in_action_count(backend):
    env = RandomObservationEnv(VECTOR, spaces.Discrete(200_000))  # a dense matrix would take 160 GB
    model = DuelingDoubleDQN("MlpPolicy", env, batch_size=2, policy_kwargs={"net_arch": []}, backend=backend).learn(4)
    model.train(1, 2)
    assert model.q_values(np.ones(2)).shape == (200_000,)


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
def test_value_and_advantages_are_head_outputs(algorithm):
    model, observations, terms = algorithm("MlpPolicy", "CartPole-v1").learn(50), np.float32([[0, 1, 0, 1]] * 3), []
    network = getattr(model, model._network_names[0])
    value, advantages = model.compute_value_and_advantages(observations)
    aggregation = next(module for module in network.modules() if isinstance(module, DuelingAggregation))
    aggregation.register_forward_pre_hook(lambda _, inputs: terms.append(inputs[0].detach()))
    network(th.tensor(observations))
    streams = (terms[0].view(3, -1, 3).mean(dim=1) * model.return_scale).numpy()
    np.testing.assert_allclose(value, streams[:, 0], atol=1e-5)
    np.testing.assert_allclose(advantages, streams[:, 1:] - streams[:, 1:].mean(axis=1, keepdims=True), atol=1e-5)
    assert [each.shape for each in model.compute_value_and_advantages(observations[0])] == [(), (2,)]


@pytest.mark.parametrize(("double_q", "bootstrap_value"), [(True, 3), (False, 5)])
def test_double_q_target_and_priority(double_q, bootstrap_value, backend):
    kwargs = {"double_q": double_q, "per_alpha": 0.5, "per_eps": 0.25, "per_beta": 0.5, "backend": backend}
    model, td_error = build_constant_model([1, 2], [5, 3], **kwargs), bootstrap_value - 1
    model.train(1, 4)
    assert get_metrics(model, "td_error", "loss", "mean_q", "per_beta") == [td_error, td_error - 0.5, 1, 0.5]
    assert model.replay_buffer.priorities == pytest.approx([(td_error + 0.25) ** 0.5])


@pytest.mark.parametrize(("other_q_value", "target"), [(1.5, 4.75), (9.0, 4.5), (0.0, 5.0)])
def test_advantage_learning_subtracts_clipped_gap(other_q_value, target, backend):
    model = build_constant_model([1, other_q_value], [5, 3], advantage_learning=0.5, backend=backend)
    model.train(1, 4)
    assert get_metrics(model, "td_error") == [target - 1]


@pytest.mark.parametrize(
    ("kwargs", "targets"),
    [({}, [4, 8]), ({"double_q": True}, [7, 3]), ({"double_q": True, "advantage_learning": 0.5}, [6.75, 2.75])],
)
def test_quantile_target_and_priority(kwargs, targets, backend):
    online, target = [[0, 3], [2, 0]], [[4, 7], [8, 3]]  # the means are [1, 1.5] and [6, 5]
    model = build_constant_model(online, target, per_alpha=1, per_eps=0.25, backend=backend, **kwargs)
    model.train(1, 4)
    expected_loss = quantile_huber_loss(th.tensor([[0.0, 2]]), th.tensor([targets], dtype=th.float32))
    assert get_metrics(model, "loss", "mean_q") == pytest.approx([expected_loss.item(), 1])
    assert model.replay_buffer.priorities == pytest.approx([np.mean(targets) - 1 + 0.25])


def test_weights_apply_to_loss_and_not_to_td_errors():
    model = build_constant_model([0, 0], [0, 0])
    batch = model.replay_buffer.sample(2)._replace(  # Huber losses of 1 and 3
        actions=th.tensor([[0], [1]]), rewards=th.tensor([[1.5], [-3.5]]), weights=th.tensor([[1], [0.5]])
    )
    output = model.compute_loss(batch)
    output.loss.backward()
    assert (output.loss.item(), output.td_errors.tolist()) == (1.25, [1.5, -3.5])
    assert model.q_net.q_net[0].bias.grad.tolist() == [-0.5, 0.25]


def test_quantile_losses_match_sb3_contrib():
    th.manual_seed(0)
    quantiles, targets = 2 * th.randn(2, 3, 7)
    expected = [quantile_huber_loss(quantiles[None, i], targets[None, i]) for i in range(3)]
    th.testing.assert_close(compute_quantile_losses(quantiles, targets)[:, 0], th.stack(expected))


@pytest.mark.parametrize(("upstream", "algorithm"), [(DQN, DuelingDoubleDQN), (QRDQN, DuelingDoubleQRDQN)])
@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
def test_update_matches_sb3_with_all_switches_off(upstream, algorithm, policy, backend, monkeypatch):
    env = gym.make("CartPole-v1") if policy == "MlpPolicy" else RandomObservationEnv(make_image_space(2, 36, 36))
    policy_kwargs = {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"eps": 1e-5}} if upstream is DQN else {}
    kwargs = {"learning_rate": 1e-3, "learning_starts": 500, "max_grad_norm": 0.5, "n_steps": 1, "buffer_size": 100}
    kwargs |= {"seed": 0, "policy_kwargs": policy_kwargs}
    reference = upstream(policy, env, **deepcopy(kwargs)).learn(60)
    model = algorithm(policy, env, backend=backend, **kwargs, **ALL_OFF).learn(60)
    model.set_parameters(reference.get_parameters())
    initial_parameters = flatten_parameters(model)
    for _ in range(4):
        batch = model.replay_buffer.sample(16)
        for each in (reference, model):
            with monkeypatch.context() as patch:
                patch.setattr(each.replay_buffer, "sample", lambda *_, batch=batch, **__: batch)
                each.train(1, 16)
        assert get_metrics(model, "loss") == pytest.approx(get_metrics(reference, "loss"), 1e-4)
    assert (flatten_parameters(model) - initial_parameters).abs().max() > 1e-3
    assert (flatten_parameters(model) - flatten_parameters(reference)).abs().max() < 2e-5


def test_non_finite_update_changes_nothing(backend):
    model = build_constant_model([1, 2], [math.inf, 3], learning_rate=0.1, per_alpha=1, backend=backend)
    before = flatten_parameters(model), model.replay_buffer.priorities
    with pytest.raises(FloatingPointError, match="Update 1 was not applied"):
        model.train(1, 4)
    assert th.equal(flatten_parameters(model), before[0])
    assert (model.replay_buffer.priorities == before[1]).all()


@pytest.mark.parametrize(
    ("tau", "interval", "expected"), [(1.0, 3, 4.0), (1.0, 5, 0.0), (0.5, 2, 3.0), (0.5, 1, 3.75), (0.0, 1, 0.0)]
)
def test_hard_and_polyak_target_updates(tau, interval, expected):
    model = build_constant_model([4, 4], [0, 0], tau=tau, target_update_interval=interval).learn(4)
    assert model.q_net_target.q_net[0].bias.tolist() == [expected] * 2


def test_predict_samples_softmax_and_epsilon_independently_per_env():
    model = build_constant_model([0, 0.5 * math.log(3)], [0, 0], exploration_temperature=0.5, seed=0)
    model.exploration_rate, observations = 0.4, np.zeros((40_000, 2), np.float32)
    assert model.predict(observations)[0].mean() == pytest.approx(0.2 + 0.6 * 3 / 4, abs=0.01)
    assert model.predict(observations, deterministic=True)[0].all()


def test_noisy_layer_follows_factorized_formula():
    layer, x = NoisyLinear(4, 3), th.randn(5, 4)
    th.manual_seed(1)
    input_noise, output_noise = ((normal := th.randn(7)).sign() * normal.abs().sqrt()).split([4, 3])
    weight = layer.weight + layer.weight_sigma * output_noise.outer(input_noise)
    th.manual_seed(1)
    with enable_noise(layer):
        assert th.allclose(layer(x), x @ weight.T + layer.bias + layer.bias_sigma * output_noise, atol=1e-6)
    assert th.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-6)
    assert (layer.weight_sigma == 0.25).all()


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
def test_noise_explores_learns_and_is_off_when_deterministic(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", noisy=True, exploration_temperature=0, seed=0)
    sigma = next(module for module in model.policy.modules() if isinstance(module, NoisyLinear)).weight_sigma
    initial_sigma, observation = sigma.detach().clone(), np.float32([0, 1, 0, 1])
    assert {int(model.predict(observation)[0]) for _ in range(100)} == {0, 1}
    assert len({int(model.predict(observation, deterministic=True)[0]) for _ in range(100)}) == 1
    model.learn(120)
    assert not th.equal(sigma, initial_sigma)
