from pathlib import Path

import gymnasium as gym
import pytest
import vizdoom
from gymnasium.envs.registration import EnvSpec

import doom_envs
from doom_envs.rewards import Shaping
from tests.envs.helpers import run_episode
from tests.helpers import CORRIDOR

SCENARIO_DIRECTORY = Path(vizdoom.scenarios_path)
BUTTONS = "available_buttons = { MOVE_FORWARD ATTACK }\n"
MULTIPLAYER_CONFIGS = {"cig", "multi", "multi_duel"}
COMMERCIAL_CONFIGS = {"doom", "doom2"}
BUILTIN_CONFIGS = {Path(scenario.config).stem for scenario in doom_envs.scenarios.SCENARIOS.values()}
OTHER_CONFIGS = {path.stem for path in SCENARIO_DIRECTORY.glob("*.cfg")} - BUILTIN_CONFIGS


def test_registered_scenario_matches_builtin(register_config):
    (directory := Path("my maps")).mkdir()
    config = (SCENARIO_DIRECTORY / "basic.cfg").copy_into(directory)
    env_id = register_config(config, success=("kills", 1), crop=(24, 96))
    with pytest.raises(FileNotFoundError, match=r"my maps/basic\.wad"):
        gym.make(env_id)
    (SCENARIO_DIRECTORY / "basic.wad").copy_into(directory)
    with gym.make(env_id) as custom, gym.make("DoomBasic-v0", reward="scenario") as builtin:
        assert run_episode(custom, 0) == run_episode(builtin, 0)
    assert doom_envs.make_vec_env(env_id, 2, depth=True).observation_space["depth"].shape == (2, 36, 80)
    assert gym.make_vec(env_id, 3).observation_space.shape == (3, 2, 36, 80)


@pytest.mark.parametrize("name", sorted(OTHER_CONFIGS - MULTIPLAYER_CONFIGS - COMMERCIAL_CONFIGS))
def test_vizdoom_config_plays_with_default_kwargs(name, register_config):
    with gym.make(register_config(SCENARIO_DIRECTORY / f"{name}.cfg")) as env:
        steps = run_episode(env, 0, max_steps=10)
    assert len({step[0] for step in steps}) > 1
    assert "discard_transition" not in steps[-1][4]


def test_irrelevant_config_differences_change_nothing(register_config):
    variant = (
        "\ufeffavailable_buttons =\r\n{\r\n  MOVE_FORWARD\r\n  # a comment with a }\r\n  ATTACK\r\n}\r\n"
        "doom_game_path = freedoom2\n"  # in ViZDoom's package directory
        "screen_resolution = RES_90X90\n"
        "ScreenFormat = INVALID\n"
        "available_game_variables = {\n  INVALID\n}\n"
        "audio_buffer_enabled = true\n"
    )
    with gym.make(register_config(BUTTONS)) as plain, gym.make(register_config(variant)) as env:
        assert run_episode(env, 0, max_steps=5) == run_episode(plain, 0, max_steps=5)
        assert not env.engine.process.game.is_audio_buffer_enabled()


def test_config_controls_hud(register_config):
    first_frames = []
    for value in ("true", "false"):
        with gym.make(register_config(f"{BUTTONS}render_hud = {value}")) as env:
            first_frames.append(env.reset(seed=0)[0][-1])
    assert (first_frames[0][-4:] != first_frames[1][-4:]).mean() > 0.8


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        (BUTTONS + "doom_map = map99", ValueError, r"no map 'map99' in freedoom2\.wad; the maps are MAP01, "),
        (BUTTONS + "doom_map = playpal", ValueError, "no map 'playpal'"),
        (BUTTONS + "living_reward = high", ValueError, "cannot parse 'living_reward = high'"),
        ("available_buttons = {\n FLY\n}", ValueError, "cannot parse 'available_buttons = { FLY }'"),
        (BUTTONS + "doom_game_path = absent.wad", FileNotFoundError, r"absent\.wad"),
        (BUTTONS + "doom_scenario_path = text.wad", ValueError, r"text\.wad is not a WAD"),
        (BUTTONS + "doom_scenario_path = partial.wad", ValueError, r"partial\.wad is truncated"),
        ("doom_skill = 1", ValueError, "no available_buttons"),
    ],
)
def test_invalid_config_raises(text, error_type, message, register_config):
    Path("text.wad").write_text("This is a text file.")
    Path("partial.wad").write_bytes((SCENARIO_DIRECTORY / "basic.wad").read_bytes()[:-20])
    with pytest.raises(error_type, match=message):
        gym.make(register_config(text))


def test_spec_round_trips_through_json(register_config):
    custom_id = register_config(BUTTONS, success=("tics", 8), crop=(10, 90), shaping=Shaping(scale=2, tic=-1))
    for env_id in (CORRIDOR, custom_id):
        assert EnvSpec.from_json(gym.spec(env_id).to_json()) == gym.spec(env_id)
        env = gym.make(env_id, frame_size=(40, 40), max_episode_steps=2)
        copy = gym.make(EnvSpec.from_json(env.spec.to_json()))
        assert (copy.unwrapped.scenario, copy.metadata) == (env.unwrapped.scenario, env.metadata)
    with copy:
        steps = run_episode(copy, 0)[1:]
    assert [(step[1], step[4]["is_success"]) for step in steps] == [(-2, False), (-2, True)]


def test_shaping_subclass_is_used(register_config):
    class ConstantShaping(Shaping):
        def __call__(self, before, after):
            return 7.0

    with gym.make(register_config(BUTTONS, shaping=ConstantShaping())) as env:
        assert run_episode(env, 0, max_steps=1)[1][1] == 7
