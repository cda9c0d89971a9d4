"""The same scripts, run on SB3's DQN and on both subclasses."""

import inspect
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from doom_envs.vec_env import ThreadedVecEnv
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN, PrioritizedReplayBuffer
from tests.helpers import VECTOR, RandomObservationEnv, flatten_parameters, make_image_space

pytestmark = pytest.mark.filterwarnings("ignore:.*is ignored because a custom")
SMALL = {
    "train_freq": 4,
    "learning_starts": 40,
    "buffer_size": 300,
    "batch_size": 8,
    "target_update_interval": 20,
    "seed": 0,
}


@pytest.fixture(params=[DQN, DuelingDoubleDQN, DuelingDoubleQRDQN])
def algorithm(request):
    return request.param


class RegularizedExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


def make_cartpole_env(n_envs=1, **kwargs):
    return make_vec_env("CartPole-v1", n_envs, **kwargs)


def make_random_envs(space, n_envs=1):
    return make_vec_env(lambda: RandomObservationEnv(space), n_envs)


MIXED = spaces.Dict(image=make_image_space(36, 36, 3), vector=VECTOR, choice=spaces.Discrete(4))
NO_TIMEOUTS = {"handle_timeout_termination": False}
SCRIPTS = {
    "plain": ("MlpPolicy", make_cartpole_env, {}),
    "several envs": ("MlpPolicy", lambda: make_cartpole_env(3), {"gradient_steps": -1}),
    "asynchronous envs": ("MlpPolicy", lambda: make_cartpole_env(3, vec_env_cls=ThreadedVecEnv), {"gradient_steps": 2}),
    "episodes": ("MlpPolicy", make_cartpole_env, {"train_freq": (1, "episode"), "gradient_steps": -1}),
    "schedule": (
        "MlpPolicy",
        make_cartpole_env,
        {"learning_rate": lambda progress: 1e-3 * progress, "tau": 0.1, "n_steps": 3},
    ),
    "normalized": ("MlpPolicy", lambda: VecNormalize(make_cartpole_env(2)), {}),
    "stacked vectors": ("MlpPolicy", lambda: VecFrameStack(make_cartpole_env(2), 3), {}),
    "stacked images": ("CnnPolicy", lambda: VecFrameStack(make_random_envs(make_image_space(40, 40, 1), 2), 4), {}),
    "channels last": ("CnnPolicy", lambda: make_random_envs(make_image_space(36, 36, 3)), {}),
    "dict": ("MultiInputPolicy", lambda: make_random_envs(MIXED, 2), {}),
    "discrete": ("MlpPolicy", lambda: make_random_envs(spaces.Discrete(5), 2), {}),
    "multi-discrete": ("MlpPolicy", lambda: make_random_envs(spaces.MultiDiscrete([3, 4])), {}),
    "multi-binary": ("MlpPolicy", lambda: make_random_envs(spaces.MultiBinary([2, 3])), {}),
    "doubles": ("MlpPolicy", lambda: make_random_envs(spaces.Box(0, 1, (3,), np.float64)), {}),
    "batch norm": (
        "MlpPolicy",
        make_cartpole_env,
        {"policy_kwargs": {"features_extractor_class": RegularizedExtractor}},
    ),
    "optimizer": ("MlpPolicy", make_cartpole_env, {"policy_kwargs": {"optimizer_class": th.optim.SGD, "net_arch": []}}),
    "less memory": (
        "MlpPolicy",
        make_cartpole_env,
        {"optimize_memory_usage": True, "replay_buffer_kwargs": NO_TIMEOUTS},
    ),
    "sb3's buffer": ("MlpPolicy", make_cartpole_env, {"replay_buffer_class": ReplayBuffer}),
    "her": (
        "MultiInputPolicy",
        lambda: make_vec_env(lambda: BitFlippingEnv(4)),
        {"replay_buffer_class": HerReplayBuffer},
    ),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_learn_save_load_and_resume(algorithm, script):
    policy, make_envs, kwargs = SCRIPTS[script]
    with closing(make_envs()) as envs, closing(make_envs()) as other_envs:
        model = algorithm(policy, envs, **SMALL | kwargs)
        start = flatten_parameters(model)
        model.learn(100)
        assert not th.equal(flatten_parameters(model), start)
        model.save("model")
        model.save_replay_buffer("replay")
        model.policy.save("policy")

        observations = model.env.reset()
        loaded = algorithm.load("model", other_envs, device="cpu", custom_objects={"learning_rate": 0.01})
        expected = model.predict(observations, deterministic=True)[0]
        for copy in (loaded, type(model.policy).load("policy")):
            np.testing.assert_equal(copy.predict(observations, deterministic=True)[0], expected)
        assert th.equal(flatten_parameters(loaded), flatten_parameters(model))
        assert expected.shape == (envs.num_envs,)

        loaded.load_replay_buffer("replay")
        assert loaded.replay_buffer.size() == model.replay_buffer.size()
        loaded.learn(40, reset_num_timesteps=False)
        assert loaded._n_updates > model._n_updates
        assert loaded.policy.optimizer.param_groups[0]["lr"] == 0.01


def test_parameters_move_between_models_and_load_needs_no_env(algorithm):
    model, other = (
        algorithm("MlpPolicy", make_cartpole_env(), **SMALL).learn(100),
        algorithm("MlpPolicy", make_cartpole_env(2), **SMALL).learn(60),
    )
    model.save("model")
    other.set_parameters(model.get_parameters())
    assert th.equal(flatten_parameters(other), flatten_parameters(model))
    action, state = algorithm.load("model").predict(np.zeros(4))
    assert (action.shape, state) == ((), None)
    assert algorithm.load("model", make_cartpole_env(3)).learn(60).n_envs == 3


def test_callbacks_and_tensorboard(algorithm):
    stop = callbacks.StopTrainingOnMaxEpisodes(8)
    evaluation = callbacks.EvalCallback(make_cartpole_env(), eval_freq=30, best_model_save_path="best", verbose=0)
    model = algorithm("MlpPolicy", make_cartpole_env(), tensorboard_log="board", **SMALL)
    model.learn(10_000, [stop, evaluation, callbacks.CheckpointCallback(50, "saved", save_replay_buffer=True)])
    assert stop.n_episodes == 8
    assert stop.n_calls == model.num_timesteps < 10_000
    assert algorithm.load("best/best_model.zip").num_timesteps % 30 == 0
    assert Path("saved/rl_model_replay_buffer_50_steps.pkl").exists()
    assert list(Path("board").glob(f"{algorithm.__name__}_1/events*"))


@pytest.mark.parametrize(("train_freq", "gradient_steps"), [(1, 1), (4, 3), (3, -1)])
def test_overlapped_updates_are_as_many_as_sb3s(train_freq, gradient_steps):
    kwargs = SMALL | {"train_freq": train_freq, "gradient_steps": gradient_steps}
    counts = []
    for algorithm in (DQN, DuelingDoubleDQN):
        callback = callbacks.StopTrainingOnMaxEpisodes(10**6)
        with closing(make_cartpole_env(2, vec_env_cls=ThreadedVecEnv)) as envs:
            model = algorithm("MlpPolicy", envs, **kwargs).learn(150, callback)
        counts.append((model._n_updates, model.num_timesteps, callback.n_calls))
    assert counts[0] == counts[1]


def test_dropout_and_batch_norm_are_on_only_for_the_learning_pass():
    model = DuelingDoubleDQN(
        "MlpPolicy", make_cartpole_env(), policy_kwargs={"features_extractor_class": RegularizedExtractor}, **SMALL
    )
    model.learn(100)
    online, target = (network.features_extractor.layers[1] for network in (model.q_net, model.q_net_target))
    assert online.num_batches_tracked == model._n_updates > 0
    assert target.num_batches_tracked == 0
    assert target.running_mean.any()
    assert (model.q_values(np.ones(4)) == model.q_values(np.ones(4))).all()


def test_rewards_are_normalized_one_by_one():
    envs = VecNormalize(make_cartpole_env(), clip_reward=0.01)
    model = DuelingDoubleDQN("MlpPolicy", envs, n_steps=3, gamma=1.0, truncate_returns=False, **SMALL).learn(60)
    assert model.replay_buffer.sample(100, envs).rewards.max().item() == pytest.approx(0.03)


@pytest.mark.parametrize("algorithm", [DQN, DuelingDoubleDQN])
def test_deep_copy_learns_independently(algorithm):
    model = algorithm("MlpPolicy", make_cartpole_env(), **SMALL).learn(60)
    before = flatten_parameters(model)
    model_copy = deepcopy(model).learn(60, reset_num_timesteps=False)
    assert th.equal(flatten_parameters(model), before)
    assert not th.equal(flatten_parameters(model_copy), before)


def test_arguments_are_sb3s_in_sb3s_order():
    upstream = list(inspect.signature(DQN).parameters)
    assert list(inspect.signature(DuelingDoubleDQN).parameters)[: len(upstream)] == upstream


def test_q_values_batch_as_predict_does():
    model = DuelingDoubleDQN("CnnPolicy", RandomObservationEnv(make_image_space(40, 44, 3)))
    image = make_image_space(40, 44, 3).sample()
    one, several = model.q_values(image), model.q_values(np.stack([image.transpose(2, 0, 1)] * 2))
    assert (one.shape, several.shape) == ((3,), (2, 3))
    np.testing.assert_allclose(several[0], one, atol=1e-6)
    assert model.predict(image, deterministic=True)[0] == one.argmax()


def test_custom_sb3_policy_and_sb3_saved_model():
    class AlwaysLeft(DQNPolicy):
        def _predict(self, obs, deterministic=True):
            return th.zeros(len(obs), dtype=th.long)

    with pytest.raises(ValueError, match="dueling=False"):
        DuelingDoubleDQN(AlwaysLeft, make_cartpole_env())
    model = DuelingDoubleDQN(AlwaysLeft, make_cartpole_env(), dueling=False, **SMALL).learn(100)
    assert not model.predict(np.random.randn(50, 4), deterministic=True)[0].any()
    (upstream := DQN("MlpPolicy", make_cartpole_env(), **SMALL).learn(60)).save("upstream")
    assert th.equal(flatten_parameters(DuelingDoubleDQN.load("upstream", dueling=False)), flatten_parameters(upstream))


def test_buffer_settings_follow_the_model_through_load():
    kwargs = {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0.9}}
    DuelingDoubleDQN("MlpPolicy", make_cartpole_env(), n_steps=2, **kwargs).save("model")
    buffer = DuelingDoubleDQN.load("model", gamma=0.5, n_steps=7).replay_buffer
    assert (buffer.alpha, buffer.gamma, buffer.n_steps) == (0.9, 0.5, 7)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(lambda: make_cartpole_env(2), "n_envs is 2, not 1"), (lambda: gym.make("Acrobot-v1"), "observation_space")],
)
def test_incompatible_buffer_raises(other, cause):
    DuelingDoubleDQN("MlpPolicy", other()).learn(20).save_replay_buffer("replay")
    model = DuelingDoubleDQN("MlpPolicy", make_cartpole_env()).learn(8)
    with pytest.raises(ValueError, match=cause):
        model.load_replay_buffer("replay")
    assert model.replay_buffer.size() == 8


