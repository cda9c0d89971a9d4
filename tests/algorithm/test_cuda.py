"""On a GPU: CUDA graphs give the PyTorch learner's results, and checkpoints move between devices."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from examples.impala import ImpalaCNN
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN, LossOutput
from sb3_dueling_per.learners.cuda_graph_learner import MAX_BATCH_SIZE, MAX_GRAPH_COUNT
from tests.helpers import VECTOR, RandomObservationEnv, flatten_parameters, make_image_space

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")

MASKED = {"use_action_masks": True, "advantage_learning": 0.5}
# Each model's class, policy, env arguments and keyword arguments.
MODELS = {
    "mlp": (DuelingDoubleDQN, "MlpPolicy", (VECTOR,), {}),
    "discrete": (DuelingDoubleDQN, "MlpPolicy", (spaces.Discrete(5), spaces.Discrete(3, start=-1)), {}),
    "one_hot": (DuelingDoubleDQN, "MlpPolicy", (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)), {}),
    "compact": (DuelingDoubleDQN, "CnnPolicy", (make_image_space(2, 36, 80),), {}),
    "nature": (DuelingDoubleDQN, "CnnPolicy", (make_image_space(3, 50, 61),), {}),
    "quantiles": (DuelingDoubleQRDQN, "MlpPolicy", (VECTOR,), MASKED),
    "joint": (DuelingDoubleDQN, "MlpPolicy", (VECTOR, spaces.MultiDiscrete([3, 4])), MASKED),
    "branched": (DuelingDoubleQRDQN, "MlpPolicy", (VECTOR, spaces.MultiDiscrete([4] * 5)), MASKED),
    "dict": (DuelingDoubleDQN, "MultiInputPolicy", (spaces.Dict(a=VECTOR, b=make_image_space(1, 40, 40)),), {}),
}
SGD = {"policy_kwargs": {"optimizer_class": th.optim.SGD}, "learning_rate": 0.01, "target_update_interval": 20}


class SquaredRewardDQN(DuelingDoubleDQN):
    def compute_loss(self, batch):
        td_errors = batch.rewards**2 - self.q_net(batch.observations).gather(1, batch.actions)
        return LossOutput((batch.weights * td_errors**2).mean(), td_errors.flatten())


def build_model(name, device="cuda", algorithm=None, **kwargs):
    default_algorithm, policy, env_args, model_kwargs = MODELS[name]
    kwargs = {"buffer_size": 200, "batch_size": 8, "seed": 0, "device": device} | model_kwargs | kwargs
    return (algorithm or default_algorithm)(policy, RandomObservationEnv(*env_args), **kwargs)


def sample_observations(model, count):
    return np.stack([model.observation_space.sample() for _ in range(count)])


def compute_torch_q_values(model, observations):
    return model.q_net(th.tensor(observations, device=model.device)).numpy(force=True)


def assert_close_after_training(model, reference):
    initial_parameters = flatten_parameters(reference)
    actual, expected = (flatten_parameters(each.set_random_seed(0) or each.learn(160)) for each in (model, reference))
    assert (actual - expected).norm() < 0.01 * (expected - initial_parameters).norm()


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
@pytest.mark.parametrize("name", MODELS)
def test_graph_parameters_match_torch_after_training(name, max_grad_norm):
    model, reference = (
        build_model(name, backend=each, max_grad_norm=max_grad_norm, **SGD) for each in ("auto", "torch")
    )
    assert (model.active_backend, reference.active_backend) == ("cuda_graph", "torch")
    assert_close_after_training(model, reference)


@pytest.mark.parametrize("name", MODELS)
def test_cuda_parameters_match_cpu_after_training(name):
    assert_close_after_training(build_model(name, **SGD), build_model(name, "cpu", **SGD))


@pytest.mark.parametrize("name", ["mlp", "compact", "nature"])
def test_captured_adam_matches_torch_after_training(name):
    model, reference = (build_model(name, backend=each, learning_starts=20) for each in ("cuda_graph", "torch"))
    assert_close_after_training(model, reference)
    assert model._selection.learner._optimizer_key
    for each in (model, reference):
        assert {state["step"].item() for state in each.policy.optimizer.state.values()} == {reference._n_updates}


def test_custom_loss_is_captured_only_on_request():
    model, reference = (
        build_model("mlp", algorithm=SquaredRewardDQN, backend=each, **SGD) for each in ("cuda_graph", "auto")
    )
    assert (model.active_backend, reference.active_backend) == ("cuda_graph", "torch")
    assert_close_after_training(model, reference)


def test_custom_extractor_is_captured_only_on_request():
    kwargs = SGD | {"policy_kwargs": SGD["policy_kwargs"] | {"features_extractor_class": ImpalaCNN}}
    model, reference = (build_model("compact", backend=each, **kwargs) for each in ("cuda_graph", "auto"))
    assert (model.active_backend, reference.active_backend) == ("cuda_graph", "torch")
    assert_close_after_training(model, reference)


def test_noisy_layers_are_not_captured_by_default():
    assert build_model("mlp", noisy=True).active_backend == "torch"


def test_changed_setting_is_captured_again():
    losses = []
    for backend in ("cuda_graph", "torch"):
        model = build_model("mlp", backend=backend, **SGD).learn(120)
        model.huber_delta = 0.01
        model.train(1, 8)
        losses.append(model.logger.name_to_value["train/loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("backend", ["torch", "cuda_graph"])
def test_non_finite_update_changes_nothing(backend):
    model = build_model("mlp", backend=backend).learn(120)
    model.replay_buffer.rewards[:], before = np.nan, flatten_parameters(model)
    with pytest.raises(FloatingPointError, match="not applied"):
        model.train(1, 8)
    assert th.equal(flatten_parameters(model), before)


def test_each_batch_shape_gets_its_own_values():
    model = build_model("mlp", backend="cuda_graph").learn(120)
    batches = [
        sample_observations(model, count) for count in (1, 1, *range(2, 2 * MAX_GRAPH_COUNT), MAX_BATCH_SIZE + 1)
    ]
    batches += [batches[3][::-1], batches[3].astype(np.float64), np.broadcast_to(batches[0], (3, 2))]
    for observations, actual in zip(batches, [model.q_values(each) for each in batches], strict=True):
        np.testing.assert_allclose(actual, compute_torch_q_values(model, observations.copy()), atol=1e-5)
    assert len(model._selection.learner._forward_graphs) == MAX_GRAPH_COUNT


def test_threads_train_and_predict_concurrently():
    models = [build_model("mlp") for _ in range(3)]
    batches = [sample_observations(models[0], 4) for _ in range(200)]
    with ThreadPoolExecutor(3) as executor:
        assert all(model._n_updates for model in executor.map(lambda each: each.learn(160), models))
        results = list(executor.map(models[0].q_values, batches))
    for observations, actual in zip(batches, results, strict=True):
        np.testing.assert_allclose(actual, models[0].q_values(observations), atol=1e-5)


def test_cleared_optimizer_state_is_created_again():
    model = build_model("mlp").learn(120)
    for _ in range(3):
        model.policy.optimizer.state.clear()
        model.train(1, 8)
        assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {1}


def test_replaced_and_copied_weights_take_effect():
    model = build_model("mlp", backend="cuda_graph").learn(120)
    observations = sample_observations(model, 3)
    with th.inference_mode():
        before = model.q_values(observations)
    model_copy = deepcopy(model)
    model.policy.load_from_vector(2 * model.policy.parameters_to_vector())
    np.testing.assert_allclose(model.q_values(observations), compute_torch_q_values(model, observations), atol=1e-5)
    assert not np.allclose(model.q_values(observations), before)
    np.testing.assert_allclose(model_copy.q_values(observations), before, atol=1e-6)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.parametrize(("name", "noisy"), [("compact", False), ("quantiles", True), ("dict", False)])
def test_checkpoint_resumes_on_either_device(name, noisy, first, second):
    model = build_model(name, first, noisy=noisy).learn(150)
    model.save_checkpoint("run")

    def load_checkpoint():
        return type(model).load_checkpoint("run", RandomObservationEnv(model.observation_space), second)

    assert th.equal(flatten_parameters(load_checkpoint()), flatten_parameters(model))
    actual, expected = load_checkpoint().learn(40), load_checkpoint().learn(40)
    assert actual.policy.device.type == second
    assert th.equal(flatten_parameters(actual), flatten_parameters(expected))
    assert not th.equal(flatten_parameters(actual), flatten_parameters(model))
