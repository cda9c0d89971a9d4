"""Runs the real rl_zoo3, through the launcher and through its own scripts."""

import base64
import json
import os
import pickle
import shutil
import uuid
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import yaml
from optuna.trial import TrialState
from sqlalchemy import create_engine, make_url
from sqlalchemy.exc import OperationalError
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN
from sb3_dueling_per.cli import main
from sb3_dueling_per.config import settings
from sb3_dueling_per.zoo.search_space import SearchSpace
from sb3_dueling_per.zoo.storage import open_storage
from tests.helpers import CORRIDOR, ROOT, VECTOR

ZOO = "sb3_dueling_per.zoo"
JOURNAL = "logs/dueling_dqn/studies.log"
CARTPOLE = ("--algo", "dueling_dqn", "--env", "CartPole-v1")
DOOM = ("--algo", "dueling_dqn", "--env", CORRIDOR)
AS_DQN = ("--algo", "dqn", "--gym-packages", "sb3_dueling_per.zoo.as_dqn")
TUNE = (ZOO, "train", *CARTPOLE, "-optimize", "--no-optim-plots", "--seed", "1", "--eval-episodes", "2")
SHORT_RUN = ("-n", "300", "--hyperparams", "learning_starts:100", "train_freq:8", "gradient_steps:1")
ENJOY = ("-f", "logs", "--no-render")


def load_study(name="CartPole-v1", storage=JOURNAL):
    return optuna.load_study(study_name=name, storage=open_storage(storage))


def load_cartpole_model():
    return DuelingDoubleDQN.load("logs/dueling_dqn/CartPole-v1_1/CartPole-v1.zip")


def test_train_continue_enjoy_record_and_plot_on_doom(run_module):
    flags = (*DOOM, "-n", 400, "--env-kwargs", "frame_stack:3", "--hyperparams", "n_envs:2", "learning_starts:100")
    flags += ("train_freq:8", "gradient_steps:1")
    run_module(ZOO, "train", *flags, "--save-replay-buffer", "--eval-freq", 200, "--eval-episodes", 1)
    first_run = Path(f"logs/dueling_dqn/{CORRIDOR}_1")
    assert np.load(first_run / "evaluations.npz")["timesteps"].tolist() == [200, 400]
    output = run_module(ZOO, "train", *flags, "--trained-agent", first_run / f"{CORRIDOR}.zip", "--eval-freq", -1)
    assert "Loading replay buffer" in output
    models = [DuelingDoubleDQN.load(f"logs/dueling_dqn/{CORRIDOR}_{run}/{CORRIDOR}.zip") for run in (1, 2)]
    assert models[1].observation_space.shape[0] == 3
    assert models[1]._n_updates > 2 * models[0]._n_updates  # the loaded buffer replaces the warm-up

    assert "Episode Reward" in run_module(ZOO, "enjoy", *DOOM, *ENJOY, "-n", 600)
    run_module(ZOO, "record_video", *DOOM, *ENJOY, "-n", 5, "-o", "videos")
    assert list(Path("videos").glob("*.mp4"))
    run_module(ZOO, "plot_train", "-a", "dueling_dqn", "-e", CORRIDOR, "-f", "logs", "-w", 2)


def test_flags_override_the_settings_file(run_module):
    text = "default:\r\n  n_timesteps: 2e2\r\n  gamma: 0.5\r\n  per_eps: 1e-4\r\n  learning_rate: lin_5e-4\r\n"
    Path("mine.yml").write_text(text, encoding="utf-8-sig", newline="")
    flags = ("--conf-file", "mine.yml", "--hyperparams", "gamma:0.25", "per_beta:linear_schedule(0.5)")
    run_module(ZOO, "train", "--algo", "dueling_qrdqn", "--env", "FrozenLake-v1", *flags)
    model = DuelingDoubleQRDQN.load("logs/dueling_qrdqn/FrozenLake-v1_1/FrozenLake-v1.zip")
    assert (model.num_timesteps, model.gamma, model.per_eps, model.lr_schedule(1)) == (200, 0.25, 1e-4, 5e-4)
    assert model.per_beta(0.5) == 0.25


