import json
import os
import shlex
import shutil
import signal
import threading
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch as th

from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN, load_agent
from sb3_dueling_per.cli import main
from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.logs import EVAL_SCORE, MINUTES, SCORE, STEPS, read_learning_curve
from sb3_dueling_per.experiments.model_files import read_metadata
from sb3_dueling_per.experiments.run_creation import create_run
from sb3_dueling_per.experiments.run_directory import RunConfig
from sb3_dueling_per.experiments.training import train_run
from tests.cli.envs import SIGN, SignEnv
from tests.helpers import ROOT, flatten_parameters, run_python_checked, wait_until

PYTHON_CONFIG = """
from torch import nn
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

class Activation(nn.Tanh):
    pass

hyperparams = {"default": {
    "policy": "sb3_dueling_per.policies.MlpPolicy",
    "n_timesteps": 150,
    "learning_rate": lambda progress: 1e-3 * progress,
    "policy_kwargs": {"activation_fn": Activation, "optimizer_class": RMSpropTFLike},
}}
"""


def load_parameters(path):
    return flatten_parameters(Agent.load(path).model)


def test_run_directory_has_all_files(doom_run):
    names = {"model.zip", "checkpoint.zip", "run.json", "settings.yml", "evaluation.json", "video.mp4", "report.html"}
    assert {path.name for path in doom_run.iterdir()} == names | {"logs", ".lock"}
    assert list(doom_run.glob("logs/*/events*"))
    assert "torch" in RunConfig.load(doom_run).versions
    last_row = read_learning_curve(doom_run)[-1]
    assert last_row[STEPS] == DuelingDoubleDQN.load(doom_run / "model.zip").num_timesteps == 400
    assert {SCORE, "rollout/true_return", "train/loss", "replay/priority_50"} <= last_row.keys()


def test_existing_or_locked_directory_is_rejected(train_new_run, run_failing_cli):
    directory = train_new_run()
    expected = (directory / "model.zip").read_bytes()
    assert "not empty" in run_failing_cli("train", "CartPole-v1", "--out", directory)
    assert "its seed is 0, not 3" in run_failing_cli("train", "--resume", "--out", directory, "--seed", 3)
    assert "its batch_size is 8, not 9" in run_failing_cli("train", "--resume", "--out", "run", "--set", "batch_size=9")
    with filelock.FileLock(directory / ".lock"):
        assert "Another trainer" in run_failing_cli("train", "--resume", "--out", directory, "--steps", 999)
    assert (directory / "model.zip").read_bytes() == expected
    assert RunConfig.load(directory).settings["n_timesteps"] == 150


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train DeadlyCoridor-v0", "did you mean 'DeadlyCorridor-v0'"),
        ("train --set learning_rte=1", "did you mean 'learning_rate'"),
        ("train --set skill=9", "skill must be an integer from 1 to 5"),
        ("train --set gamma", "KEY=VALUE"),
        ("train CartPole-v1 --set tau=10000", "target_update_interval=10000"),
        ("train CartPole-v1 --set callback=tests.cli.envs.StepLoggingCallback", "'key'"),
        ("train --seed 1 Pendulum-v1", "Discrete"),
        ("train --seed 1 1", "distinct"),
        ("train --seed 1 2.5", "an integer from 0"),
        ("train --steps -5", "at least 1"),
        ("train --steps 5 --minutes 1", "not allowed with"),
        ("train --resume", "no run under runs/"),
        ("train --conf-file missing.yml", "missing.yml"),
        ("train --init-from missing", "no run directory or model file at missing"),
        ("train --init-from pretrained --algo dueling_qrdqn", "dueling_dqn model"),
        ("train --init-from pretrained --set noisy=true", "noisy cannot be set"),
        ("evaluate .", "not a run directory"),
        ("watch --video film.avi", ".mp4 or .gif"),
    ],
)
def test_invalid_arguments_print_one_line_and_create_no_file(command, cause, run_failing_cli):
    assert cause in run_failing_cli(*command.split())
    assert not list(Path().iterdir())


def test_minutes_limit_training_and_drive_schedules(train_new_run):
    directory = train_new_run(steps=1, minutes=0.01)
    last_row = read_learning_curve(directory)[-1]
    assert last_row[MINUTES] >= 0.01
    assert last_row[STEPS] > 1
    assert DuelingDoubleDQN.load("run/model.zip")._current_progress_remaining < 0.5


