import json
import shutil
from contextlib import closing
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from doom_envs.scenarios import SCENARIOS
from sb3_dueling_per.config import ALGORITHMS, settings
from sb3_dueling_per.config.components import build_callbacks, build_wrapper
from sb3_dueling_per.config.expressions import execute_python_config
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.policies import MlpPolicy
from tests.helpers import CORRIDOR, VECTOR, make_image_space

CANONICAL_TEXT = "CartPole-v1:\n  n_timesteps: 100000\n  per_eps: 0.0001\n  learning_rate: lin_5e-4\n"
VARIANTS = {
    "exponents": CANONICAL_TEXT.replace("100000", "1e5").replace("0.0001", "1e-4").encode(),
    "tagged": CANONICAL_TEXT.replace("100000", "!!float 1e5").encode(),
    "quoted": CANONICAL_TEXT.replace("100000", "'1e5'").replace("0.0001", '"1E-4"').encode(),
    "underscores": CANONICAL_TEXT.replace("100000", "100_000").encode(),
    "notepad": CANONICAL_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": CANONICAL_TEXT.replace("\n", "\r\n").encode("utf-16"),
}


def read_config(content):
    Path("mine.yml").write_bytes(content)
    return settings.read_settings("CartPole-v1", "dueling_dqn", "mine.yml")


@pytest.mark.parametrize("form", VARIANTS)
def test_encodings_and_number_formats_are_equivalent(form):
    run_settings = read_config(VARIANTS[form])
    assert repr(run_settings) == repr(read_config(CANONICAL_TEXT.encode()))
    assert (run_settings["n_timesteps"], run_settings["per_eps"]) == (100_000, 1e-4)
    assert settings.build_kwargs(run_settings)["learning_rate"](0.5) == 2.5e-4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CANONICAL_TEXT + "  gama: 0.9", "'gama'; did you mean 'gamma'"),
        (CANONICAL_TEXT + "  per_eps: 0.1", "'per_eps' is set twice .line 5"),
        (CANONICAL_TEXT + "\tgamma: 0.9", "Cannot read mine.yml"),
        (CANONICAL_TEXT + "  per_beta: 0,5", "per_beta must be a number"),
        (CANONICAL_TEXT + "  policy: torch.nn.Missing", "Unknown policy 'torch.nn.Missing'"),
        (CANONICAL_TEXT + "  seed: 1", "set by a flag"),
        (CANONICAL_TEXT + "  policy_kwargs: dict(net_arch=[3", "Cannot evaluate policy_kwargs"),
        (CANONICAL_TEXT.replace("100000", "100,000"), "n_timesteps must be an integer"),
        (CANONICAL_TEXT.replace("CartPole", "Cartpole"), "no entry for CartPole-v1"),
        ("", "must map environment ids"),
    ],
)
def test_invalid_settings_raise_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        settings.build_kwargs(read_config(text.encode()))


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (VECTOR, "MlpPolicy"),
        (make_image_space(40, 40, 3), "CnnPolicy"),
        (gym.spaces.Dict(a=VECTOR), "MultiInputPolicy"),
    ],
)
def test_select_policy(space, policy):
    assert settings.select_policy(space) == policy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"False"', False),
        ("'false'", False),
        ("'0'", False),
        ("null", False),
        ('"True"', True),
        ("{}", True),
        ("dict()", True),
        ("{norm_obs: 'False'}", {"norm_obs": False}),
        ("dict(norm_obs=False)", {"norm_obs": False}),
    ],
)
def test_normalize_forms(text, expected):
    run_settings = read_config(f"default:\n  normalize: {text}".encode())
    assert settings.build_kwargs(run_settings).get("normalize", False) == expected
    assert bool(run_settings.get("normalize")) == bool(expected)


def test_quoted_false_disables_a_switch():
    assert read_config(b"default: {dueling: 'False'}")["dueling"] is False


def test_expressions_and_dotted_names_of_the_zoo():
    text = """default:
      policy: sb3_dueling_per.policies.MlpPolicy
      policy_kwargs: dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=np.sqrt(4)), activation_fn=nn.ELU)
      monitor_kwargs: dict(info_keywords=("is_success",))
    """
    kwargs = settings.build_kwargs(read_config(text.encode()))
    assert kwargs["policy"] is MlpPolicy
    assert kwargs["monitor_kwargs"] == {"info_keywords": ("is_success",)}
    expected = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 2}, "activation_fn": nn.ELU}
    assert kwargs["policy_kwargs"] == expected


def store_and_reload(run_settings):
    """Return the settings after a round trip through `run.json` and `settings.yml`."""
    reloaded = read_config(settings.dump_settings("CartPole-v1", json.loads(json.dumps(run_settings))).encode())
    assert reloaded == run_settings
    return reloaded