def test_python_config_in_tuning_training_and_enjoy(run_module):
    shutil.copy(ROOT / "tests/config/python_config.py", "mine.py")
    run_module(*TUNE, "--conf-file", "mine.py", "--n-trials", 2)
    assert [trial.state for trial in load_study().trials] == [TrialState.COMPLETE] * 2
    Path("callback_marker").unlink()
    Path("mine.py").unlink()
    run_module(ZOO, "best", *CARTPOLE, "--output", "best.yml")
    run_module(ZOO, "train", *CARTPOLE, "--conf-file", "best.yml")
    assert Path("callback_marker").exists()
    assert "Episode Reward: 30.00" in run_module(ZOO, "enjoy", *CARTPOLE, *ENJOY, "--exp-id", 2, "-n", 5)
    assert DuelingDoubleDQN.load("logs/dueling_dqn/CartPole-v1_2/CartPole-v1.zip").policy.activation_fn is nn.Tanh


def test_policy_is_selected_for_the_wrapped_observation_space(run_module):
    wrapper = "{gymnasium.wrappers.TimeAwareObservation: {flatten: false}}"
    Path("mine.yml").write_text(f"default:\n  n_timesteps: 50\n  normalize: 'False'\n  env_wrapper: {wrapper}")
    run_module(ZOO, "train", *CARTPOLE, "--conf-file", "mine.yml")
    assert type(load_cartpole_model().policy).__name__ == "MultiInputPolicy"
    assert not list(Path("logs").rglob("vecnormalize.pkl"))


def test_normalize_with_frame_stack_stores_stacked_observations(run_module):
    run_module(ZOO, "train", *CARTPOLE, "--save-replay-buffer", *SHORT_RUN, "normalize:True", "frame_stack:2")
    model = load_cartpole_model()
    model.load_replay_buffer("logs/dueling_dqn/CartPole-v1_1/replay_buffer.pkl")
    previous_frames, frames = np.hsplit(model.replay_buffer.sample(64).observations.numpy(), 2)
    has_previous = previous_frames.any(axis=1)
    assert has_previous.sum() > 32
    # CartPole integrates the position with a time step of 0.02.
    expected_positions = previous_frames[:, 0] + 0.02 * previous_frames[:, 1]
    np.testing.assert_allclose(frames[has_previous, 0], expected_positions[has_previous], atol=1e-6)
    assert "Episode Reward" in run_module(ZOO, "enjoy", *CARTPOLE, *ENJOY, "-n", 500)


def test_saved_models_contain_no_bytecode(run_module):
    run_module(ZOO, "train", *CARTPOLE, "--eval-freq", 200, "--save-freq", 200, *SHORT_RUN, "per_beta:'lin_0.4_1'")
    paths = list(Path("logs").rglob("*.zip"))
    assert len(paths) == 3
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            attributes = json.loads(archive.read("data"))
        for name, value in attributes.items():
            if isinstance(value, dict) and ":serialized:" in value:
                assert b"CodeType" not in base64.b64decode(value[":serialized:"]), name


def test_upstream_scripts_run_our_class_as_dqn(run_module):
    run_module("rl_zoo3.train", *AS_DQN, *SHORT_RUN, "env_wrapper:lambda env: sb3.common.monitor.Monitor(env)")
    assert DuelingDoubleDQN.load("logs/dqn/CartPole-v1_1/CartPole-v1.zip").dueling
    assert "Episode Reward" in run_module("rl_zoo3.enjoy", *AS_DQN, *ENJOY, "-n", 500)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "qrdqn"])
def test_upstream_algorithms_train_on_doom(algo, run_module):
    flags = ("--gym-packages", "doom_envs", "--conf-file", ROOT / "examples/stock_zoo.yml", "--eval-freq", -1)
    hyperparams = ("n_steps:16", "n_epochs:1") if algo == "ppo" else ("buffer_size:200", "learning_starts:12")
    run_module(
        "rl_zoo3.train", "--algo", algo, "--env", CORRIDOR, *flags, "-n", 16, "-params", "n_envs:1", *hyperparams
    )
    assert Path(f"logs/{algo}/{CORRIDOR}_1/{CORRIDOR}.zip").exists()


