import json
import os
import pickle
import warnings
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from vizdoom import GameVariable

import doom_envs
from doom_envs.env import KEYWORDS
from doom_envs.rewards import Shaping, Status
from doom_envs.scenarios import SCENARIOS
from tests.envs.helpers import find_action, run_episode
from tests.helpers import CORRIDOR, run_python_checked

ALL_PARTS = {"screen": "rgb", "depth": True, "labels": True, "game_variables": ["HEALTH"], "actions": "multi_discrete"}


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [*((env_id, {}) for env_id in SCENARIOS), (CORRIDOR, ALL_PARTS)],
    ids=lambda value: str(value)[:25],
)
def test_seed_determines_episode_and_env_checkers_pass(env_id, kwargs):
    with gym.make(env_id, **kwargs) as env, warnings.catch_warnings(action="error"):
        expected = run_episode(env, 1, max_steps=50)  # on a new engine
        assert run_episode(env, 2, max_steps=100)[: len(expected)] != expected
        assert run_episode(env, 1, max_steps=50) == expected
        check_env(env, skip_render_check=env_id != "DoomBasic-v0", skip_close_check=True)
        sb3_check_env(env)
    assert expected[-1][4].keys() == {"score", "kills", "health", "armor", "ammo", "position", "is_success"}


def test_terminal_step_counts_only_executed_tics():
    """Holding one action gives the same game under any `frame_skip`, and each tic costs the same."""
    with gym.make(CORRIDOR, frame_skip=1) as reference, gym.make(CORRIDOR, frame_skip=7) as env:
        outcomes = set()
        for seed, skill in [(1, 1), (2, 1), (3, 1), (1, 5), (2, 5)]:
            reference.skill = env.skill = skill
            expected, actual = (run_episode(one, seed, find_action(env, "MOVE_FORWARD")) for one in (reference, env))
            assert env.unwrapped._status.tics == len(expected) - 1
            assert actual[-1][2:] == expected[-1][2:]
            assert actual[-1][2:4] == (True, False)
            info = actual[-1][4]
            assert info["is_success"] == (2250 < info["score"] < 2320) == (info["health"] > 0)
            if (len(expected) - 1) % 7:
                outcomes.add(info["is_success"])
    assert outcomes == {True, False}  # both a death and the map's exit came in the middle of a step


def test_time_limit_truncates_with_rendered_frame():
    with gym.make("PredictPosition-v0", frame_skip=7) as env:
        steps = run_episode(env, 0, find_action(env, "TURN_LEFT"))
    observation = np.frombuffer(steps[-1][0], np.uint8).reshape(env.observation_space.shape)
    assert steps[-1][2:4] == (False, True)
    assert len(steps) - 1 == 43  # 300 tics, of which the last step has 6
    assert steps[-1][4]["score"] == pytest.approx(-0.3)
    assert observation[-1].std() > 0
    assert (observation[-1] != observation[-2]).any()


def test_success_rate_counts_episodes_truncated_by_wrapper():
    with closing(doom_envs.make_vec_env(CORRIDOR, max_episode_steps=3)) as envs:
        model = DQN("MlpPolicy", envs, buffer_size=20).learn(12)
    assert list(model.ep_success_buffer) == [False] * 4


def test_shaping_changes_reward_but_not_score():
    before, after = Status(10, 1, 30, 0, 5, False, 4), Status(40, 2, -20, 0, 4, True, 8)
    assert Shaping(scale=10, kill=400, health_lost=-5, ammo_spent=-1, death=-200)(before, after) == 7.9
    assert Shaping(tic=-5)(before, before._replace(tics=before.tics + 4)) == -20
    with gym.make(CORRIDOR) as shaped, gym.make(CORRIDOR, reward="scenario") as unshaped:
        shaped_steps, unshaped_steps = run_episode(shaped, 3), run_episode(unshaped, 3)
    score = unshaped_steps[-1][4]["score"]
    assert [step[4] for step in shaped_steps] == [step[4] for step in unshaped_steps]
    assert sum(step[1] for step in unshaped_steps) == pytest.approx(score)
    assert sum(step[1] for step in shaped_steps) != pytest.approx(score)


