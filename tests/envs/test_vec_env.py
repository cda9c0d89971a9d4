import os
import pickle
import runpy
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import InvalidAction
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import doom_envs
from tests.helpers import CORRIDOR, ROOT, wait_until

make_env = partial(gym.make, f"doom_envs:{CORRIDOR}")


def test_same_episodes_as_single_envs_with_monitor_statistics():
    original_cores = os.sched_getaffinity(0)
    with (
        closing(doom_envs.make_vec_env(CORRIDOR, 3, seed=7)) as threaded,
        closing(DummyVecEnv([make_env] * 3)) as serial,
    ):
        serial.seed(7)
        assert (threaded.reset() == serial.reset()).all()
        returns, episodes = np.zeros(3), 0
        for actions in np.random.default_rng(0).integers(30, size=(60, 3)):
            actual, expected = threaded.step(actions), serial.step(actions)
            np.testing.assert_equal(actual[:3], expected[:3])
            returns += actual[1]
            for index in np.flatnonzero(actual[2]):
                assert actual[3][index].pop("episode")["r"] == pytest.approx(returns[index], abs=1e-3)
                returns[index], episodes = 0, episodes + 1
            np.testing.assert_equal(actual[3], expected[3])
    assert episodes > 3
    assert os.sched_getaffinity(0) == original_cores


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="no worker thread on one core")
def test_engines_run_before_step_wait():
    with closing(doom_envs.make_vec_env(CORRIDOR, 3)) as envs:
        envs.reset()
        envs.step_async(np.zeros(3, int))
        wait_until(lambda: envs.env_method("get_total_steps") == [1, 1, 1], 10)
        envs.step_wait()


def test_invalid_arguments_raise_and_envs_remain_usable():
    with pytest.raises(ValueError, match=r"the ids are .*DeadlyCorridor-v0"):
        doom_envs.make_vec_env("Corridor-v0")
    with pytest.raises(ValueError, match="n_envs"):
        doom_envs.make_vec_env(CORRIDOR, 0)
    with closing(doom_envs.make_vec_env(CORRIDOR, 2)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="each of the 2 envs"):
            envs.step(np.zeros(3, int))
        with pytest.raises(InvalidAction):
            envs.step(np.array([99, 0]))
        envs.reset()
        assert len(envs.step(np.zeros(2, int))[0]) == 2


def test_set_attr_and_set_options_reach_envs_through_wrappers():
    with closing(doom_envs.make_vec_env(CORRIDOR, 2, actions="multi_discrete", labels=True)) as envs:

        def get_engine_skills():
            return [engine.skill for engine in envs.get_attr("engine")]

        envs.set_options({"skill": 3})
        envs.reset()
        envs.set_attr("skill", 1, indices=1)
        assert (envs.get_attr("skill"), get_engine_skills()) == ([3, 1], [3, 3])
        while not (result := envs.step(np.array([[0, 0, 0], [1, 0, 0]])))[2][1]:
            pass
        assert get_engine_skills() == [3, 1]
        assert result[3][1]["terminal_observation"] in envs.observation_space
        with pytest.raises(ValueError, match="skill must be an integer"):
            envs.set_attr("skill", 9)


def test_running_vec_env_pickles():
    with closing(doom_envs.make_vec_env(CORRIDOR, 2, frame_stack=3)) as envs:
        envs.reset()
        with closing(pickle.loads(pickle.dumps(envs))) as copy:
            assert copy.reset().shape == (2, 3, 36, 80)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_other_vector_envs_in_child_processes(method):
    with make_env() as env:
        env.reset(seed=0)  # a forked child must not affect this engine
        expected = env.step(6)[0]
        if method == "fork":  # with forkserver, the child would import torch
            with closing(SubprocVecEnv([make_env], method)) as envs:
                envs.seed(0)
                envs.reset()
                assert (envs.step([6])[0] == expected).all()
        with closing(gym.vector.AsyncVectorEnv([make_env], context=method)) as envs:
            envs.reset(seed=0)
            assert (envs.step([6])[0] == expected).all()
        assert "discard_transition" not in env.step(6)[4]


def test_curriculum_example_raises_skill_after_successes():
    class RunningDQN(DQN):
        """Always moves forward, which often wins at skill 1."""

        def _sample_action(self, *_):
            return np.array([6]), np.array([6])

    curriculum = runpy.run_path(str(ROOT / "examples/curriculum.py"))["SkillCurriculum"](0.5, episode_count=2)
    with closing(doom_envs.make_vec_env(CORRIDOR, skill=1)) as envs:
        model = RunningDQN("MlpPolicy", envs, buffer_size=10, learning_starts=1000, seed=0).learn(300, curriculum)
        assert envs.get_attr("engine")[0].skill == 1 + sum(model.ep_success_buffer) > 1
