import re
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.replay.buffer import NEXT_ACTION_MASK
from sb3_dueling_per.replay.demonstrations import iterate_transitions
from tests.helpers import VECTOR, make_image_space

ACTION_SPACE = spaces.Discrete(3, start=-1)


def make_episode(step_count, episode_id=0, is_terminated=True, **fields):
    return {
        "observations": [[episode_id, step] for step in range(step_count + 1)],
        "actions": np.arange(step_count) % 3 - 1,
        "rewards": np.ones(step_count),
        "terminations": [False] * (step_count - 1) + [is_terminated],
        "action_masks": np.ones((step_count + 1, 3), np.int8),
    } | fields


def fill_buffer(episodes, observation_space, action_space, n_envs=1, action_mask_size=0, **kwargs):
    buffer = PrioritizedReplayBuffer(
        300, observation_space, action_space, "cpu", n_envs, action_mask_size=action_mask_size, **kwargs
    )
    for transitions in iterate_transitions(episodes, observation_space, action_space, n_envs, action_mask_size):
        buffer.add(*transitions)
    return buffer


def sample_all(buffer):
    """Stratified sampling of equal priorities returns each transition once, in slot order."""
    return buffer.sample_arrays(np.count_nonzero(buffer.priorities))


@pytest.mark.parametrize(("n_envs", "row_count"), [(1, 15), (2, 8), (6, 7)])
def test_each_step_is_stored_once_with_its_n_step_return(n_envs, row_count):
    step_counts = [2, 7, 1, 5]
    episodes = (SimpleNamespace(**make_episode(count, i, i % 2 == 0)) for i, count in enumerate(step_counts))
    buffer = fill_buffer(episodes, VECTOR, ACTION_SPACE, n_envs, n_steps=3, gamma=1)
    assert buffer.size() == row_count
    batch = buffer.sample_arrays(200)
    fields = batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones
    expected = {
        (i, step, step % 3 - 1, end - step, i, end, end == count and i % 2 == 0)
        for i, count in enumerate(step_counts)
        for step in range(count)
        for end in [min(step + 3, count)]
    }
    assert set(map(tuple, np.hstack(fields).tolist())) == expected
    assert np.count_nonzero(buffer.priorities) == sum(step_counts)


def test_channels_last_images_in_dict_are_transposed():
    space = spaces.Dict(image=make_image_space(3, 4, 5), state=spaces.Discrete(9))
    images = np.random.default_rng(0).integers(256, size=(3, 4, 5, 3))
    episode = make_episode(2, observations={"image": images, "state": [4, 5, 6]})
    batch = sample_all(fill_buffer([episode], space, ACTION_SPACE, n_envs=2))
    np.testing.assert_array_equal(batch.observations["image"], images[:2].transpose(0, 3, 1, 2))
    assert batch.next_observations["state"].tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("action_space", "action", "mask"),
    [
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), [6, -1], [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(2), [1, 0], [0, 1, 1, 0]),
    ],
)
def test_multidimensional_masks_use_concatenated_layout(action_space, action, mask):
    episode = make_episode(1, actions=[action], action_masks=[mask, np.logical_not(mask)])
    batch = sample_all(fill_buffer([episode], VECTOR, action_space, action_mask_size=len(mask)))
    assert (batch.actions.tolist(), batch.action_masks.tolist()) == ([action], [mask])
    assert (batch.next_action_masks == ~batch.action_masks).all()
    episode["action_masks"][0] = [*mask[:2], 0, 1, *mask[4:]]
    with pytest.raises(ValueError, match=re.escape(f"episodes[0].actions[0, 1]={action[1]} is invalid under")):
        iterate_transitions([episode], VECTOR, action_space, 1, len(mask))


