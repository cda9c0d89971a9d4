"""Subclasses, wrappers and assignments that take effect in SB3 take effect here."""

import warnings
from contextlib import closing

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch.optim.optimizer import register_optimizer_step_post_hook

from doom_envs.vec_env import ThreadedVecEnv
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN, LossOutput, PrioritizedReplayBuffer
from tests.helpers import VECTOR, CounterEnv, RandomObservationEnv, flatten_parameters

OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
ALGORITHMS = [DuelingDoubleDQN, DuelingDoubleQRDQN]


class ExclusiveVecEnv(ThreadedVecEnv):
    """Like `SubprocVecEnv`, it cannot serve `env_method` during a step."""

    is_stepping = False

    def step_async(self, actions):
        super().step_async(actions)
        self.is_stepping = True

    def step_wait(self):
        self.is_stepping = False
        return super().step_wait()

    def env_method(self, *args, **kwargs):
        assert not self.is_stepping
        return super().env_method(*args, **kwargs)


@pytest.fixture
def envs():
    with closing(ExclusiveVecEnv([CounterEnv] * 2)) as envs:
        yield envs


def test_overridden_loss_keeps_weights_priorities_clipping_logs_checkpoints_and_overlap(envs):
    calls = []

    class RewardRegression(DuelingDoubleDQN):
        def compute_loss(self, batch):
            td_errors = 50 * batch.rewards - self.q_net(batch.observations).gather(1, batch.actions)
            calls.append((batch, td_errors.detach(), envs.is_stepping))
            return LossOutput((batch.weights * td_errors**2).mean(), td_errors.flatten())

    model = RewardRegression("MlpPolicy", envs, learning_starts=10, max_grad_norm=0.5, per_alpha=1).learn(
        60, log_interval=None
    )
    batch, td_errors, _ = calls[-1]
    assert model.active_backend == "torch"
    assert [is_stepping for *_, is_stepping in calls] == [True] * 24 + [False]
    assert batch.weights.std() > 0
    np.testing.assert_allclose(model.replay_buffer.priorities[batch.indices], td_errors.abs()[:, 0] + 1e-3, rtol=1e-5)
    assert th.nn.utils.get_total_norm([each.grad for each in model.q_net.parameters()]) == pytest.approx(0.5, 1e-3)
    assert {"train/loss", "train/mean_q", "train/td_error"} <= model.logger.name_to_value.keys()
    model.save_checkpoint("run")
    assert RewardRegression.load_checkpoint("run", envs).learn(20)._n_updates == len(calls) == 35
    with pytest.raises(ValueError, match="compute_loss is overridden"):
        RewardRegression("MlpPolicy", envs, backend="numba")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("patches_class", [False, True])
def test_patched_loss_takes_effect(algorithm, patches_class, monkeypatch):
    model, compute_loss = algorithm("MlpPolicy", CounterEnv()).learn(110), algorithm.compute_loss

    def compute_constant_loss(*args):
        output = compute_loss(model, args[-1])
        return output._replace(loss=0 * output.loss + 7)

    monkeypatch.setattr(algorithm if patches_class else model, "compute_loss", compute_constant_loss)
    model.train(1, 4)
    assert model.logger.name_to_value["train/loss"] == 7


def test_train_override_runs_between_steps(envs):
    update_counts = []

    class Subclass(DuelingDoubleDQN):
        def train(self, gradient_steps, batch_size=100):
            before = self._n_updates
            super().train(gradient_steps, batch_size)
            update_counts.append(self._n_updates - before)
            self.env.env_method("get_observation")

    with warnings.catch_warnings(action="error"):
        Subclass("MlpPolicy", envs, train_freq=1).learn(140)
    assert update_counts == [1] * 20


def test_train_without_priority_updates_warns():
    class Subclass(DuelingDoubleDQN):
        train = DQN.train

    with pytest.warns(UserWarning, match="Override compute_loss") as records:
        Subclass("MlpPolicy", CounterEnv()).learn(140)
    assert len(records) == 1


def test_her_does_not_call_env_during_step():
    with closing(make_vec_env(BitFlippingEnv, 2, env_kwargs={"n_bits": 5}, vec_env_cls=ExclusiveVecEnv)) as envs:
        model = DuelingDoubleDQN("MultiInputPolicy", envs, replay_buffer_class=HerReplayBuffer, buffer_size=1000)
        assert model.learn(120)._n_updates == 10


def test_rollout_calls_wrapper_step(envs):
    class HalfReward(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def step(self, actions):
            observations, rewards, dones, infos = super().step(actions)
            return observations, rewards / 2, dones, infos

    assert DuelingDoubleDQN("MlpPolicy", HalfReward(envs)).learn(8).replay_buffer.rewards[0, 0] == 0.5


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rollout_calls_policy_predict_override(algorithm):
    class ConstantPolicy(algorithm.policy_aliases["MlpPolicy"]):
        def _predict(self, observation, deterministic=True):
            return th.full((len(observation),), 2)

    kwargs = {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = algorithm(ConstantPolicy, RandomObservationEnv(VECTOR), exploration_temperature=1.0, **kwargs).learn(30)
    assert (model.replay_buffer.actions[:30] == 2).all()


def test_policy_subclass_may_pass_its_own_arguments():
    class NarrowPolicy(DuelingDoubleDQN.policy_aliases["MlpPolicy"]):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, net_arch=[5])

    assert DuelingDoubleDQN(NarrowPolicy, CounterEnv()).learn(110).q_net.q_net[0].out_features == 5


def test_assigned_policy_is_trained():
    model, other = (DuelingDoubleDQN("MlpPolicy", CounterEnv(), seed=seed) for seed in (0, 1))
    model.policy, initial_parameters = other.policy, flatten_parameters(other)
    model.learn(120)
    assert model.q_net is other.q_net
    assert not th.equal(flatten_parameters(other), initial_parameters)


def test_buffer_sample_override_takes_effect():
    class ZeroWeightBuffer(PrioritizedReplayBuffer):
        def sample(self, batch_size, env=None):
            batch = super().sample(batch_size, env)
            return batch._replace(weights=0 * batch.weights)

    model = DuelingDoubleDQN("MlpPolicy", CounterEnv(), replay_buffer_class=ZeroWeightBuffer).learn(110)
    assert (model.active_backend, model.logger.name_to_value["train/loss"]) == ("numba", 0)


def test_global_hooks_take_effect():
    model, steps = DuelingDoubleDQN("MlpPolicy", RandomObservationEnv(VECTOR), seed=0).learn(120), []
    with th.nn.modules.module.register_module_forward_hook(lambda _module, _inputs, output: output.flip(-1)):
        actual, expected = (each.predict(OBSERVATIONS, deterministic=True)[0] for each in (model, model.policy))
    np.testing.assert_array_equal(actual, expected)
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        model.train(3, 4)
    assert len(steps) == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_network_saves_and_loads_alone(algorithm):
    model = algorithm("MlpPolicy", RandomObservationEnv(VECTOR)).learn(110)
    network, inputs = getattr(model, model._network_names[0]), th.from_numpy(OBSERVATIONS)
    network.save("network.pt")
    th.testing.assert_close(type(network).load("network.pt", "cpu")(inputs), network.cpu()(inputs))
