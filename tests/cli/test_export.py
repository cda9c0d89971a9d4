from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.evaluation import select_greedy_actions
from sb3_dueling_per.pretrained import PRETRAINED_WEIGHTS_PATH
from tests.cli.envs import CHOICE


@pytest.fixture
def export_session(run_cli):
    onnxruntime = pytest.importorskip("onnxruntime")

    def create_session(*argv):
        run_cli("export", *argv, "--onnx", "agent.onnx")
        return onnxruntime.InferenceSession("agent.onnx")

    return create_session


def assert_session_matches_agent(session, agent, n_envs, step_count):
    with closing(agent.make_evaluation_env(n_envs)) as envs:
        observations, infos, dones = envs.reset(), None, None
        for _ in range(step_count):
            expected_actions, masks = select_greedy_actions(agent.model, envs, observations, infos, dones)
            raw = envs.get_original_obs() if agent.normalizer else observations
            inputs = (
                raw | {"image": raw["image"].transpose(0, 3, 1, 2)} if isinstance(raw, dict) else {"observation": raw}
            )
            actions, q_values = session.run(None, inputs if masks is None else inputs | {"action_masks": masks})
            np.testing.assert_allclose(q_values, agent.model.q_values(observations, masks), atol=1e-4)
            np.testing.assert_array_equal(actions, expected_actions)
            observations, _, dones, infos = envs.step(actions)


def test_onnx_matches_pretrained_agent_at_any_batch_size(export_session):
    session = export_session()
    for n_envs in (1, 3):
        assert_session_matches_agent(session, Agent.load(), n_envs, 40)
    assert [path.name for path in Path().iterdir()] == ["agent.onnx"]


def test_onnx_includes_vec_normalize_and_weights_export_rejects_it(train_new_run, export_session, run_failing_cli):
    train_new_run(algo="dueling_qrdqn", settings={"normalize": True})
    assert_session_matches_agent(export_session("run"), Agent.load("run"), 3, 5)
    assert "VecNormalize" in run_failing_cli("export", "run", "--weights", "weights.npz")


@pytest.mark.parametrize(
    ("actions", "masked"), [("offset", False), ("joint", True), ("branched", True), ("binary", False)]
)
def test_onnx_matches_model_for_action_space_and_masks(actions, masked, train_new_run, export_session):
    train_new_run(
        6, CHOICE, settings={"env_kwargs": {"actions": actions, "masked": masked}, "use_action_masks": masked}
    )
    assert_session_matches_agent(export_session("run"), Agent.load("run"), 3, 5)


def test_exported_weights_have_pretrained_format(run_cli):
    run_cli("export", "--weights", "weights")
    with np.load("weights", allow_pickle=False) as actual, np.load(PRETRAINED_WEIGHTS_PATH) as expected:
        np.testing.assert_equal(dict(actual), dict(expected))
