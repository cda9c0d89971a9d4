import os
import signal
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from doom_envs.vector_env import DoomVectorEnv
from tests.helpers import CORRIDOR


def assert_equal(actual, expected):
    """Like `np.testing.assert_equal`, but it also descends into object arrays and compares dtypes."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_equal(actual[key], expected[key])
    elif isinstance(expected, tuple) or getattr(expected, "dtype", None) == np.object_:
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("mode", "kwargs"),
    [
        (AutoresetMode.NEXT_STEP, {}),
        (AutoresetMode.SAME_STEP, {"depth": True, "game_variables": ["HEALTH"], "actions": "multi_discrete"}),
        (AutoresetMode.DISABLED, {}),
    ],
)
def test_results_match_sync_vector_env(mode, kwargs):
    kwargs = kwargs | {"max_episode_steps": 12, "frame_skip": 8}
    with (
        closing(gym.make_vec(CORRIDOR, 2, autoreset_mode=mode, **kwargs)) as envs,
        closing(gym.make_vec(CORRIDOR, 2, "sync", {"autoreset_mode": mode}, **kwargs)) as reference,
    ):
        assert (type(envs), type(reference)) == (DoomVectorEnv, gym.vector.SyncVectorEnv)
        assert envs.metadata == reference.metadata
        assert_equal(envs.reset(seed=3), reference.reset(seed=3))
        envs.action_space.seed(0)
        results = []
        for step in range(60):
            if step == 45:
                for vector_env in (envs, reference):
                    vector_env.set_attr("skill", [1, 2])
            actions = envs.action_space.sample()
            results.append((envs.step(actions), reference.step(actions)))
            if mode == AutoresetMode.DISABLED and (mask := results[-1][0][2] | results[-1][0][3]).any():
                assert_equal(envs.reset(options={"reset_mask": mask}), reference.reset(options={"reset_mask": mask}))
        assert [env.unwrapped.engine.skill for env in envs.envs] == [1, 2]
    for actual, expected in results:  # compared at the end, so that a reused array would show
        assert_equal(actual, expected)
    assert any(actual[2].any() for actual, _ in results)
    assert any((actual[3] & ~actual[2]).any() for actual, _ in results)


def test_engine_failure_truncates_one_env_and_close_ends_threads():
    original_threads = set(threading.enumerate())
    with closing(gym.make_vec(CORRIDOR, 2)) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="each of the 2 envs"):
            envs.step([0])
        os.kill(envs.envs[1].engine.process.pid, signal.SIGKILL)
        *_, truncations, infos = envs.step([0, 0])
        assert truncations.tolist() == infos["discard_transition"].tolist() == [False, True]
        assert not envs.step([0, 0])[3].any()
    assert {thread.name for thread in set(threading.enumerate()) - original_threads} <= {"doom_envs-watchdog"}
    with pytest.raises(ValueError, match="num_envs"):
        gym.make_vec(CORRIDOR, 0)
