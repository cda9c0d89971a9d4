"""Run directories written by released versions load, give their recorded values and resume."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_dueling_per.cli import main
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.experiments.run_creation import prepare_resume
from sb3_dueling_per.experiments.training import train_run
from tests.helpers import ROOT, flatten_parameters


@pytest.fixture(params=["corridor", "quantiles", "noisy", "dict", "vec_normalize"])
def directory(request):
    return Path(shutil.copytree(ROOT / "tests/fixtures/format_1" / request.param, "run"))


def test_format_1_model_and_checkpoint_give_recorded_values(directory):
    expected, agent = np.load(directory / "expected.npz"), Agent.load(directory)
    parts = {name.partition(".")[2]: expected[name] for name in expected if name.startswith("observation")}
    observations = parts.get("", parts)
    with closing(make_envs(agent.env_id, agent.settings, agent.settings["n_envs"])) as envs:
        restored = type(agent.model).load_checkpoint(directory, envs)
        for model in (agent.model, restored):
            np.testing.assert_allclose(model.q_values(observations), expected["q_values"], atol=1e-5)
            actions = model.predict(observations, deterministic=True)[0]
            np.testing.assert_array_equal(actions, expected["q_values"].argmax(axis=1))
        np.testing.assert_array_equal(restored.replay_buffer.priorities, expected["priorities"])
        assert restored.num_timesteps == expected["num_timesteps"]
        restored.learning_rate = restored.lr_schedule = lambda _: 1e-3
        assert not th.equal(flatten_parameters(restored.learn(40)), flatten_parameters(agent.model))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_format_1_run_resumes(directory, has_checkpoint):
    if not has_checkpoint:
        (directory / "checkpoint.zip").unlink()
    before = Agent.load(directory).model
    steps = before.num_timesteps + before.learning_starts + 40
    assert train_run(prepare_resume(directory, overrides={"n_timesteps": steps})) is None
    after = Agent.load(directory).model
    assert steps <= after.num_timesteps < steps + 8
    assert after._n_updates > before._n_updates


def test_format_1_results_appear_in_report():
    directory = ROOT / "tests/fixtures/format_1/corridor"
    assert main(["report", str(directory)]) == 0
    score = json.loads((directory / "evaluation.json").read_text())["mean_score"]
    assert f"<td>{score:,.1f}" in Path("report.html").read_text(encoding="utf-8")
