"""Signals, exceptions and kills lose no trained model."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th

from doom_envs.engine import Engine
from sb3_dueling_per import DuelingDoubleDQN
from sb3_dueling_per.experiments import checkpointing, progress
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.experiments.evaluation import evaluate_run
from sb3_dueling_per.experiments.logs import STEPS, read_learning_curve
from sb3_dueling_per.experiments.model_files import save_model
from sb3_dueling_per.experiments.run_creation import prepare_resume
from sb3_dueling_per.experiments.run_directory import RunConfig
from sb3_dueling_per.experiments.training import train_run
from sb3_dueling_per.visualization.report import write_report
from tests.cli.envs import SIGN
from tests.helpers import flatten_parameters

SAVED_FILES = ("model.zip", "vecnormalize.pkl", "checkpoint.zip")


def load_checkpoint():
    return DuelingDoubleDQN.load_checkpoint("run", make_envs(SIGN, RunConfig.load(Path("run")).settings, 1))


def read_saved_files():
    return [Path("run", name).read_bytes() for name in SAVED_FILES]


def test_sigint_to_process_group_saves_and_resume_continues_from_saved_step(capsys):
    command = [sys.executable, "-m", "sb3_dueling_per.cli", "train", "--set", "n_envs=2", "learning_starts=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        while "steps" not in (line := process.stdout.readline()):
            assert line, process.stderr.read()
        os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGINT
    assert stderr == "Saved. To resume: dueling-per train --resume --out runs/DeadlyCorridor-v0_1\n"
    assert "\x1b" not in stdout
    directory = Path("runs/DeadlyCorridor-v0_1")
    saved_steps = DuelingDoubleDQN.load(directory / "model.zip").num_timesteps
    train_run(prepare_resume(overrides={"n_timesteps": saved_steps + 20}))
    assert f" {saved_steps + 2:,} steps" in capsys.readouterr().out.splitlines()[1]  # the first step of both envs
    steps = [row[STEPS] for row in read_learning_curve(directory)]
    assert steps[0] <= saved_steps < saved_steps + 20 == steps[-1]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_repeated_signal_saves_and_resume_trains_only_remaining_steps(
    signal_number, train_new_run, resume_run, inject_fault
):
    inject_fault(130, lambda _: [signal.raise_signal(signal_number) for _ in range(2)])
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    train_new_run(1000)
    assert signal.signal(signal_number, previous_handler) == signal.SIG_DFL
    saved = load_checkpoint()
    assert saved.num_timesteps == 130
    inject_fault(71, lambda _: pytest.fail("the resume repeated steps"))
    assert resume_run(200) is None
    resumed = load_checkpoint()
    assert resumed.num_timesteps == 200
    assert resumed.replay_buffer.size() >= saved.replay_buffer.size() + 70


def test_sighup_is_ignored_under_nohup(train_new_run, inject_fault):
    inject_fault(10, lambda _: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    train_new_run(40)
    signal.signal(signal.SIGHUP, previous_handler)
    assert load_checkpoint().num_timesteps == 40


@pytest.mark.parametrize("error_class", [KeyError, SystemExit])
def test_env_exception_saves_run(error_class, train_new_run, inject_fault):
    def raise_error(_):
        raise error_class("simulator failure")

    inject_fault(131, raise_error)
    with pytest.raises(error_class, match="saved in run"):
        train_new_run(1000)
    assert load_checkpoint().num_timesteps == 130


def test_closed_stdout_saves_run(train_new_run, inject_fault, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    stdout = os.fdopen(write_descriptor, "w")
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", stdout)
    inject_fault(30, lambda _: os.close(read_descriptor))
    with pytest.raises(BrokenPipeError):
        train_new_run(1000)
    with pytest.raises(BrokenPipeError):
        stdout.close()
    assert load_checkpoint().num_timesteps == 30


def test_repeated_engine_failures_save_run(monkeypatch, run_failing_cli):
    def kill_and_advance(engine, *args, advance=Engine.advance):
        os.kill(engine.process.pid, signal.SIGKILL)
        return advance(engine, *args)

    monkeypatch.setattr(Engine, "advance", kill_and_advance)
    assert "4 times in a row" in run_failing_cli("train", "--out", "run", "--set", "n_envs=1")
    assert DuelingDoubleDQN.load_checkpoint("run", "DeadlyCorridor-v0").num_timesteps == 3


def test_run_resumes_after_nan_observation(train_new_run, resume_run, inject_fault):
    inject_fault(120, lambda observation: observation.fill(np.nan))
    with pytest.raises(FloatingPointError):
        train_new_run(1000, settings={"normalize": True})
    assert load_checkpoint().num_timesteps == 119
    resume_run(200)
    assert flatten_parameters(Agent.load("run").model).isfinite().all()


@pytest.mark.parametrize("part", ["weight", "exp_avg", "obs_rms"])
def test_non_finite_state_does_not_replace_valid_files(part, train_new_run):
    directory = train_new_run(settings={"normalize": True})
    expected, model = read_saved_files(), load_checkpoint()
    weight = model.q_net.q_net[0].weight
    statistics = th.from_numpy(model.get_vec_normalize_env().obs_rms.var)
    {"weight": weight.data, "exp_avg": model.policy.optimizer.state[weight]["exp_avg"], "obs_rms": statistics}[part][
        0
    ] = np.nan
    with pytest.raises(FloatingPointError, match=part):
        save_model(model, RunConfig.load(directory), directory, with_checkpoint=True)
    assert read_saved_files() == expected


def test_failed_checkpoint_write_replaces_no_file(train_new_run, resume_run):
    train_new_run(settings={"normalize": True})
    expected = read_saved_files()
    Path("run/.checkpoint.zip.partial").symlink_to("missing/file")
    with pytest.raises(FileNotFoundError):
        resume_run(200)
    assert read_saved_files() == expected


@pytest.mark.parametrize("replaced_count", [0, 1, 2])
def test_kill_between_renames_leaves_consistent_run(replaced_count, train_new_run, resume_run, monkeypatch):
    train_new_run(120, settings={"normalize": True})
    snapshots = []

    def copy_and_replace(path, target, replace=Path.replace):
        if target.name in SAVED_FILES:
            snapshots.append(shutil.copytree("run", f"snapshot{len(snapshots)}"))
        return replace(path, target)

    with monkeypatch.context() as context:
        context.setattr(Path, "replace", copy_and_replace)
        resume_run(160)
    shutil.rmtree("run")
    shutil.move(snapshots[replaced_count], "run")
    agent = Agent.load("run")
    assert (agent.model.num_timesteps, round(agent.normalizer.ret_rms.count)) == (120, 120)
    assert load_checkpoint().num_timesteps == (160 if replaced_count else 120)
    resume_run(160)
    assert Agent.load("run").model.num_timesteps == 160
    assert round(pickle.loads(Path("run/vecnormalize.pkl").read_bytes()).ret_rms.count) == 160


def test_periodic_checkpoint_survives_abort(train_new_run, inject_fault, monkeypatch):
    monkeypatch.setattr(checkpointing, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpointing, "MAX_CHECKPOINT_TIME_FRACTION", np.inf)
    inject_fault(6, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train_new_run()
    assert load_checkpoint().num_timesteps == 5


def test_resume_without_checkpoint_continues_from_model_and_normalizer(train_new_run, resume_run):
    before = Agent.load(train_new_run(300, settings={"normalize": True}))
    Path("run/checkpoint.zip").unlink()
    resume_run(320)
    after = Agent.load("run")
    assert (after.model.num_timesteps, round(after.normalizer.ret_rms.count)) == (320, 320)
    assert th.equal(flatten_parameters(after.model), flatten_parameters(before.model))  # the replay is still refilling


def test_extending_finished_run_changes_weights(train_new_run, resume_run):
    before = flatten_parameters(Agent.load(train_new_run(settings={"learning_rate": "lin_1e-2"})).model)
    resume_run(300)
    assert (flatten_parameters(Agent.load("run").model) - before).abs().max() > 1e-3


def test_resume_keeps_every_log_and_drops_results_of_earlier_model(train_new_run, resume_run):
    directory = train_new_run(40)
    resume_run(80)
    evaluate_run(directory, 1)
    Path("run/video.mp4").write_bytes(b"earlier video")
    shutil.rmtree("run/logs/0000")
    expected_log = Path("run/logs/0001/progress.csv").read_bytes()
    resume_run(120)
    assert Path("run/logs/0001/progress.csv").read_bytes() == expected_log
    assert read_learning_curve(directory)[-1][STEPS] == 120
    write_report([directory], Path("report.html"))
    page = Path("report.html").read_text(encoding="utf-8")
    assert "not finished" in page
    assert "<video" not in page
