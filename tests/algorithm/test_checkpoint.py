import resource
import shutil
import sys
import warnings
import zipfile
from contextlib import closing
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.algorithm.schedules import TabulatedSchedule
from sb3_dueling_per.checkpoint import DamagedCheckpointError
from tests.helpers import ROOT, CounterEnv, flatten_parameters


def make_cartpole_env():
    return gym.make("CartPole-v1")


def create_interrupted_run(algorithm=DuelingDoubleDQN, env=None, **kwargs):
    """A run of 1,000 steps, stopped and saved after 400."""
    schedules = {"learning_rate": LinearSchedule(1e-3, 0, 1), "per_beta": LinearSchedule(0, 1, 1), "train_freq": 4}
    model = algorithm(
        "MlpPolicy",
        env or make_cartpole_env(),
        exploration_fraction=0.8,
        exploration_final_eps=0.05,
        batch_size=8,
        seed=0,
        **schedules | kwargs,
    )
    model.learn(1000, lambda *_: model.num_timesteps < 400)
    model.save_checkpoint("run")
    return model


@pytest.mark.parametrize(("algorithm", "noisy"), [(DuelingDoubleDQN, False), (DuelingDoubleQRDQN, True)])
def test_state_is_restored_and_resume_is_deterministic(algorithm, noisy):
    model = create_interrupted_run(algorithm, noisy=noisy)
    first = algorithm.load_checkpoint("run", make_cartpole_env())
    assert th.equal(flatten_parameters(first), flatten_parameters(model))
    assert (first.replay_buffer.priorities == model.replay_buffer.priorities).all()
    th.testing.assert_close(
        *(each.policy.optimizer.state_dict()["state"] for each in (first, model)), check_device=False
    )
    first.learn(200)
    second = algorithm.load_checkpoint("run", make_cartpole_env()).learn(200)
    assert th.equal(flatten_parameters(first), flatten_parameters(second))
    assert (second.num_timesteps, second._n_updates) == (600, model._n_updates + 50)


@pytest.mark.parametrize("more", [600, 5000])
def test_schedules_are_continuous_across_resume(more):
    create_interrupted_run()
    model = DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env())
    model.learn(more, lambda *_: model.num_timesteps < 406, reset_num_timesteps=False)
    assert model.exploration_rate == pytest.approx(0.525, abs=0.01)
    assert model.replay_buffer.beta == pytest.approx(0.4, abs=0.01)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(6e-4, abs=1e-5)


def test_vec_normalize_statistics_are_restored():
    model = create_interrupted_run(env=VecNormalize(make_vec_env("CartPole-v1")))
    resumed = DuelingDoubleDQN.load_checkpoint("run", VecNormalize(make_vec_env("CartPole-v1")))
    assert (resumed.env.obs_rms.mean == model.env.obs_rms.mean).all()
    with pytest.raises(ValueError, match="VecNormalize"):
        DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env())


def test_full_disk_keeps_previous_checkpoint():
    model, limits = create_interrupted_run().learn(100), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/checkpoint.zip").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save_checkpoint("run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run").iterdir()] == ["checkpoint.zip"]
    assert DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env()).num_timesteps == 400


def test_damaged_checkpoint_raises():
    create_interrupted_run()
    path = Path("run/checkpoint.zip")
    content = path.read_bytes()
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in (0, 500, len(content) - 2000)]
    for damaged in (b"", content[:-100], *flipped):
        path.write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match="damaged"):
            DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("format", "99")
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env())
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        DuelingDoubleDQN.load_checkpoint("elsewhere", make_cartpole_env())