def test_settings_file_of_run_reproduces_it(run_cli):
    overrides = ["--steps", "2e2", "--set", "gamma=0.9", "train_freq=(8, step)", "policy_kwargs.n_quantiles=4"]
    run_cli("train", SIGN, "--algo", "dueling_qrdqn", "--episodes", 1, *overrides)
    train_run(create_run(None, SIGN, algo="dueling_qrdqn", conf_file="runs/Sign-v0_1/settings.yml"))
    assert th.equal(load_parameters("runs/Sign-v0_1"), load_parameters("runs/Sign-v0_2"))


def test_python_config_trains_resumes_and_reproduces_after_its_deletion(resume_run):
    Path("config.py").write_text(PYTHON_CONFIG)
    train_run(create_run(Path("run"), SIGN, conf_file="config.py"))
    Path("config.py").unlink()
    train_run(create_run(Path("copy"), SIGN, conf_file="run/settings.yml"))
    assert th.equal(load_parameters("run"), load_parameters("copy"))
    resume_run(200)
    policy = Agent.load("run").model.policy
    assert (policy.activation_fn.__name__, type(policy.optimizer).__name__) == ("Activation", "RMSpropTFLike")


def test_policy_is_selected_for_wrapped_observation_space(train_new_run):
    wrapper = {"gymnasium.wrappers.TimeAwareObservation": {"flatten": False}}
    directory = train_new_run(10, "Taxi-v4", settings={"env_wrapper": [wrapper], "policy": None})
    assert RunConfig.load(directory).settings["policy"] == "MultiInputPolicy"


def test_callback_vec_env_wrapper_and_monitor_kwargs_take_effect(train_new_run):
    settings = {
        "callback": [{"tests.cli.envs.StepLoggingCallback": {"key": "custom/steps"}}],
        "vec_env_wrapper": "tests.cli.envs.VecFirstFeature",
        "monitor_kwargs": "dict(info_keywords=('step_count',))",
    }
    last_row = read_learning_curve(train_new_run(160, settings=settings))[-1]
    assert (last_row["custom/steps"], last_row["monitor/step_count"]) == (160, 10)
    assert Agent.load("run").model.observation_space.shape == (1,)


def test_eval_freq_keeps_best_model_and_reports_it_on_other_episodes(run_cli, train_new_run, monkeypatch):
    monkeypatch.setattr(SignEnv, "seeds", [])
    directory = train_new_run(240, eval_freq=40, eval_episodes=8, settings={"normalize": True})
    scores = {row[STEPS]: row[EVAL_SCORE] for row in read_learning_curve(directory) if EVAL_SCORE in row}
    assert list(scores) == [40, 80, 120, 160, 200, 240]
    assert len(set(scores.values())) > 1
    best_step = max(scores, key=lambda step: (scores[step], step))
    assert Agent.load("run/best_model.zip").model.num_timesteps == best_step
    assert read_metadata(directory / "best_model.zip")["selection_score"] == scores[best_step]

    earlier_seeds, SignEnv.seeds = set(SignEnv.seeds), []
    assert "best_model.zip: 8 new episodes" in run_cli("train", "--resume", "--out", "run", "--episodes", 8)
    assert len(set(SignEnv.seeds)) == 8
    assert earlier_seeds.isdisjoint(SignEnv.seeds)
    result = json.loads(run_cli("evaluate", "run/best_model.zip", "--episodes", 8, "--json"))
    assert result == json.loads(Path("run/best_evaluation.json").read_text())
    assert "Greedy score against steps" in Path("run/report.html").read_text(encoding="utf-8")

    train_new_run(240, directory="unevaluated", settings={"normalize": True})
    assert th.equal(load_parameters("run"), load_parameters("unevaluated"))


def test_resume_keeps_best_model_with_higher_score(train_new_run, resume_run, monkeypatch):
    train_new_run(40, eval_freq=40, eval_episodes=1)
    expected = Path("run/best_model.zip").read_bytes()
    monkeypatch.setattr(SignEnv.__init__, "__defaults__", (10, -1))  # negative rewards
    resume_run(80)
    assert read_learning_curve(Path("run"))[-1][EVAL_SCORE] < 0
    assert Path("run/best_model.zip").read_bytes() == expected