@pytest.mark.parametrize("file", ["user_config.py", "user_config"])
def test_python_config_round_trips(file, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    shutil.copy(Path(__file__).with_name("python_config.py"), "user_config.py")
    run_settings = store_and_reload(settings.read_settings("CartPole-v1", "dueling_dqn", file))
    Path("user_config.py").unlink()
    execute_python_config.cache_clear()

    kwargs = settings.build_model_kwargs(run_settings)
    assert (kwargs["policy"], kwargs["policy_kwargs"]["activation_fn"]) == (MlpPolicy, nn.Tanh)
    assert (kwargs["learning_rate"](0.5), kwargs["train_freq"]) == (5e-4, (8, "step"))
    env = build_wrapper(run_settings)(gym.make("CartPole-v1"))
    assert env.reset()[0].shape == (2, 2)
    assert env.step(0)[1] == 6
    assert [type(callback).__name__ for callback in build_callbacks(run_settings)] == ["MarkerCallback"]


def test_python_config_is_not_embedded_if_its_values_are_importable():
    source = "from torch import nn\nhyperparams = {'default': {'policy_kwargs': {'activation_fn': nn.Tanh}}}"
    Path("mine.py").write_text(source)
    assert "python_config" not in settings.read_settings("CartPole-v1", "dueling_dqn", "mine.py")


def test_yaml_values_outside_json_round_trip():
    run_settings = read_config(b"default: {env_kwargs: {start: 2020-01-02, rewards: {1: 5}, name: '1e5'}}")
    expected = {"start": date(2020, 1, 2), "rewards": {1: 5}, "name": "1e5"}
    assert settings.build_kwargs(store_and_reload(run_settings))["env_kwargs"] == expected


def test_frame_stack_precedes_normalization():
    run_settings = store_and_reload(read_config(b"default: {normalize: true, frame_stack: 2}"))
    overridden = settings.resolve_settings(run_settings, "CartPole-v1", {"frame_stack": 3})
    assert "frame_stack" not in overridden
    envs = build_wrapper(overridden, "vec_env_wrapper")(make_vec_env("CartPole-v1"))
    assert envs.observation_space.shape == (12,)


@pytest.mark.parametrize("env_id", ["Pong-v4", "PongNoFrameskip-v4", "ALE/Pong-v5"])
def test_atari_preset_skips_four_frames(env_id):
    pytest.importorskip("ale_py")
    preset = settings.read_settings(env_id, "dueling_dqn", overrides={"env_kwargs": {"full_action_space": False}})
    with closing(make_envs(env_id, preset, 1)) as envs:
        envs.reset()
        frame_numbers = [envs.step([0])[3][0]["episode_frame_number"] for _ in range(6)]
    assert np.diff(frame_numbers).tolist() == [4] * 5


REQUIRED_MODULES = {"LunarLander-v3": "Box2D", "SpaceInvadersNoFrameskip-v4": "ale_py"}


@pytest.mark.parametrize("env_id", [*SCENARIOS, "CartPole-v1", "Acrobot-v1", "MountainCar-v0", *REQUIRED_MODULES])
def test_every_preset_trains(env_id):
    if env_id in REQUIRED_MODULES and not find_spec(REQUIRED_MODULES[env_id]):
        pytest.skip(f"{REQUIRED_MODULES[env_id]} is not installed")
    overrides = {"learning_starts": 4, "buffer_size": 100, "train_freq": 4, "gradient_steps": 1}
    with closing(make_envs(env_id, settings.read_settings(env_id, "dueling_dqn"), 1)) as envs:
        for algo in ALGORITHMS:
            preset = settings.read_settings(env_id, algo, overrides=overrides)
            preset.setdefault("policy", settings.select_policy(envs.observation_space))
            model = settings.get_algorithm_class(algo)(env=envs, **settings.build_model_kwargs(preset))
            assert model.learn(8)._n_updates > 0
    assert env_id != CORRIDOR or (model.dueling and model.double_q and model.per_alpha > 0)


def test_atari_frames_are_stored_once_and_a_lost_life_ends_the_return():
    pytest.importorskip("ale_py")
    env_id = "SpaceInvadersNoFrameskip-v4"
    with closing(make_envs(env_id, settings.read_settings(env_id, "dueling_dqn"), 1)) as envs:
        assert isinstance(envs.unwrapped, DummyVecEnv)
        steps = []

        def record_step(step, _):
            steps.append((step["self"]._last_obs[0], step["dones"][0], "episode" in step["infos"][0]))
            return True

        model = settings.get_algorithm_class("dueling_dqn")("CnnPolicy", envs, learning_starts=10**6, n_steps=1, seed=0)
        model.learn(1500, record_step)
    assert model.replay_buffer.nbytes / 1500 * 1e6 < 7.5e9
    assert any(done and not game_over for _, done, game_over in steps)
    batch = model.replay_buffer.sample(1500)
    for index, observation, done in zip(batch.indices, batch.observations.numpy(), batch.dones, strict=True):
        assert (observation == steps[index][0]).all()
        assert done == steps[index][1]
