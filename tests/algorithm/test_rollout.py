"""No sample joins two episodes, and no non-finite value is stored."""

import os
import signal
from contextlib import closing, suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import doom_envs
from doom_envs.vec_env import ThreadedVecEnv
from sb3_dueling_per import DuelingDoubleDQN
from sb3_dueling_per.algorithm.exploration import ExplorationNoise
from tests.helpers import CORRIDOR, CounterEnv, flatten_parameters


def learn_again(model, make_envs):
    return model.learn(12)


def set_env(model, make_envs):
    model.set_env(make_envs())
    return model.learn(12, reset_num_timesteps=False)


def set_env_without_reset(model, make_envs):
    (other := make_envs()).reset()
    model.set_env(other, force_reset=False)
    return model.learn(12, reset_num_timesteps=False)


def reload_model(model, make_envs):
    model.save("model")
    model.save_replay_buffer("replay")
    model = DuelingDoubleDQN.load("model", make_envs())
    model.load_replay_buffer("replay")
    return model.learn(12, reset_num_timesteps=False)


def resume_checkpoint(model, make_envs):
    model.save_checkpoint("run")
    return DuelingDoubleDQN.load_checkpoint("run", make_envs()).learn(12)


def stop_by_callback(model, make_envs):
    model.learn(12, lambda *_: False, reset_num_timesteps=False)
    return model.learn(12, reset_num_timesteps=False)


def raise_interrupt(model, make_envs):
    with suppress(KeyboardInterrupt):
        model.learn(12, lambda *_: signal.default_int_handler(0, None), reset_num_timesteps=False)
    return model.learn(12, reset_num_timesteps=False)


def evaluate_between(model, make_envs):
    model.env.reset()
    return model.learn(12, reset_num_timesteps=False)


def evaluate_during(model, make_envs):
    def reset_env(*_):
        return model.num_timesteps != 13 or model.env.reset() is not None

    return model.learn(12, reset_env, reset_num_timesteps=False)


DISCONTINUITIES = [learn_again, set_env, set_env_without_reset, reload_model, resume_checkpoint]
DISCONTINUITIES += [stop_by_callback, raise_interrupt]
DISCONTINUITIES += [evaluate_between, evaluate_during]


@pytest.mark.parametrize("vec_env", [DummyVecEnv, ThreadedVecEnv])
@pytest.mark.parametrize("constant_observation", [False, True])
@pytest.mark.parametrize("resume_training", DISCONTINUITIES)
def test_n_step_return_stops_at_discontinuity(resume_training, constant_observation, vec_env):
    def make_envs():
        return vec_env([lambda: CounterEnv(constant_observation)])

    settings = {"n_steps": 5, "gamma": 1.0, "learning_starts": 999, "train_freq": 1}
    model = resume_training(DuelingDoubleDQN("MlpPolicy", make_envs(), **settings).learn(12), make_envs)
    batch = model.replay_buffer.sample(500)
    returns = dict(zip(batch.indices.tolist(), batch.rewards.ravel().tolist(), strict=True))
    before = 13 if resume_training is evaluate_during else 12
    assert [returns[i] for i in range(before - 6, before)] == [5, 5, 4, 3, 2, 1]
    assert returns[15] == 5
    assert not batch.dones.any()
    if not constant_observation:
        change = batch.next_observations - batch.observations
        assert not change[:, 0].any()
        assert th.equal(change[:, 1], batch.rewards[:, 0])


def test_n_step_return_spans_contiguous_learn_calls():
    model = (
        DuelingDoubleDQN("MlpPolicy", CounterEnv(), n_steps=5, gamma=1.0, train_freq=4)
        .learn(12)
        .learn(12, reset_num_timesteps=False)
    )
    batch = model.replay_buffer.sample(200)
    assert (batch.rewards[batch.indices < 20] == 5).all()


