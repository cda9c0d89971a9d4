"""Action masks, and action spaces other than `Discrete(n)`."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from doom_envs.vec_env import ThreadedVecEnv
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from tests.helpers import VECTOR, RandomObservationEnv

ALGORITHMS = [DuelingDoubleDQN, DuelingDoubleQRDQN]
SMALL = {"policy_kwargs": {"net_arch": [32]}, "learning_starts": 20, "batch_size": 16, "seed": 0}


def make_masked_env(source="method", max_episode_steps=3):
    class MaskedEnv(gym.Env):
        """Observes the step index t. Actions t and t + 1, modulo 5, are valid, and any other raises."""

        observation_space, action_space = spaces.Box(0, 99, (1,), np.float32), spaces.Discrete(5)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), self.get_info()

        def step(self, action):
            assert self.get_mask()[action]
            self.time += 1
            return np.float32([self.time]), 1.0, False, False, self.get_info()

        def get_mask(self):
            return np.roll(np.int8([1, 1, 0, 0, 0]), self.time)

        def get_info(self):
            return {"action_mask": self.get_mask()} if source == "info" else {}

    if source == "method":
        MaskedEnv.action_masks = MaskedEnv.get_mask
    return gym.wrappers.TimeLimit(MaskedEnv(), max_episode_steps)


class BanditEnv(gym.Env):
    """Episodes of one step, whose reward is `compute_reward(action)`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, compute_reward):
        self.action_space, self.compute_reward = action_space, compute_reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(self.compute_reward(action)), True, False, {}


def check_sampled_masks(model):
    batch = model.replay_buffer.sample_arrays(300)
    for masks, times in ((batch.action_masks, batch.observations), (batch.next_action_masks, batch.next_observations)):
        np.testing.assert_array_equal(masks, (np.arange(5) - times) % 5 < 2)
    return batch


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, ThreadedVecEnv])
@pytest.mark.parametrize("source", ["method", "info"])
def test_masks_apply_to_every_action_and_to_truncated_returns(algorithm, vec_env_class, source):
    with closing(make_vec_env(lambda: make_masked_env(source), 2, vec_env_cls=vec_env_class)) as envs:
        model = algorithm("MlpPolicy", envs, use_action_masks=True, n_steps=2, exploration_temperature=1.0, **SMALL)
        model.learn(200, lambda *_: model.num_timesteps != 100 or envs.reset() is not None)
    assert set(check_sampled_masks(model).next_observations.ravel()) == {1, 2, 3}
    assert set(model.replay_buffer.actions.ravel()) == {0, 1, 2, 3}


def test_truncated_step_without_mask_is_not_sampled():
    with closing(SubprocVecEnv([make_masked_env], start_method="fork")) as envs:
        model = DuelingDoubleDQN("MlpPolicy", envs, use_action_masks=True, **SMALL).learn(60)
    assert set(check_sampled_masks(model).next_observations.ravel()) == {1, 2}


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_target_and_gap_ignore_invalid_actions(backend):
    kwargs = {"n_steps": 1, "gamma": 1.0, "advantage_learning": 0.5, "normalize_rewards": False, "dueling": False}
    env, policy_kwargs = make_masked_env(max_episode_steps=1), {"net_arch": []}
    model = DuelingDoubleDQN(
        "MlpPolicy", env, use_action_masks=True, policy_kwargs=policy_kwargs, backend=backend, **kwargs
    )
    for network in (model.q_net, model.q_net_target):
        network.q_net[0].load_state_dict({"weight": th.zeros(5, 1), "bias": th.tensor([1, 1, 2, 50, 50])})
    model.learn(10).train(1, 8)
    assert model.logger.name_to_value["train/td_error"] == 1 + 2 - 1


