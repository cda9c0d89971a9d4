import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from doom_envs.vec_env import MAX_ENVS
from sb3_dueling_per import DuelingDoubleDQN, load_agent
from sb3_dueling_per.cli.parser import MAX_SEED
from sb3_dueling_per.experiments import progress
from sb3_dueling_per.experiments.agent import FIRST_SELECTION_SEED, Agent
from sb3_dueling_per.experiments.episodes import Episode
from sb3_dueling_per.experiments.evaluation import evaluate_agent, format_result, run_episodes, summarize_episodes
from sb3_dueling_per.experiments.logs import SCORE, SUCCESS_RATE, read_learning_curve
from sb3_dueling_per.experiments.statistics import estimate_interquartile_mean
from sb3_dueling_per.pretrained import PRETRAINED_WEIGHTS_PATH
from tests.cli.envs import ENDLESS, SIGN, SignEnv
from tests.helpers import CORRIDOR, ROOT, CounterEnv, run_python_checked


class AlternatingOutcomeWrapper(gym.Wrapper):
    """Ends each episode at its third step: in turn with a success, and with a truncation that lacks `is_success`."""

    episode_count = 0

    def step(self, action):
        observation, _, _, _, info = self.env.step(action)
        if info["step_count"] < 3:
            return observation, 0, False, False, info
        self.episode_count += 1
        is_success = self.episode_count % 2 == 1
        return observation, 0, is_success, not is_success, {"is_success": True} if is_success else {}


class LifeLossWrapper(gym.Wrapper):
    """Terminates after every step, and resets the env only when its own episode ends, as `EpisodicLifeEnv` does."""

    observation = None

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        self.observation = None if terminated else observation
        return observation, reward, True, False, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.observation is None else (self.observation, {})


def test_pretrained_agent_is_small_and_wins(run_cli):
    assert PRETRAINED_WEIGHTS_PATH.stat().st_size <= 2_000_000
    result = json.loads(run_cli("evaluate", "--episodes", 64, "--json", "--seed", 77))
    assert result["episodes"] == 64
    assert result["success_rate"] >= 0.92
    assert result["mean_score"] > 2150


def test_pretrained_agent_fine_tunes():
    with gym.make(CORRIDOR) as env:
        model = load_agent(env, learning_starts=0, train_freq=8, seed=0)
        observation, _ = env.reset(seed=0)
        before = model.q_values(observation)
        after = model.learn(64).q_values(observation)
    assert 0 < np.abs(after - before).max() < 0.5
    with pytest.raises(ValueError, match="default frames"):
        load_agent(gym.make(CORRIDOR, frame_stack=4))
    with pytest.raises(ValueError, match="frame_skip must be 4, not 2"):
        load_agent(gym.make(CORRIDOR, frame_skip=2))


def test_evaluate_reproduces_result_of_train_unless_seed_or_skill_differs(doom_run, run_cli):
    expected, command = json.loads((doom_run / "evaluation.json").read_text()), ["evaluate", "--episodes", 2, "--json"]
    assert json.loads(run_cli(*command, doom_run)) == expected
    assert len({run_cli(*command, *flags) for flags in ([], ["--seed", 1], ["--skill", 1])}) == 3


def test_episode_quota_does_not_favor_short_episodes():
    limits = iter([1, 9])
    envs = make_vec_env(lambda: gym.wrappers.TimeLimit(CounterEnv(), next(limits)), 2)
    assert sorted(episode.score for episode in run_episodes(DuelingDoubleDQN("MlpPolicy", envs), envs, 5)) == [
        1,
        1,
        1,
        9,
        9,
    ]


def test_summary_intervals():
    result = summarize_episodes([Episode(index % 2 * 2, index < 90, False) for index in range(100)])
    assert result["success_interval"] == pytest.approx([0.8256, 0.9448], abs=1e-4)
    assert result["score_interval"] == pytest.approx([1 - 0.196, 1 + 0.196], abs=0.03)


def test_interquartile_mean_ignores_outliers_and_aggregates_columns():
    scores = np.array([-1000, 0, 1, 2, 3, 6, 7, 1000])
    assert estimate_interquartile_mean(scores).value == 3
    columns = estimate_interquartile_mean(np.stack([scores, np.full(8, 5)], axis=1))
    np.testing.assert_allclose(columns, np.transpose([estimate_interquartile_mean(scores), [5, 5, 5]]))
    assert estimate_interquartile_mean([1, 3]) == (2, 1, 3)
    _, low, high = estimate_interquartile_mean(np.random.default_rng(0).normal(size=400))
    assert high - low == pytest.approx(2 * 1.96 * 1.09 / 20, rel=0.25)  # the standard error is 1.09 / sqrt(400)


def test_step_limit_ends_endless_episodes_and_is_reported(train_new_run, run_cli, capsys, monkeypatch):
    agent, first_step = Agent.load(train_new_run(8, ENDLESS)), SignEnv.total_steps
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0.01)
    assert "1 episode reached the step limit" in format_result(evaluate_agent(agent, 1))
    assert SignEnv.total_steps - first_step == 10_000
    assert "evaluated 0 of 1 episodes" in capsys.readouterr().err
    result = json.loads(run_cli("evaluate", "run", "--episodes", 3, "--max-episode-steps", 5, "--json"))
    assert (result["step_limit_episodes"], result["success_rate"]) == (3, None)


