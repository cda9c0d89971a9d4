from pathlib import Path

import pytest

from sb3_dueling_per.cli import main
from sb3_dueling_per.experiments.run_creation import create_run, prepare_resume
from sb3_dueling_per.experiments.training import train_run
from tests.cli.envs import SIGN, SignEnv


@pytest.fixture(scope="session")
def doom_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "a <b>run"
    flags = ["--steps", "400", "--episodes", "2", "--set", "n_envs=2", "learning_starts=300", "--tensorboard"]
    assert main(["train", "--out", str(directory), *flags]) == 0
    return directory


@pytest.fixture
def run_cli(capsys):
    """Run `dueling-per` in this process, assert that it succeeds, and return its stdout."""

    def run_command(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        stdout, stderr = capsys.readouterr()
        assert status == 0, stderr
        return stdout

    return run_command


@pytest.fixture
def run_failing_cli(capsys):
    """Run `dueling-per`, assert that it fails with a one-line error, and return that line."""

    def run_command(*argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as error:
            status = error.code
        stderr = capsys.readouterr().err
        assert status != 0
        assert stderr.startswith("error: ")
        assert stderr.count("\n") == 1
        return stderr

    return run_command


@pytest.fixture
def train_new_run():
    """Create and train a run without the final evaluation, video and report, and return its directory."""

    def train_run_directory(steps=150, env_id=SIGN, directory="run", settings={}, **kwargs):  # noqa: B006
        overrides = {"n_timesteps": steps, "policy_kwargs.net_arch": [8], "batch_size": 8} | settings
        directory = create_run(directory and Path(directory), env_id, overrides=overrides, **kwargs)
        train_run(directory)
        return directory

    return train_run_directory


@pytest.fixture
def resume_run():
    """Resume the run in `run/` with a budget of `steps`, and return the result of `train_run`."""
    return lambda steps: train_run(prepare_resume(Path("run"), overrides={"n_timesteps": steps}))


@pytest.fixture
def inject_fault(monkeypatch):
    """Call a function with the observation of the `step`-th `SignEnv` step from now."""
    monkeypatch.setattr(SignEnv, "faults", {})
    return lambda step, fault: SignEnv.faults.update({SignEnv.total_steps + step: fault})