def test_init_from_copies_network_and_normalizer_and_resets_counters(train_new_run):
    source = Agent.load(train_new_run(algo="dueling_qrdqn", settings={"normalize": True}))
    directory = create_run(Path("tuned"), init_from="run", seeds=[5], overrides={"n_timesteps": 120, "n_steps": 3})
    initial = Agent.load(directory)
    assert th.equal(flatten_parameters(initial.model), flatten_parameters(source.model))
    train_run(directory)
    tuned = Agent.load(directory)
    assert isinstance(tuned.model, DuelingDoubleQRDQN)
    assert (tuned.model.num_timesteps, tuned.model.replay_buffer.n_steps, tuned.model.seed) == (120, 3, 5)
    assert (tuned.model.batch_size, tuned.model.final_n_steps) == (source.model.batch_size, None)
    assert tuned.model.exploration_initial_eps == source.model.exploration_final_eps
    assert tuned.normalizer.obs_rms.count > source.normalizer.obs_rms.count + 100
    assert not th.equal(flatten_parameters(tuned.model), flatten_parameters(source.model))


def test_init_from_pretrained_starts_at_its_weights():
    overrides = {"n_timesteps": 16, "n_envs": 1, "skill": 3, "learning_starts": 8}
    train_run(directory := create_run(init_from="pretrained", overrides=overrides))
    agent = Agent.load(directory)
    assert agent.settings["env_kwargs"] == {"skill": 3}
    assert 0 < (flatten_parameters(agent.model) - flatten_parameters(load_agent())).abs().max() < 0.01


def test_seeds_stop_and_resume_together_and_end_with_one_report(run_cli, run_failing_cli, capsys):
    def terminate_after_first_log_row():
        wait_until(lambda: any(path.stat().st_size for path in Path("my runs").glob("*/logs/*/progress.csv")))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate_after_first_log_row).start()
    status = main(["train", SIGN, "--seed", "7", "10", "--out", "my runs", "--jobs", "1", "--steps", "2e4"])
    stdout, stderr = capsys.readouterr()
    assert status == 128 + signal.SIGTERM
    assert stdout.startswith("[seed_7] ")
    assert stderr == "Saved. To resume: dueling-per train --resume --out 'my runs'\n"
    assert not Path("my runs/seed_10/logs").exists()
    assert "such as my runs/seed_7" in run_failing_cli("evaluate", "my runs")

    steps = Agent.load("my runs/seed_7").model.num_timesteps + 150
    stdout = run_cli(*shlex.split(stderr.partition("dueling-per")[2]), "--steps", steps, "--episodes", 5)
    runs = run_directory.list_seed_directories(Path("my runs"))
    models = [Agent.load(run).model for run in runs]
    assert [model.seed for model in models] == [7, 10]
    assert all(model.num_timesteps >= steps for model in models)
    score = np.mean([json.loads((run / "evaluation.json").read_text())["mean_score"] for run in runs])
    assert f"Interquartile mean of 2 seeds: score {score:.1f}" in stdout
    assert "Interquartile mean of 2 seeds" in Path("my runs/report.html").read_text(encoding="utf-8")


def test_bare_resume_selects_latest_run_of_any_env():
    first, second = create_run(None, SIGN), create_run(None, "CartPole-v1", seeds=[0, 1])
    os.utime(first / "run.json", (0, 0))
    Path("runs/notes").mkdir()
    assert run_directory.find_latest_run() == second == Path("runs/CartPole-v1_1")
    assert run_directory.find_latest_run("Sign-v0") == first


def test_format_1_cartpole_run_resumes(resume_run):
    shutil.copytree(ROOT / "tests/fixtures/format_1/cartpole", "run")
    resume_run(400)
    assert read_learning_curve(Path("run"))[-1][STEPS] == 400


def test_help_and_version_do_not_import_torch():
    output = run_python_checked("-X", "importtime", "-m", "sb3_dueling_per.cli", "--help")
    assert "examples:" in output
    assert " torch" not in output
    assert run_python_checked("-m", "sb3_dueling_per.cli", "--version").startswith("dueling-per 0.")


def test_commands_use_nothing_that_windows_lacks():
    code = """
import os, signal, sys
import filelock, numba, psutil, sb3_contrib, torch._dynamo  # these detect the platform from `sys.platform`
sys.modules |= dict.fromkeys(["fcntl", "resource", "termios", "pwd"])
del os.register_at_fork, os.fork, os.killpg, os.sched_getaffinity, os.sched_setaffinity, signal.SIGHUP, signal.SIGKILL
os.process_cpu_count = os.cpu_count
from sb3_dueling_per import load_agent
from sb3_dueling_per.cli import evaluate, export, main, report, watch
sys.exit(main("train tests.cli.envs:Sign-v0 --out run --steps 8 --episodes 1".split()))
"""
    run_python_checked("-c", code, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert Path("run/report.html").is_file()