def test_default_step_limit_does_not_shorten_time_limit(train_new_run):
    agent = Agent.load(train_new_run(8, ENDLESS, settings={"env_kwargs.max_episode_steps": 7}))
    first_step = SignEnv.total_steps
    (episode,) = run_episodes(agent.model, agent.make_evaluation_env(1, default_max_episode_steps=3), 1)
    assert (SignEnv.total_steps - first_step, episode.reached_step_limit) == (7, False)


def test_episodes_that_wrapper_ends_are_counted_and_truncation_is_failure(train_new_run):
    directory = train_new_run(24, ENDLESS, settings={"env_wrapper": f"{__name__}.AlternatingOutcomeWrapper"})
    last_row, result = read_learning_curve(directory)[-1], evaluate_agent(Agent.load(directory), 16)
    assert last_row[SUCCESS_RATE] == result["success_rate"] == 0.5
    assert 0 < last_row[SCORE] <= 3
    assert 0 < result["mean_score"] <= 3  # the return beneath the wrapper


def test_life_loss_does_not_end_episode(train_new_run):
    agent = Agent.load(train_new_run(8, settings={"env_wrapper": f"{__name__}.LifeLossWrapper"}))
    first_step = SignEnv.total_steps
    evaluate_agent(agent, 1)
    assert SignEnv.total_steps - first_step == 10


def test_truncated_doom_episodes_are_failures(run_cli):
    result = json.loads(run_cli("evaluate", "--episodes", 1, "--json", "--set", "env_kwargs.max_episode_steps=3"))
    assert result["success_rate"] == 0


def test_evaluation_seeds_fit_numpy_and_are_disjoint_from_training(train_new_run, monkeypatch):
    agent = Agent.load(train_new_run(8))
    monkeypatch.setattr(SignEnv, "seeds", [])
    for seed in (0, 2**27 - 1, MAX_SEED):
        evaluate_agent(agent, 8, seed)
    assert MAX_SEED + MAX_ENVS < FIRST_SELECTION_SEED < min(SignEnv.seeds)
    assert max(SignEnv.seeds) == 2**32 - 1


def test_copied_model_file_keeps_env_settings_and_normalizer(train_new_run, run_cli):
    train_new_run(settings={"normalize": True, "env_kwargs.reward_scale": 100})
    expected = run_cli("evaluate", "run", "--episodes", 8)
    shutil.move("run/model.zip", "copy.zip")
    assert run_cli("evaluate", "copy", "--episodes", 8) == expected
    assert round(Agent.load("copy.zip").normalizer.ret_rms.count) > 100


@pytest.mark.parametrize("algorithm_class", [DuelingDoubleDQN, DQN, QRDQN])
def test_model_file_from_script_is_evaluated_with_adjacent_normalizer(algorithm_class, run_cli, run_failing_cli):
    envs = VecNormalize(make_vec_env(lambda: gym.make(SIGN), seed=0))
    model = algorithm_class("MlpPolicy", envs, buffer_size=100, seed=0).learn(40)
    model.save("model.zip")
    envs.save("vecnormalize.pkl")
    assert "--env" in run_failing_cli("evaluate", "model.zip")
    assert "(2,) != (4,)" in run_failing_cli("evaluate", "model.zip", "--env", "CartPole-v1")
    expected = evaluate_agent(Agent(model, SIGN, {}), 8)
    assert json.loads(run_cli("evaluate", "model.zip", "--env", SIGN, "--episodes", 8, "--json")) == expected


def test_unsuitable_model_file_is_rejected(run_failing_cli):
    PPO("MlpPolicy", gym.make(SIGN)).save("ppo.zip")
    Path("text.zip").write_text("text")
    DuelingDoubleDQN("CnnPolicy", gym.make(CORRIDOR, frame_skip=2)).save("doom.zip")
    assert "not a DQN or QR-DQN model" in run_failing_cli("evaluate", "ppo.zip", "--env", SIGN)
    assert "not a zip file" in run_failing_cli("evaluate", "text.zip", "--env", SIGN)
    assert "frame_skip=2" in run_failing_cli("evaluate", "doom.zip", "--env", CORRIDOR)
    assert Agent.load("doom.zip", CORRIDOR, overrides={"frame_skip": 2}).settings["env_kwargs"] == {"frame_skip": 2}


def test_zoo_run_directory_is_loaded_with_its_settings(run_cli):
    pytest.importorskip("rl_zoo3")
    flags = "--algo dueling_dqn --env Sign-v0 --gym-packages tests.cli.envs -n 40 --eval-freq 20 --eval-episodes 1"
    flags += " --env-kwargs reward_scale:100 -params normalize:True"
    run_python_checked("-m", "sb3_dueling_per.zoo", "train", *flags.split(), env=os.environ | {"PYTHONPATH": str(ROOT)})
    directory = Path("logs/dueling_dqn/Sign-v0_1")
    for path in (directory, directory / "best_model.zip"):
        assert json.loads(run_cli("evaluate", path, "--episodes", 4, "--json"))["mean_score"] > 10
        assert round(Agent.load(path).normalizer.ret_rms.count) == 40