@pytest.mark.parametrize(
    ("kwargs", "error_type", "message"),
    [
        ({"tau": 10000}, ValueError, "tau=1.0, target_update_interval=10000"),
        ({"per_alpha": 2}, ValueError, "per_alpha must be a number at least 0 and at most 1"),
        ({"per_beta": lambda progress: 2 - progress}, ValueError, "per_beta"),
        ({"n_steps": 0}, ValueError, "n_steps must be an integer, at least 1"),
        ({"batch_size": 0}, ValueError, "batch_size must be an integer, at least 1"),
        ({"gamma": float("nan")}, ValueError, "gamma"),
        ({"exploration_temperature": -1}, ValueError, "exploration_temperature"),
        ({"backend": "jax"}, ValueError, "backend must be one of"),
        ({"policy_kwargs": {"action_factors": (2, 2)}}, ValueError, "product is the number of actions, 2"),
        ({"duelling": True}, TypeError, "Did you mean 'dueling'"),
        ({"env": "Pendulum-v1"}, ValueError, "must be Discrete, MultiDiscrete or MultiBinary, not Box"),
        ({"env": "Blackjack-v1"}, ValueError, r"observation space Tuple\(Discrete\(32\).*FlattenObservation"),
        (
            {
                "env": RandomObservationEnv(make_image_space(4, 84, 84)),
                "policy": "CnnPolicy",
                "buffer_size": 90_000_000,
            },
            MemoryError,
            r"needs 6\d\d\.\d GB",
        ),
    ],
)
def test_invalid_argument_raises(kwargs, error_type, message):
    with pytest.raises(error_type, match=message):
        DuelingDoubleDQN(**{"policy": "MlpPolicy", "env": "CartPole-v1"} | kwargs)