def test_reward_dict_replaces_only_its_weights():
    with gym.make(CORRIDOR, reward={"tic": 0, "health_lost": 0, "scale": 2}) as env:
        steps = run_episode(env, 3, find_action(env, "TURN_LEFT+ATTACK"))
    info = steps[-1][4]
    assert info["kills"] > 0
    assert sum(step[1] for step in steps) == pytest.approx((info["score"] + 400 * info["kills"]) / 2)


def test_damage_weight_rewards_each_hit():
    with gym.make("DefendLine-v0", actions=["ATTACK"], reward={"damage": 100, "health_lost": 0, "scale": 1}) as env:
        for seed in (0, 1):
            damages = {round(step[1] / 100) for step in run_episode(env, seed, 0)}
            assert {0} < damages <= {0, 5, 10, 15}  # a miss, and the pistol's three values


def test_skill_changes_from_next_reset():
    expected = {}
    for skill in (3, 5):
        with gym.make(CORRIDOR, skill=skill) as env:
            expected[skill] = run_episode(env, 0, max_steps=60)
    assert expected[3] != expected[5]
    with gym.make(CORRIDOR) as env:
        assert run_episode(env, 0, max_steps=60, options={"skill": 3}) == expected[3]
        assert run_episode(env, 0, max_steps=60) == expected[3]
        env.skill = 5
        assert run_episode(env, 0, max_steps=60) == expected[5]
        assert run_episode(env, 0, max_steps=60, options={"skill": 3}) == expected[3]
        with pytest.raises(ValueError, match="Unknown option 'skil'; the options are skill"):
            env.reset(options={"skil": 2})
        with pytest.raises(ValueError, match="skill must be an integer from 1 to 5"):
            env.reset(options={"skill": 0})
        assert env.skill == 3


def test_freedoom_loads_maps_and_succeeds_at_exit():
    positions = set()
    for map_name in (None, "map02", "E1M1"):
        with gym.make("Freedoom-v0", map=map_name, actions="single") as env:
            info = env.reset(seed=0)[1]
            positions.add(info["position"])
            assert not info["is_success"]
            if map_name == "E1M1":
                for command, is_success in (("kill", False), ("special 243 0", True)):  # 243 is Exit_Normal
                    env.engine.process.game.send_game_command(command)
                    _, _, terminated, _, info = env.step(0)
                    assert (terminated, info["is_success"], info["score"]) == (True, is_success, is_success)
                    assert env.reset(seed=0)[1]["position"] in positions
    assert len(positions) == 3