def test_sb3_contrib_evaluation_and_checkpoint_use_masks():
    callback = MaskableEvalCallback(make_vec_env(make_masked_env), eval_freq=30, n_eval_episodes=2, verbose=0)
    DuelingDoubleDQN("MlpPolicy", make_masked_env(), use_action_masks=True, **SMALL).learn(
        40, callback
    ).save_checkpoint("run")
    assert callback.last_mean_reward == 3
    model = DuelingDoubleDQN.load_checkpoint("run", make_masked_env()).learn(20)
    check_sampled_masks(model)
    assert model.predict(np.float32([0]), action_masks=[0, 0, 0, 1, 0])[0] == 3
    assert np.isfinite(model.q_values(np.float32([0]), np.arange(5) < 2)).tolist() == [True] * 2 + [False] * 3


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (None, "pass action_masks"),
        ([[1] * 5, [0] * 5], "env 1 has no valid action"),
        ([[1] * 5, [1] * 4], r"env 1 has shape \(4,\)"),
        ([1] * 5, "1 rows, but there are 2 observations"),
    ],
)
def test_invalid_masks_raise(masks, message):
    model = DuelingDoubleDQN("MlpPolicy", make_masked_env(), use_action_masks=True)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros((2, 1)), action_masks=masks)


def test_missing_mask_source_raises():
    model = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", use_action_masks=True)
    with pytest.raises(ValueError, match=r"env 0 has no action_masks\(\) method"):
        model.learn(1)
    with pytest.raises(ValueError, match="pass action_masks"):
        model.policy.predict(np.zeros(4))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("space", "optimal_action"),
    [
        (spaces.Discrete(4, start=-2), -1),
        (spaces.MultiDiscrete([[2, 3], [2, 2]], start=[[1, -1], [0, 5]]), [[2, -1], [1, 5]]),
        (spaces.MultiDiscrete([3] * 6), [2, 0, 1, 1, 0, 2]),
        (spaces.MultiBinary(3), [1, 0, 1]),
    ],
    ids=["offset", "joint", "branched", "binary"],
)
def test_optimal_action_is_learned_and_saved(algorithm, space, optimal_action):
    env = BanditEnv(space, lambda action: np.sum(action == np.array(optimal_action)))
    algorithm("MlpPolicy", env, **SMALL).learn(500).save("model")
    model = algorithm.load("model")
    for predictor in (model, model.policy):
        assert predictor.predict(0, deterministic=True)[0].tolist() == optimal_action
    assert model.predict(np.zeros(3, int), deterministic=True)[0].tolist() == [optimal_action] * 3
    actions, q_values = model.policy.compute_actions_and_q_values(th.zeros(1, device=model.device))
    assert actions.tolist() == [optimal_action]
    np.testing.assert_allclose(q_values.numpy(force=True)[0], model.q_values(0), atol=1e-4)


@pytest.mark.parametrize(("joint_actions", "is_optimal"), [(None, True), (False, False)])
def test_joint_term_solves_coordination_game(joint_actions, is_optimal):
    rewards = np.array([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])  # Son et al. 2019
    env = BanditEnv(spaces.MultiDiscrete([3, 3]), lambda action: rewards[*action])
    kwargs = SMALL | {"policy_kwargs": {"net_arch": [32], "joint_actions": joint_actions}, "exploration_final_eps": 1}
    model = DuelingDoubleDQN("MlpPolicy", env, learning_rate=5e-3, **kwargs).learn(600)
    assert (model.predict(0, deterministic=True)[0].tolist() == [0, 0]) == is_optimal
    assert np.allclose(model.q_values(0), [8, 0, 0, 8, 0, 0], atol=1) == is_optimal


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([10] * 10), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(2)]
)
def test_masks_of_choices_apply_to_each_dimension(space):
    model = DuelingDoubleDQN("MlpPolicy", RandomObservationEnv(VECTOR, space), use_action_masks=True, **SMALL).learn(60)
    batch = model.replay_buffer.sample_arrays(100)
    assert np.take_along_axis(batch.action_masks, batch.actions + model.action_layout.choice_offsets[:-1], 1).all()
    assert model.q_net.q_net[-2].out_features <= 101
