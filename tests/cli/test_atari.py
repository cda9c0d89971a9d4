"""`AtariVecEnv` against SB3's wrappers, which evaluation and video use."""

from contextlib import closing

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from sb3_dueling_per import DuelingDoubleDQN
from sb3_dueling_per.config.settings import read_settings
from sb3_dueling_per.experiments.atari import FIRE, AtariVecEnv, get_vector_env_kwargs
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.replay.buffer import DISCARD, TIMEOUT

ale_py = pytest.importorskip("ale_py")
BREAKOUT, INVADERS = "BreakoutNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"


def make_preset_envs(env_id, is_training, **overrides):
    envs = make_envs(env_id, read_settings(env_id, "dueling_dqn", overrides=overrides), 1, is_training=is_training)
    assert isinstance(envs.unwrapped, AtariVecEnv) == is_training
    envs.seed(0)
    return closing(envs)


def play_game(envs, select_action):
    """Return the observations, rewards, dones and infos up to the first game's end."""
    envs.reset()
    steps = []
    while not steps or "episode" not in steps[-1][3]:
        steps.append([batch[0] for batch in envs.step(np.array([select_action(len(steps))]))])
    return zip(*steps, strict=True)


def test_frames_rewards_and_score_equal_sb3s_in_lockstep(monkeypatch):
    """Without the random start, both play the same game. Space Invaders has rewards above 1, and three lives."""
    init = ale_py.AtariVectorEnv.__init__
    start_kwargs = {"noop_max": 0, "use_fire_reset": False}
    monkeypatch.setattr(
        ale_py.AtariVectorEnv, "__init__", lambda *args, **kwargs: init(*args, **kwargs, **start_kwargs)
    )
    wrapper = "stable_baselines3.common.atari_wrappers."
    wrappers = [f"{wrapper}{name}" for name in ("MaxAndSkipEnv", "WarpFrame", "ClipRewardEnv")]
    with make_preset_envs(INVADERS, True) as envs, make_preset_envs(INVADERS, False, env_wrapper=wrappers) as reference:
        assert (envs.observation_space, envs.action_space) == (reference.observation_space, reference.action_space)
        frames, rewards, dones, infos = play_game(envs, lambda _: FIRE)
        expected_frames, expected_rewards, _, expected_infos = play_game(reference, lambda _: FIRE)
    assert (rewards, sum(dones)) == (expected_rewards, 3)
    assert infos[-1]["episode"]["r"] == expected_infos[-1]["episode"]["r"] > sum(rewards) > 0
    first_end = dones.index(True)
    np.testing.assert_allclose(frames[:first_end], expected_frames[:first_end], atol=1)


@pytest.mark.parametrize("is_training", [False, True])
def test_each_life_is_episode_and_restarts_itself(is_training):
    with make_preset_envs(BREAKOUT, is_training) as envs:  # without FIRE, Breakout would wait for ever
        frames, _, dones, infos = play_game(envs, lambda step: 0 if step < 1000 else pytest.fail("no ball"))
    ends = np.flatnonzero(dones)
    assert len(ends) == 5
    for end in ends:
        assert not infos[end].get(TIMEOUT)
        assert infos[end]["terminal_observation"][..., 0].any()
        assert not frames[end][..., :3].any()  # a new stack
    assert [i for i, info in enumerate(infos) if info.get(DISCARD)] == (list(ends[:-1] + 1) if is_training else [])


@pytest.mark.parametrize("is_training", [False, True])
def test_frame_limit_truncates(is_training):
    with make_preset_envs("ALE/Pong-v5", is_training, **{"env_kwargs.max_num_frames_per_episode": 200}) as envs:
        _, _, dones, infos = play_game(envs, lambda _: 0)
    assert infos[-1][TIMEOUT]
    assert 40 <= len(dones) <= 50  # the random start takes up to 38 frames


@pytest.mark.parametrize(
    "overrides", [{"env_kwargs.mode": 1}, {"env_wrapper": []}, {"replay_buffer_class": "HerReplayBuffer"}]
)
def test_other_settings_keep_sb3s_wrappers(overrides):
    assert get_vector_env_kwargs(BREAKOUT, read_settings(BREAKOUT, "dueling_dqn", overrides=overrides)) is None


def test_scores_are_written_for_zoo_plots(tmp_path):
    kwargs = get_vector_env_kwargs(BREAKOUT, read_settings(BREAKOUT, "dueling_dqn"))
    with closing(AtariVecEnv(kwargs, 1, str(tmp_path))) as envs:
        *_, infos = play_game(envs, lambda _: 0)
    assert load_results(str(tmp_path)).r.tolist() == [infos[-1]["episode"]["r"]]


def test_seeded_training_overlaps_and_is_deterministic():
    models = []
    for _ in range(2):
        with make_preset_envs("ALE/Pong-v5", True) as envs:
            kwargs = {"buffer_size": 200, "batch_size": 2, "learning_starts": 20, "seed": 1}
            models.append(DuelingDoubleDQN("CnnPolicy", envs, **kwargs).learn(60))
    assert models[0]._training_env.supports_overlap
    np.testing.assert_array_equal(models[0]._last_obs, models[1]._last_obs)
    assert models[0].env_signature["frameskip"] == 1


def test_command_trains_on_vector_env_and_evaluates_on_sb3s_wrappers(run_cli, monkeypatch):
    steps, step_wait = [], AtariVecEnv.step_wait
    monkeypatch.setattr(AtariVecEnv, "step_wait", lambda envs: steps.append(1) or step_wait(envs))
    flags = [
        "--steps",
        80,
        "--episodes",
        1,
        "--max-episode-steps",
        60,
        "--set",
        "learning_starts=70",
        "buffer_size=200",
    ]
    assert "1 new episodes" in run_cli("train", BREAKOUT, *flags)
    assert len(steps) == 10