def test_model_loaded_without_buffer_refills_it_first():
    (model := DuelingDoubleDQN("MlpPolicy", CounterEnv(), learning_starts=40, train_freq=1).learn(60)).save("model")
    loaded = DuelingDoubleDQN.load("model", CounterEnv()).learn(49, reset_num_timesteps=False)
    assert loaded._n_updates == model._n_updates + 10


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("use_vec_normalize", [False, True])
@pytest.mark.parametrize("part", ["reward", "observation"])
def test_non_finite_value_is_not_stored(part, value, use_vec_normalize):
    counter = CounterEnv()
    env = gym.wrappers.TransformReward(counter, lambda r: value if part == "reward" and counter.time > 30 else r)
    env = gym.wrappers.TransformObservation(
        env, lambda o: o * value if part != "reward" and counter.time > 30 else o, None
    )
    envs = VecNormalize(DummyVecEnv([CounterEnv, lambda: env]))
    model = DuelingDoubleDQN("MlpPolicy", envs if use_vec_normalize else envs.venv, learning_starts=10, seed=0)
    with pytest.raises(FloatingPointError, match=f"{part} of env 1"):
        model.learn(200)
    assert flatten_parameters(model).isfinite().all()
    assert all(buffer.isfinite().all() for buffer in model.policy.buffers())
    assert model.replay_buffer.size() == 30
    assert np.isfinite([*envs.obs_rms.var, envs.ret_rms.var, *envs.returns]).all()
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 40


def test_step_of_failed_engine_is_never_sampled():
    with closing(doom_envs.make_vec_env(CORRIDOR, 2)) as envs:

        def kill_engine(*_):
            if model.num_timesteps == 6:
                os.kill(envs.envs[1].unwrapped.engine.process.pid, signal.SIGKILL)
            return True

        model = DuelingDoubleDQN("CnnPolicy", envs, train_freq=1, seed=0)
        model.learn(16, kill_engine)
    assert set(range(16)) - set(model.replay_buffer.sample(200).indices) == {7}


def test_overlapped_run_is_deterministic():
    def train_parameters(seed):
        with closing(doom_envs.make_vec_env(CORRIDOR, 4)) as envs:
            return flatten_parameters(
                DuelingDoubleDQN("CnnPolicy", envs, train_freq=1, batch_size=16, seed=seed).learn(500)
            )

    assert th.equal(train_parameters(1), train_parameters(1))
    assert not th.equal(train_parameters(1), train_parameters(2))


def test_updates_run_while_the_envs_step():
    class RecordingVecEnv(ThreadedVecEnv):
        during = 0

        def step_async(self, actions):
            self.before = model._n_updates
            super().step_async(actions)

        def step_wait(self):
            self.during += model._n_updates - self.before
            return super().step_wait()

    model = DuelingDoubleDQN("MlpPolicy", envs := RecordingVecEnv([CounterEnv] * 2), learning_starts=0, train_freq=1)
    model.learn(40)
    assert (envs.during, model._n_updates) == (19, 20)


@pytest.mark.parametrize("use_custom_predict", [False, True])
def test_n_step_return_stops_before_non_greedy_action(use_custom_predict):
    kwargs = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5, "learning_rate": 0.0, "learning_starts": 0}
    model = DuelingDoubleDQN("MlpPolicy", CounterEnv(constant_observation=True), n_steps=4, gamma=1.0, seed=0, **kwargs)
    model.q_net.q_net[-2].bias.data[1] = 1  # action 0 is greedy
    if use_custom_predict:
        model.predict = partial(model.predict)
    actions = model.learn(100).replay_buffer.actions[:100].ravel().tolist()
    batch = model.replay_buffer.sample(300)
    expected = [1 + [*actions[index + 1 : index + 4], 1].index(1) for index in batch.indices]
    assert batch.rewards.ravel().tolist() == expected
    assert set(expected) == {1, 2, 3, 4}


def test_random_action_durations_follow_power_law():
    np.random.seed(0)
    noise, dones = ExplorationNoise((200, 2), max_duration=4), np.zeros(200, bool)
    samples = np.array([noise.sample_uniforms(0.3, dones).copy() for _ in range(500)])
    is_random = samples[..., 0] < 0.3
    durations = np.unique(samples[..., 1][is_random], return_counts=True)[1]
    assert len(durations) / (len(durations) + (~is_random).sum()) == pytest.approx(0.3, abs=0.01)
    assert np.bincount(durations)[1:] / len(durations) == pytest.approx(np.array([144, 36, 16, 9]) / 205, abs=0.01)
    assert (noise.sample_uniforms(0.3, ~dones)[:, 1] != samples[-1, :, 1]).all()
