import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import InvalidAction

from tests.envs.helpers import find_action, run_episode
from tests.helpers import CORRIDOR


def test_combined_and_single_action_sets():
    combined, single = (gym.make(CORRIDOR, actions=kind).get_action_meanings() for kind in ("combined", "single"))
    assert (len(set(combined)), combined[0], combined[6]) == (30, "NOOP", "MOVE_FORWARD")
    assert len(single) == 7
    assert set(single) < set(combined)


def test_listed_actions_match_combined():
    names = ["NOOP", "MOVE_FORWARD + ATTACK", "TURN_LEFT"]
    with gym.make(CORRIDOR, actions=names) as env, gym.make(CORRIDOR) as combined:
        assert (env.action_space.n, env.metadata["action_factors"]) == (3, (3,))
        assert env.metadata["signature"]["actions"] == ["NOOP", "ATTACK+MOVE_FORWARD", "TURN_LEFT"]
        for index, name in enumerate(["NOOP", "MOVE_FORWARD+ATTACK", "TURN_LEFT"]):
            assert run_episode(env, 0, index, 5) == run_episode(combined, 0, find_action(combined, name), 5)


def test_multi_discrete_matches_combined():
    with gym.make(CORRIDOR) as combined, gym.make(CORRIDOR, actions="multi_discrete") as env:
        assert env.action_space == gym.spaces.MultiDiscrete([5, 3, 2])
        assert env.get_action_meanings()[1:] == [["NOOP", "TURN_LEFT", "TURN_RIGHT"], ["NOOP", "ATTACK"]]
        for index in (7, 16, 27):
            action = np.array(np.unravel_index(index, env.action_space.nvec))
            assert run_episode(env, 0, action, 5) == run_episode(combined, 0, index, 5)
        for action in (0, [], [0, 0], [0, 0, 0, 0], [5, 0, 0], [0, -1, 0], [0.5, 0, 0]):
            with pytest.raises(InvalidAction, match=r"3 integers from 0 to below \(5, 3, 2\)"):
                env.step(action)


def test_default_is_multi_discrete_above_action_limit():
    env = gym.make("DoomDeathmatch-v0")
    assert env.action_space.nvec.tolist() == [5, 3, 9, 2, 2, 2, 5, 5, 5]
    assert env.metadata["signature"]["actions"] == "multi_discrete"
    assert gym.make("DoomDeathmatch-v0", actions="single").action_space.n == 17 + 3 * 4
    with pytest.raises(ValueError, match=r"3,840,000 actions.*multi_discrete"):
        gym.make("DoomDeathmatch-v0", actions="combined")


def test_buttons_select_from_config():
    with gym.make(CORRIDOR, buttons=["ATTACK", "MOVE_FORWARD"]) as env, gym.make(CORRIDOR) as full:
        assert env.get_action_meanings() == ["NOOP", "ATTACK", "MOVE_FORWARD", "MOVE_FORWARD+ATTACK"]
        assert run_episode(env, 0, 3) == run_episode(full, 0, find_action(full, "MOVE_FORWARD+ATTACK"))
    assert gym.make(CORRIDOR, buttons=("MOVE_FORWARD", "ATTACK")).metadata == env.metadata


def test_delta_buttons_have_discrete_steps(register_config):
    env_id = register_config("available_buttons = { ATTACK TURN_LEFT_RIGHT_DELTA MOVE_FORWARD_BACKWARD_DELTA }")
    with gym.make(env_id, game_variables=["ANGLE", "VELOCITY_X", "VELOCITY_Y"]) as env:
        assert env.metadata["action_factors"] == (2, 5, 5)

        def measure_step(meaning):
            env.reset(seed=0)
            for _ in range(2):  # the player cannot move during the first tics of a map
                start_angle = env.step(0)[0]["game_variables"][0]
            angle, *velocity = env.step(find_action(env, meaning))[0]["game_variables"]
            return (start_angle - angle + 180) % 360 - 180, np.hypot(*velocity)

        for degrees in (-6, -1, 1, 6):
            assert measure_step(f"ATTACK+TURN_LEFT_RIGHT_DELTA={degrees}") == pytest.approx((4 * degrees, 0), abs=0.1)
        walking, running = (measure_step(f"MOVE_FORWARD_BACKWARD_DELTA={speed}")[1] for speed in (25, 50))
        assert running == pytest.approx(2 * walking, rel=0.01)
        assert walking > 1
