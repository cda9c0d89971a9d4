from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import vizdoom

import doom_envs
from sb3_dueling_per import PrioritizedReplayBuffer
from tests.envs.helpers import find_action
from tests.helpers import CORRIDOR

ALL_PARTS = {"screen": "rgb", "depth": True, "labels": True, "game_variables": ["HEALTH", "AMMO2"]}


def start_vizdoom_corridor(seed, **settings):
    game = vizdoom.DoomGame()
    game.load_config(f"{vizdoom.scenarios_path}/deadly_corridor.cfg")
    game.set_config({"window_visible": False, "render_decals": False, "render_particles": False} | settings)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.add_game_args("+movebob 0")
    game.init()
    game.set_seed(int(np.random.default_rng(seed).integers(2**31)))
    game.new_episode()
    return game, [button.name in ("MOVE_FORWARD", "ATTACK") for button in game.get_available_buttons()]


def downsample_buffer(buffer):
    return buffer[..., 24:96, :].reshape(-1, 36, 2, 80, 2).mean(axis=(2, 4))


def test_frames_and_rewards_match_vizdoom():
    game, button_states = start_vizdoom_corridor(5, screen_format="GRAY8")
    with closing(game), gym.make(CORRIDOR, reward="scenario", frame_stack=3) as env:
        observation, info = env.reset(seed=5)
        assert observation.shape == (3, 36, 80)
        while state := game.get_state():
            assert np.abs(observation[-1] - downsample_buffer(state.screen_buffer)).max() <= 1.5  # each rounds once
            previous_observation = observation
            observation, reward, terminated, _, info = env.step(find_action(env, "MOVE_FORWARD+ATTACK"))
            assert (observation[:-1] == previous_observation[1:]).all()
            assert reward == pytest.approx(game.make_action(button_states, env.frame_skip))
        assert terminated
        assert info["score"] == game.get_total_reward()


def test_dict_observation_and_info_match_vizdoom():
    game, button_states = start_vizdoom_corridor(5, depth_buffer_enabled=True, labels_buffer_enabled=True)

    def read_variables(*names):
        return [game.get_game_variable(getattr(vizdoom.GameVariable, name)) for name in names]

    with closing(game), gym.make(CORRIDOR, frame_stack=2, **ALL_PARTS) as env:
        observation, info = env.reset(seed=5)
        assert (observation["screen"][:3] == observation["screen"][3:]).all()
        assert len(np.unique(observation["labels"])) > 2
        while state := game.get_state():
            assert np.abs(observation["screen"][3:] - downsample_buffer(state.screen_buffer)).max() <= 0.5
            assert np.abs(observation["depth"][-1] - downsample_buffer(state.depth_buffer)).max() <= 0.5
            assert (observation["labels"][-1] == state.labels_buffer[25:96:2, 1::2]).all()
            previous_observation = observation
            observation, *_, info = env.step(find_action(env, "MOVE_FORWARD+ATTACK"))
            game.make_action(button_states, env.frame_skip)
            assert observation in env.observation_space
            for key, channel_count in {"screen": 3, "depth": 1, "labels": 1}.items():
                assert (observation[key][:channel_count] == previous_observation[key][channel_count:]).all()
            assert observation["game_variables"].tolist() == read_variables("HEALTH", "AMMO2")
            assert [info["health"], info["armor"], info["ammo"], *info["position"]] == read_variables(
                "HEALTH", "ARMOR", "SELECTED_WEAPON_AMMO", "POSITION_X", "POSITION_Y", "POSITION_Z"
            )
        assert observation["game_variables"][0] <= 0  # the health after the terminal step


def test_only_requested_parts_are_observed():
    assert gym.make(CORRIDOR, screen="rgb", game_variables=[]).observation_space.shape == (3, 36, 80)
    with gym.make(CORRIDOR, game_variables=["HEALTH"]) as env:
        assert env.reset()[0].keys() == {"screen", "game_variables"}
        state = env.engine.process.game.get_state()
        assert state.depth_buffer is state.labels_buffer is None


@pytest.mark.parametrize("size", [(36, 36), (84, 84), (120, 160)])
def test_frame_sizes(size):
    with gym.make(CORRIDOR, frame_size=size, frame_stack=3) as env:
        observation, _ = env.reset(seed=0)
    assert observation.shape == (3, *size)
    assert 25 < observation.mean() < 45


def test_crop_selects_rows_of_the_screen():
    with (
        gym.make(CORRIDOR, crop=(0, 120), frame_size=(120, 160)) as full_env,
        gym.make(CORRIDOR, crop=(42, 78), frame_size=(36, 160)) as cropped_env,
    ):
        np.testing.assert_array_equal(cropped_env.reset(seed=0)[0], full_env.reset(seed=0)[0][:, 42:78])


@pytest.mark.parametrize(("env_id", "config_value"), [(CORRIDOR, False), ("Freedoom-v0", True)])
def test_hud_defaults_to_the_configs(env_id, config_value):
    frames = {}
    for hud in (None, False, True):
        with gym.make(env_id, hud=hud, crop=(84, 120)) as env:
            frames[hud] = env.reset(seed=0)[0]
            assert env.metadata["signature"]["hud"] is (config_value if hud is None else hud)
    np.testing.assert_array_equal(frames[None], frames[config_value])
    assert not np.array_equal(frames[False], frames[True])


def test_replay_stores_each_frame_of_dict_observation_once():
    step_count, frame_bytes = 100, (3 + 1 + 1) * 36 * 80
    with closing(doom_envs.make_vec_env("HealthGathering-v0", 1, 0, frame_stack=4, **ALL_PARTS)) as envs:
        buffer = PrioritizedReplayBuffer(step_count, envs.observation_space, envs.action_space, "cpu")
        observations, actions = envs.reset(), np.array([1])
        for _ in range(step_count):
            next_observations, rewards, dones, infos = envs.step(actions)
            buffer.add(observations, next_observations, actions, rewards, dones, infos)
            observations = next_observations
    assert 0.5 < buffer.nbytes / (step_count * frame_bytes) < 1.1