@pytest.mark.parametrize("env_id", [CORRIDOR, "DoomDeathmatch-v0"])
def test_rendering_matches_episode_without_changing_it(env_id):
    with gym.make(env_id, skill=2) as plain, gym.make(env_id, render_mode="rgb_array") as env:
        expected = run_episode(plain, 4, max_steps=25)
        env.action_space.seed(4)
        env.reset(seed=4, options={"skill": 2})
        for index, step in enumerate(expected[1:-1]):
            observation = env.step(env.action_space.sample())[0]
            assert observation.tobytes() == step[0]
            if index % 3:
                frame = env.render()
                gray = (frame[96:384] @ [0.21, 0.72, 0.07]).reshape(36, 8, 80, 8).mean(axis=(1, 3))
                assert frame.shape == (480, 640, 3)
                assert np.abs(gray - observation[-1]).mean() < (4 if env_id == CORRIDOR else 8)
                variables = [GameVariable.HEALTH, GameVariable.POSITION_X, GameVariable.ANGLE, GameVariable.PITCH]
                assert env.renderer.engine.read_variables(variables) == env.engine.read_variables(variables)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"skil": 3}, "'skil'; the keywords are skill, "),
        ({"skill": 6}, "skill must be an integer from 1 to 5"),
        ({"skill": 2.5}, "skill must be an integer"),
        ({"map": "MAP99"}, "no map 'MAP99'"),
        ({"map": 1}, "map must be a name"),
        ({"reward": "raw"}, "'shaped', 'scenario'"),
        ({"reward": {"kills": 1}}, "Unknown reward weight 'kills'"),
        ({"reward": {"kill": "1"}}, "must be a finite number, not '1'"),
        ({"reward": {"scale": 0}}, "above 0"),
        ({"actions": []}, "actions must list 1 to 4,096"),
        ({"actions": ["ATTACK+JUMP"]}, r"'ATTACK\+JUMP' contains \['JUMP'\]; the valid names are MOVE_LEFT"),
        ({"actions": "all"}, "'combined', 'single'"),
        ({"buttons": ["JUMP"]}, r"buttons contains \['JUMP'\]; the valid names are MOVE_LEFT, "),
        ({"buttons": "ATTACK"}, "buttons must be a list"),
        ({"buttons": []}, "at least one"),
        ({"frame_skip": 0}, "frame_skip"),
        ({"crop": 60}, r"\(top, bottom\)"),
        ({"crop": (60, 60)}, "bottom row in crop must be an integer from 61 to 120"),
        ({"frame_size": 84}, r"\(height, width\)"),
        ({"frame_size": (20, 80)}, "height in frame_size must be an integer from 36"),
        ({"screen": "grey"}, "'gray', 'rgb'"),
        ({"depth": "False"}, "depth must be one of"),
        ({"game_variables": ["MANA"]}, r"game_variables contains \['MANA'\]"),
    ],
)
def test_invalid_kwargs_raise(kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gym.make(CORRIDOR, **kwargs)


def test_invalid_calls_raise():
    with gym.make(CORRIDOR) as env:
        with pytest.raises(ResetNeeded):
            env.step(0)
        env.reset()
        for action in (-1, 30, 1.5, "fire", [1, 2], None):
            with pytest.raises(InvalidAction, match="0 to 29"):
                env.step(action)
        run_episode(env, 0)
        with pytest.raises(ResetNeeded):
            env.step(0)


def test_keywords_match_constructor():
    assert tuple(doom_envs.env.DoomEnv.__init__.__kwdefaults__) == KEYWORDS


def test_pickling_preserves_kwargs():
    with gym.make(CORRIDOR, skill=2, frame_stack=3, **ALL_PARTS) as env:
        expected = run_episode(env, 1, max_steps=30)
        with pickle.loads(pickle.dumps(env)) as copy:
            assert run_episode(copy, 1, max_steps=30) == expected


def test_signature_holds_resolved_kwargs_as_json():
    signature = gym.make("DefendCenter-v0", frame_skip=np.int64(2), depth=np.True_).metadata["signature"]
    assert json.loads(json.dumps(signature)) == signature
    assert (signature["frame_skip"], signature["frame_stack"], signature["crop"]) == (2, 2, [42, 78])
    assert signature.keys() == set(KEYWORDS) - {"skill", "map", "reward", "render_mode"}


def test_read_only_install_runs_without_torch_or_sb3():
    """Regular files named like the cache directories make them unwritable, even for root."""
    package = Path(doom_envs.__file__).parent
    Path("doom_envs").mkdir()
    for source in package.glob("*.py"):
        source.copy_into("doom_envs")
    Path("doom_envs/__pycache__").touch()
    variables = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    code = (
        "import sys, gymnasium; envs = gymnasium.make_vec('doom_envs:DeadlyCorridor-v0', 2); envs.reset()\n"
        "assert envs.step([0, 0])[0].any(); print(sys.modules['doom_envs'].__file__, *sys.modules, sep='\\n')"
    )
    path, *modules = run_python_checked("-c", code, env=variables | {"HOME": os.devnull}).splitlines()
    assert Path(path).parent == Path("doom_envs").absolute()
    assert not {"torch", "stable_baselines3"} & set(modules)


def test_modules_import_on_windows_and_make_names_cause():
    code = """
import os, signal, sys, gymnasium, numba, vizdoom, concurrent.futures.thread
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)
del os.register_at_fork, os.fork, os.sched_getaffinity, os.sched_setaffinity, signal.SIGKILL, signal.SIGHUP
sys.platform = "win32"
import doom_envs.env, doom_envs.thread_pool, doom_envs.vector_env
try:
    gymnasium.make("DeadlyCorridor-v0")
except NotImplementedError as error:
    print(error)
"""
    assert "need a POSIX system" in run_python_checked("-c", code)