def test_tune_export_and_train_the_best_settings(run_module):
    run_module(*TUNE, *SHORT_RUN, "--n-trials", 6, "--n-startup-trials", 2, "--n-evaluations", 3, "--pruner", "halving")
    trials = load_study().trials
    fixed_settings = {"n_timesteps": 300, "learning_starts": 100, "train_freq": 8, "gradient_steps": 1}
    preset = settings.read_settings("CartPole-v1", "dueling_dqn", overrides=fixed_settings)
    assert trials[0].user_attrs["settings"] == {"policy": "MlpPolicy"} | preset
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert all(trial.user_attrs["settings"].items() >= fixed_settings.items() for trial in trials)

    run_module(ZOO, "best", *CARTPOLE, "--output", "best.yml")
    run_module(ZOO, "best", *CARTPOLE, "--output", "best.yml", expected_status=1)  # never overwritten
    expected = load_study().best_trial.user_attrs["settings"]
    assert main(["train", "CartPole-v1", "--conf-file", "best.yml", "--out", "run", "--episodes", "1"]) == 0
    assert json.loads(Path("run/run.json").read_text())["settings"] == expected
    run_module(ZOO, "train", *CARTPOLE, "--conf-file", "best.yml")
    assert yaml.unsafe_load(max(Path("logs/dueling_dqn").glob("*/*/config.yml")).read_text()) == expected
    assert "--trial-id 10" in run_module(ZOO, "train", *CARTPOLE, "--trial-id", 10, expected_status=1)


@pytest.mark.parametrize("env_id", ["CartPole-v1", CORRIDOR])
def test_every_sample_of_the_search_space_is_a_valid_model(env_id):
    preset = {"policy": "MlpPolicy"} | settings.read_settings(env_id, "dueling_dqn")
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    search_space = SearchSpace(preset, gym.make(env_id).observation_space)
    for _ in range(15):
        trial_settings = search_space.sample_settings(study.ask())
        model = DuelingDoubleDQN(env=env_id, **settings.build_model_kwargs(trial_settings))
        assert 10 <= model.target_update_interval / model.tau <= 10_000


@pytest.mark.parametrize("n_envs", [1, 3])
def test_search_space_changes_the_class_defaults_one_dimension_at_a_time(n_envs):
    envs = make_vec_env("CartPole-v1", n_envs)
    search_space = SearchSpace({"policy": "MlpPolicy", "n_envs": n_envs}, envs.observation_space)
    params = {"learning_rate_factor": 2.0, "hidden_layers": "[64, 64]", "transitions_per_update": "4"}
    trial = optuna.trial.FixedTrial(search_space.get_preset_params() | params)
    model = DuelingDoubleDQN(env=envs, **settings.build_model_kwargs(search_space.sample_settings(trial)))
    default_model = DuelingDoubleDQN("MlpPolicy", envs)
    assert model.lr_schedule(0.5) == pytest.approx(2 * default_model.lr_schedule(0.5))
    assert model.train_freq.frequency * n_envs / model.gradient_steps == 4
    assert model.policy.net_arch == [64, 64]
    assert set(map(type, model.q_net.modules())) == set(map(type, default_model.q_net.modules()))


@pytest.mark.parametrize(
    ("algo", "env_id"),
    [
        ("dueling_dqn", "MultiDiscreteMaskMethod-v0"),
        ("dueling_dqn", "MaskInfo-v0"),
        ("dueling_qrdqn", "MultiDiscreteMaskInfo-v0"),
    ],
)
def test_masks_apply_in_training_tuning_and_enjoy(algo, env_id, run_module):
    shutil.copy(Path(__file__).with_name("masked_envs.py"), ".")
    task = ("--algo", algo, "--env", env_id, "--gym-packages", "masked_envs")
    flags = (*task, "--n-eval-envs", 2, *SHORT_RUN, "use_action_masks:True")
    run_module(ZOO, "train", *flags, "--eval-freq", 150)
    assert np.load(f"logs/{algo}/{env_id}_1/evaluations.npz")["results"].tolist() == [[3] * 5] * 2
    assert "Mean reward: 3.00" in run_module(ZOO, "enjoy", *task, *ENJOY, "-n", 30)
    run_module(ZOO, "train", *flags, "-optimize", "--no-optim-plots", "--n-trials", 2)
    assert [trial.value for trial in load_study(env_id, f"logs/{algo}/studies.log").trials] == [3, 3]


def test_her_in_training_tuning_and_enjoy(run_module):
    Path("goal_envs.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Bits-v0', 'stable_baselines3.common.envs:BitFlippingEnv', kwargs={'n_bits': 3})"
    )
    task = ("--algo", "dueling_dqn", "--env", "Bits-v0", "--gym-packages", "goal_envs")
    flags = (*task, *SHORT_RUN, "replay_buffer_class:sb3.HerReplayBuffer")
    run_module(ZOO, "train", *flags)
    assert "Success rate" in run_module(ZOO, "enjoy", *task, *ENJOY, "-n", 30)
    run_module(ZOO, "train", *flags, "-optimize", "--no-optim-plots", "--n-trials", 2)
    assert not any("n_steps" in trial.params for trial in load_study("Bits-v0").trials)


