"""The defaults learn true values at any scale of rewards and observations."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.normalization import ObservationNormalizer, ReturnScaler
from tests.helpers import VECTOR, CounterEnv, RandomObservationEnv


class StochasticMDP(gym.Env):
    """Five states and three actions, with random transitions and rewards. A step terminates with probability 0.2."""

    action_space = spaces.Discrete(3)

    def __init__(self, is_discrete):
        rng = np.random.default_rng(0)
        self.probabilities, self.mean_rewards = rng.dirichlet(np.ones(5), (5, 3)), rng.uniform(-100, 100, (5, 3))
        self.observations = np.arange(5) if is_discrete else np.float32(rng.normal(500, 100, (5, 4)))
        self.observation_space = spaces.Discrete(5) if is_discrete else spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(5)
        return self.observations[self.state], {}

    def step(self, action):
        reward = self.np_random.normal(self.mean_rewards[self.state, action], 10)
        self.state = self.np_random.choice(5, p=self.probabilities[self.state, action])
        return self.observations[self.state], reward, self.np_random.random() < 0.2, False, {}

    def compute_optimal_q_values(self, gamma):
        q_values = np.zeros((5, 3))
        for _ in range(200):
            q_values = self.mean_rewards + 0.8 * gamma * self.probabilities @ q_values.max(axis=1)
        return q_values


@pytest.mark.parametrize(
    ("algorithm", "is_discrete", "kwargs"),
    [
        (DuelingDoubleDQN, True, {}),
        (DuelingDoubleDQN, False, {}),
        (DuelingDoubleDQN, True, {"advantage_learning": 0.5}),
        (DuelingDoubleQRDQN, True, {}),
    ],
)
def test_q_values_match_dynamic_programming(algorithm, is_discrete, kwargs):
    env = StochasticMDP(is_discrete)
    model = algorithm("MlpPolicy", env, seed=0, **kwargs).learn(8000)
    expected = env.compute_optimal_q_values(model.gamma)
    errors = (model.q_values(env.observations) - expected) / expected.mean()
    assert abs(errors.mean()) < 0.06
    assert errors.std() < 0.07  # the targets' noise, over the few samples of the non-greedy actions


@pytest.mark.parametrize("algorithm", [DuelingDoubleDQN, DuelingDoubleQRDQN])
@pytest.mark.parametrize("kwargs", [{}, {"advantage_learning": 0.9, "exploration_temperature": 0.05}])
def test_actions_do_not_depend_on_reward_and_observation_scale(algorithm, kwargs):
    def train_model(factor):  # powers of 2 cause no rounding
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)
        env = gym.wrappers.TransformObservation(env, lambda observation: observation / np.float32(factor), None)
        return algorithm("MlpPolicy", env, exploration_fraction=0.1, seed=0, **kwargs).learn(300)

    reference, observation = train_model(1), np.float32([0, 0.1, 0, 0.1])
    for factor in (2**20, 2**-20):
        model = train_model(factor)
        np.testing.assert_array_equal(model.replay_buffer.actions, reference.replay_buffer.actions)
        np.testing.assert_allclose(model.q_values(observation / factor), factor * reference.q_values(observation), 1e-4)


def test_observation_normalizer_matches_batch_statistics():
    space = spaces.Dict(vector=spaces.Box(-np.inf, np.inf, (3,)), flags=spaces.Box(0, 1, (2,), np.int8))
    vectors = np.float32(np.random.default_rng(0).normal([1e4, 0, 7], [100, 1e-6, 0], (500, 3)))
    normalizer, flags = ObservationNormalizer(space), th.ones(500, 2)
    for part in np.split(vectors, 10):
        normalizer.update_statistics({"vector": part})
    actual = normalizer({"vector": th.from_numpy(vectors), "flags": flags})
    varying = np.float64(vectors[:, :2])
    np.testing.assert_allclose(actual["vector"][:, :2], (varying - varying.mean(0)) / varying.std(0), atol=1e-3)
    assert not actual["vector"][:, 2].any()
    assert actual["flags"] is flags


@pytest.mark.parametrize(("returns", "scale"), [([0, 0], 1), ([-3, 3], 3), ([10, 10], 2), ([0] * 999 + [40], 8)])
def test_return_scale_is_deviation_or_fifth_of_maximum(returns, scale):
    (scaler := ReturnScaler()).update_statistics(np.array(returns))
    assert scaler.scale.item() == pytest.approx(scale)


def test_return_scale_follows_growing_rewards():
    counter = CounterEnv(constant_observation=True)
    env = gym.wrappers.TransformReward(counter, lambda _: 1e6 if counter.time > 200 else 1e-3)
    model = DuelingDoubleDQN("MlpPolicy", env, gamma=0.0, buffer_size=100, seed=0).learn(1000)
    np.testing.assert_allclose(model.q_values(np.zeros(2)), 1e6, rtol=0.05)


@pytest.mark.parametrize(("step", "reward", "scale"), [(20, 7.5, 1.5), (80, 7.5, 1), (80, 15, 3)])
def test_return_scale_ignores_small_change_late_in_call(step, reward, scale):
    counter = CounterEnv()
    env = gym.wrappers.TransformReward(counter, lambda _: reward if counter.time == step else 5)
    assert DuelingDoubleDQN("MlpPolicy", env, gamma=0.0).learn(100).return_scale == scale


def test_statistics_are_saved_and_describe_vec_normalize_outputs():
    model = DuelingDoubleDQN("MlpPolicy", VecNormalize(make_vec_env(CounterEnv, 2))).learn(200)
    model.save("model")
    observations = th.tensor([[0.0, 1]], device=model.device)
    th.testing.assert_close(DuelingDoubleDQN.load("model").q_net(observations), model.q_net(observations))
    assert 1 < model.q_net.observation_normalizer.get_statistics(None)[0, 1] < 2  # the raw mean is 50
    with pytest.raises(ValueError, match=r"VecNormalize\.norm_obs=True"):
        DuelingDoubleDQN.load("model", CounterEnv())


@pytest.mark.parametrize("n_envs", [1, 3, 16])
def test_update_count_follows_transitions(n_envs):
    DuelingDoubleDQN("MlpPolicy", make_vec_env(CounterEnv, 2), learning_starts=0).save("model")
    envs = make_vec_env(CounterEnv, n_envs)
    for model in (DuelingDoubleDQN("MlpPolicy", envs, learning_starts=0), DuelingDoubleDQN.load("model", envs)):
        assert model.learn(96)._n_updates == 48
    for model in (
        DuelingDoubleDQN("MlpPolicy", envs, learning_starts=0, train_freq=2),
        DuelingDoubleDQN.load("model", envs, train_freq=2),
    ):
        assert model.learn(96)._n_updates == 48 // n_envs


@pytest.mark.parametrize(("n_envs", "step_count"), [(1, 5000), (16, 16_000)])
def test_each_env_explores_for_whole_episodes(n_envs, step_count):
    assert DuelingDoubleDQN("MlpPolicy", make_vec_env(CounterEnv, n_envs)).exploration_min_steps == step_count


@pytest.mark.parametrize(
    ("reward", "is_termination", "resumes"), [(0, False, True), (-1, True, True), (-1, False, False)]
)
def test_epsilon_pauses_until_rewards_carry_signal(reward, is_termination, resumes):
    class SparseEnv(CounterEnv):
        step_count = 0

        def step(self, action):
            self.step_count += 1
            is_signal = 300 < self.step_count <= 305
            return self.get_observation(), reward if is_signal else -1, is_signal and is_termination, False, {}

    kwargs = {"exploration_min_steps": 100, "exploration_final_eps": 0.0, "learning_starts": 1000}
    model, rates = DuelingDoubleDQN("MlpPolicy", SparseEnv(), **kwargs), []
    model.learn(400, lambda *_: rates.append(model.exploration_rate) or True)
    assert [rates[step] for step in (25, 50, 300)] == [0.75, 0.5, 0.5]
    assert [rates[step] for step in (329, 399)] == ([0.25, 0] if resumes else [0.5, 0.5])


def test_default_schedules_continue_across_learn_calls():
    model, learning_rates = DuelingDoubleDQN("MlpPolicy", CounterEnv(), learning_starts=0), []

    def record_learning_rate(*_):
        learning_rates.append(model.policy.optimizer.param_groups[0]["lr"])
        return True

    for _ in range(4):
        model.learn(100, record_learning_rate, reset_num_timesteps=False)
    assert np.reshape(learning_rates, (4, -1))[:, 2] == pytest.approx(0.98e-3 / np.sqrt([1, 2, 3, 4]))
    assert model.logger.name_to_value["rollout/exploration_rate"] == pytest.approx(1 - 0.98 * 400 / 5000)
    assert model.exploration_rate == 0.02  # for `predict`
    model.num_timesteps = 10_000
    assert model.learn(2, reset_num_timesteps=False).replay_buffer.n_steps == 3
    model.n_steps = 9
    assert model.learn(2, reset_num_timesteps=False).replay_buffer.n_steps == 9


def test_defaults_are_sb3s_with_the_three_ideas_off():
    env = RandomObservationEnv(VECTOR)
    model, reference = (
        DuelingDoubleDQN("MlpPolicy", env, double_q=False, dueling=False, per_alpha=0),
        DQN("MlpPolicy", env),
    )
    for name in ("learning_rate", "batch_size", "train_freq", "n_steps", "target_update_interval", "max_grad_norm"):
        assert getattr(model, name) == getattr(reference, name)
    assert str(model.q_net.q_net) == str(reference.q_net.q_net)
    assert model.policy.optimizer.defaults == reference.policy.optimizer.defaults


@pytest.mark.parametrize(
    ("kwargs", "device_type"),
    [
        ({}, "cpu"),
        ({"policy_kwargs": {"net_arch": [1024, 1024]}}, "meta"),
        ({"backend": "torch"}, "meta"),
        ({"device": "cuda"}, "meta"),
    ],
)
def test_automatic_device_is_cpu_for_small_network(kwargs, device_type, monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda _: th.device("meta"))  # an accelerator
    model = DuelingDoubleDQN("MlpPolicy", CounterEnv(), **kwargs)
    assert model.device.type == model.policy.device.type == model.replay_buffer.device.type == device_type