def test_empty_terminal_mask_is_replaced_without_modifying_input():
    masks = np.array([[True, False, False], [False] * 3])
    [(*_, infos)] = iterate_transitions([make_episode(1, action_masks=masks)], VECTOR, ACTION_SPACE, 1, 3)
    assert infos[0][NEXT_ACTION_MASK].all()
    assert not masks[1].any()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"observations": np.zeros((2, 2))}, ".observations has shape (2, 2), expected (3, 2)"),
        ({"observations": [[0, 0], [0, np.nan], [0, 0]]}, ".observations[1, 1]=nan is not a finite float32"),
        ({"observations": [[0, 0], [0], [0, 0]]}, ".observations is not an array"),
        ({"observations": {"state": [0]}}, ".observations must be an array of numbers, not a dict"),
        ({"rewards": [0, 1e300]}, ".rewards[1]=1e+300 is not a finite float32"),
        ({"rewards": []}, ".rewards has shape (0,)"),
        ({"actions": [0, 2]}, ".actions[1]=2 is outside Discrete(3, start=-1)"),
        ({"actions": [0.5, 0]}, ".actions[0]=0.5 is not a valid int64"),
        ({"terminations": None}, ".terminations is missing"),
        ({"terminations": [True, True]}, ".terminations[0]=True ends the episode before its last step"),
        ({"truncations": [1, 0]}, ".truncations[0]=True ends the episode before its last step"),
        ({"action_masks": None}, " has neither action_masks nor infos['action_mask']"),
        ({"action_masks": np.ones((2, 3))}, ".action_masks has shape (2, 3), expected (3, 3)"),
        ({"action_masks": [[1, 1, 1], [1, 0, 1], [1, 1, 1]]}, ".actions[1]=0 is invalid under"),
        ({"action_masks": [[1] * 3, [1] * 3, [0] * 3], "terminations": [0, 0]}, ".action_masks[2] has no valid action"),
    ],
)
def test_invalid_episode_raises_before_first_transition(fields, message):
    with pytest.raises(ValueError, match=re.escape(f"episodes[1]{message}")):
        iterate_transitions([make_episode(2), make_episode(2, **fields)], VECTOR, ACTION_SPACE, 1, 3)


@pytest.mark.parametrize(
    ("space", "observations", "message"),
    [
        (spaces.Discrete(4), [0, 4], "[1]=4 is outside Discrete(4)"),
        (make_image_space(1, 2, 2), np.full((2, 1, 2, 2), 0.5), "[0, 0, 0, 0]=0.5 is not a valid uint8"),
        (spaces.Dict(state=VECTOR), {"other": [0, 0]}, " has the keys ['other'], expected a dict of arrays"),
    ],
)
def test_observations_outside_space_raise(space, observations, message):
    with pytest.raises(ValueError, match=re.escape(f"episodes[0].observations{message}")):
        iterate_transitions([make_episode(1, observations=observations)], space, ACTION_SPACE, 1)


def test_invalid_collection_raises():
    with pytest.raises(TypeError, match="must be a list of episodes"):
        iterate_transitions(make_episode(2), VECTOR, ACTION_SPACE, 1)
    with pytest.raises(ValueError, match="episodes is empty"):
        iterate_transitions([], VECTOR, ACTION_SPACE, 1)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minari_dataset_with_masks_in_infos(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, records = gym.make("Taxi-v4"), []
    env.action_space.seed(0)
    for seed in range(2):
        observation, info = env.reset(seed=seed)
        record = minari.data_collector.EpisodeBuffer(
            observations=[observation], actions=[], infos={"action_mask": [info["action_mask"]]}
        )
        for step in range(5):
            record.actions.append(env.action_space.sample(info["action_mask"]))
            observation, reward, terminated, _, info = env.step(record.actions[-1])
            record.observations.append(observation)
            record.rewards.append(reward)
            record.terminations.append(terminated)
            record.truncations.append(step == 4)
            record.infos["action_mask"].append(info["action_mask"])
        records.append(record)
    minari.create_dataset_from_buffers("taxi/random-v0", records, env)

    dataset = minari.load_dataset("taxi/random-v0")
    batch = sample_all(fill_buffer(dataset, env.observation_space, env.action_space, action_mask_size=6))
    assert batch.observations.ravel().tolist() == [state for record in records for state in record.observations[:-1]]
    assert batch.actions.ravel().tolist() == [action for record in records for action in record.actions]
    expected_masks = [env.unwrapped.action_mask(state) for state in batch.next_observations.ravel()]
    np.testing.assert_array_equal(batch.next_action_masks, expected_masks)
    assert not batch.dones.any()