@pytest.mark.parametrize(
    ("wrapper", "expected_length"), [(None, 10_000), ({"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 7}}, 7)]
)
def test_evaluation_ends_on_an_env_without_a_time_limit(wrapper, expected_length, run_module):
    flags = ("--env", "CliffWalking-v1", "-n", 10, "--eval-freq", 10, "--eval-episodes", 1, "--seed", 0)
    run_module(ZOO, "train", "--algo", "dueling_dqn", *flags, "--hyperparams", f"env_wrapper:{wrapper}")
    lengths = np.load("logs/dueling_dqn/CliffWalking-v1_1/evaluations.npz")["ep_lengths"]
    assert lengths.tolist() == [[expected_length]]


def test_doom_trials_are_ranked_by_the_scenario_score(run_module):
    flags = ("--env", "DoomBasic-v0", "--n-trials", 1, "-n", 16, "--hyperparams", "n_envs:1", "--eval-episodes", 4)
    run_module(*TUNE, *flags)
    assert abs(load_study("DoomBasic-v0").best_value) > 10  # the shaped return is a hundredth of the score


def test_study_of_diverged_trials_fails_with_the_cause(run_module):
    output = run_module(*TUNE, *SHORT_RUN, "learning_rate:1e30", "--n-trials", 2, expected_status=1)
    assert "No trial completed: " in output


def test_preset_is_evaluated_once_after_its_trial_failed(run_module):
    output = run_module(*TUNE, *SHORT_RUN, "max_grad_norm:-1", "--n-trials", 2, expected_status=1)
    assert "error: max_grad_norm must be a number" in output
    for _ in range(2):
        run_module(*TUNE, *SHORT_RUN, "--n-trials", 1)
    trials = load_study().trials
    assert [trial.state for trial in trials] == [TrialState.FAIL, TrialState.COMPLETE, TrialState.COMPLETE]
    assert [trial.params == trials[0].params for trial in trials] == [True, True, False]


KILLED_WORKER = f"""
import os, signal, optuna
from sb3_dueling_per.zoo.storage import open_storage
from sb3_dueling_per.zoo.study import record_worker

def write_partial_record_and_exit(descriptor):
    os.write(descriptor, b'{{"op_code":')
    os.kill(os.getpid(), signal.SIGKILL)

study = optuna.create_study(study_name="CartPole-v1", storage=open_storage("{JOURNAL}"), direction="maximize")
study.enqueue_trial(PARAMS)
record_worker(study.ask())
os.fsync = write_partial_record_and_exit
study.set_user_attr("key", "value")
"""


def test_worker_killed_during_a_journal_write_loses_only_its_trial(run_module):
    params = SearchSpace({"policy": "MlpPolicy", "n_envs": 1}, VECTOR).get_preset_params()
    Path("killed_worker.py").write_text(KILLED_WORKER.replace("PARAMS", repr(params)))
    run_module("killed_worker", expected_status=-9)
    run_module(*TUNE, "-n", 64, "--n-trials", 2, "--workers", 2)
    trials = load_study().trials
    assert [trial.state for trial in trials] == [TrialState.RUNNING, *[TrialState.COMPLETE] * 4]
    assert params in [trial.params for trial in trials[1:]]


@pytest.mark.skipif("TEST_POSTGRES_URL" not in os.environ, reason="no PostgreSQL server: set TEST_POSTGRES_URL")
def test_workers_use_one_postgresql_study_without_leaking_the_password(run_module):
    url, name = os.environ["TEST_POSTGRES_URL"], uuid.uuid4().hex
    flags = ("--storage", url, "--study-name", name)
    output = run_module(*TUNE, *SHORT_RUN, *flags, "--n-trials", 2, "--workers", 2, "--pruner", "none")
    output += run_module(ZOO, "best", *CARTPOLE, *flags, "--output", "best.yml")
    output += run_module(ZOO, "train", *CARTPOLE, *flags, "--trial-id", 0)
    output += run_module("rl_zoo3.train", *AS_DQN, *flags, "--trial-id", 1)
    study = load_study(name, url)
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 4
    assert len({str(trial.params) for trial in study.trials}) >= 3
    password = make_url(url).password
    assert password not in output + str(study.user_attrs)
    assert not [path for path in Path().rglob("*") if path.is_file() and password.encode() in path.read_bytes()]
    assert len(pickle.loads(next(Path("logs").rglob("report*.pkl")).read_bytes()).trials) == 4
    with pytest.raises(OperationalError, match="no password supplied"):
        create_engine(make_url(url)._replace(password=None)).connect()