def test_format_1_model_and_replay_file_load():
    directory = Path(shutil.copytree(ROOT / "tests/fixtures/format_1/cartpole", "run"))
    expected = np.load(directory / "expected.npz")
    alone = DuelingDoubleDQN.load(directory / "model.zip", make_cartpole_env())
    alone.load_replay_buffer(directory / "replay.pkl")
    for model in (alone, DuelingDoubleDQN.load_checkpoint(directory, make_cartpole_env())):
        np.testing.assert_allclose(model.q_values(np.ones(4)), expected["q_values"], atol=1e-5)
        assert (model.replay_buffer.priorities == expected["priorities"]).all()
        assert model.learn(100, reset_num_timesteps=False).num_timesteps == 400


@pytest.mark.parametrize("stop_step", [199, 201])
def test_extending_finished_run_restores_learning_rate(stop_step):
    model = DuelingDoubleDQN("MlpPolicy", make_cartpole_env(), learning_rate=LinearSchedule(1e-3, 0, 1), train_freq=1)
    model.learn(200, lambda *_: model.num_timesteps < stop_step).save_checkpoint("run")
    model = DuelingDoubleDQN.load_checkpoint("run", make_cartpole_env())
    model.learn(1000, lambda *_: model.num_timesteps < 205)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(5e-4, rel=0.01)


def test_function_schedule_loads_as_table_on_other_python_version(monkeypatch):
    model = DuelingDoubleDQN("MlpPolicy", make_cartpole_env(), learning_rate=lambda progress: 1e-3 * progress**2)
    model.save("model")
    assert DuelingDoubleDQN.load("model").learning_rate.__name__ == model.learning_rate.__name__ == "<lambda>"
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    monkeypatch.setattr(cloudpickle.cloudpickle, "_make_function", None)  # unpickling any bytecode would now fail
    with warnings.catch_warnings(action="error"):
        loaded = DuelingDoubleDQN.load("model")
    assert isinstance(loaded.learning_rate, TabulatedSchedule)
    assert [loaded.lr_schedule(progress) for progress in (0, 0.3337, 1)] == pytest.approx([0, 1.11356e-4, 1e-3], 1e-4)


def test_env_signature_mismatch_raises():
    def make_env(frame_skip):
        env = make_cartpole_env()
        env.metadata = {"signature": {"frame_skip": frame_skip}}
        return env

    DuelingDoubleDQN("MlpPolicy", make_env(3)).save("model")
    model = DuelingDoubleDQN.load("model", make_env(3))
    for use_env in (model.set_env, lambda env: DuelingDoubleDQN.load("model", env)):
        with pytest.raises(ValueError, match="trained with frame_skip=3, but this env has frame_skip=4"):
            use_env(make_env(4))
    assert DuelingDoubleDQN.load("model", make_env(4), env_signature={}).learn(4).num_timesteps == 4


def test_env_signature_reads_no_spec_from_other_process():
    def make_env():
        return gym.wrappers.TransformReward(make_cartpole_env(), lambda reward: reward)

    with closing(SubprocVecEnv([make_env], start_method="fork")) as envs:
        assert DuelingDoubleDQN("MlpPolicy", envs).env_signature == {"VecNormalize.norm_obs": False}


@pytest.mark.parametrize(("upstream", "algorithm"), [(DQN, DuelingDoubleDQN), (QRDQN, DuelingDoubleQRDQN)])
def test_sb3_model_and_buffer_are_converted(upstream, algorithm):
    source = upstream("MlpPolicy", CounterEnv(), buffer_size=500, n_steps=3, gamma=1.0).learn(120)
    source.save("model")
    source.save_replay_buffer("replay")
    with warnings.catch_warnings(action="error"):
        model = algorithm.load("model", CounterEnv())
        model.load_replay_buffer("replay")
    assert th.equal(flatten_parameters(model), flatten_parameters(source))
    assert (model.normalize_rewards, model.advantage_learning, model.exploration_max_repeat) == (False, 0, 1)
    assert (model.replay_buffer.size(), model.replay_buffer.sample(50).rewards.max()) == (120, 3)
    assert len(set(model.learn(20, reset_num_timesteps=False).replay_buffer.priorities)) > 10
