"""Pickling, and the migration from format 1."""

import copy
import pickle
import threading

import numpy as np
import pytest
from gymnasium import spaces

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.checkpoint import open_checkpoint, read_replay_buffer
from sb3_dueling_per.replay import frame_pool
from tests.helpers import ROOT, VECTOR, add_counting_transition, make_counting_buffer, make_image_space

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/format_1"


class LabeledBuffer(PrioritizedReplayBuffer):
    def __init__(self, label):
        super().__init__(4, VECTOR, spaces.Discrete(2), "cpu", alpha=0.3, max_priority_decay=0.5)
        self.label, self.history = label, []

    def reset(self):
        super().reset()
        self.history.clear()


class LockedBuffer(PrioritizedReplayBuffer):
    """Excludes an attribute from its state as SB3's HerReplayBuffer does."""

    def __getstate__(self):
        state = self.__dict__.copy()
        del state["lock"]
        return state


def copy_with_pickle(buffer):
    return pickle.loads(pickle.dumps(buffer, protocol=5))


def copy_with_read_only_buffers(buffer):
    pickle_buffers = []
    data = pickle.dumps(buffer, protocol=5, buffer_callback=pickle_buffers.append)
    return pickle.loads(data, buffers=[bytes(pickle_buffer.raw()) for pickle_buffer in pickle_buffers])


@pytest.mark.parametrize("copy_buffer", [copy_with_pickle, copy.deepcopy])
def test_subclass_and_extra_attributes_survive(copy_buffer):
    buffer = LabeledBuffer("expert")
    buffer.history.append(3)
    buffer.self_reference = buffer
    add_counting_transition(buffer, 7)
    loaded = copy_buffer(buffer)
    assert type(loaded) is LabeledBuffer
    assert (loaded.label, loaded.history, loaded.alpha, loaded.max_priority_decay) == ("expert", [3], 0.3, 0.5)
    assert loaded.self_reference is loaded
    assert vars(loaded).keys() == vars(buffer).keys()
    assert loaded.sample_arrays(1).observations.tolist() == [[7, 0]]


def test_copy_through_custom_getstate_owns_its_frames():
    buffer = LockedBuffer(1, VECTOR, spaces.Discrete(2), "cpu")
    buffer.lock = threading.Lock()
    add_counting_transition(buffer, 7)
    loaded = copy_with_pickle(buffer)
    for i in range(5):
        add_counting_transition(buffer, 10 * i)
    assert loaded.sample_arrays(1).observations.tolist() == [[7, 0]]


@pytest.mark.parametrize("copy_buffer", [copy_with_pickle, copy_with_read_only_buffers, copy.deepcopy])
def test_pool_grows_across_chunks_and_copies(copy_buffer, monkeypatch):
    monkeypatch.setattr(frame_pool, "_MAX_CHUNK_BYTES", 1000)
    buffer = PrioritizedReplayBuffer(60, make_image_space(3, 8, 8), spaces.Discrete(2), "cpu")
    images = np.random.default_rng(0).integers(256, size=(150, 2, 1, 3, 8, 8), dtype=np.uint8)
    images[:70] = 0  # one frame in total, and then six per transition
    for step, (obs, next_obs) in enumerate(images):
        buffer.add(obs, next_obs, [0], [0], [False], [{}])
        if step % 25 == 0:
            buffer = copy_buffer(buffer)
    batch = buffer.sample_arrays(60)
    np.testing.assert_array_equal(batch.observations, images[90:, 0, 0][batch.indices - 90])
    np.testing.assert_array_equal(batch.next_observations, images[90:, 1, 0][batch.indices - 90])


def test_copy_continues_with_same_priorities():
    buffer = make_counting_buffer(9, [0] * 4, n_steps=3)
    buffer.update_priorities([0], [50])
    buffers = [buffer, copy_with_pickle(buffer)]
    for each_buffer in buffers:
        add_counting_transition(each_buffer, 4)
    assert buffers[0].priorities.tolist() == buffers[1].priorities.tolist()
    assert buffers[1].priorities[2] == buffers[1].priorities[0] > 1


@pytest.mark.parametrize("name", ["cartpole", "corridor", "dict"])
def test_format_1_buffer_keeps_its_transitions_and_settings(name, monkeypatch):
    monkeypatch.setattr(frame_pool, "_MAX_CHUNK_BYTES", 1000)
    with open_checkpoint(FIXTURE_DIRECTORY / name) as archive:
        buffer = read_replay_buffer(archive)
        monkeypatch.setattr(PrioritizedReplayBuffer, "__setstate__", lambda self, state: vars(self).update(state))
        state = vars(read_replay_buffer(archive))
    assert (state["format"], buffer.max_priority_decay, buffer.action_mask_size) == (1, 1, 0)
    assert {key: getattr(buffer, key) for key in state["settings"]} == state["settings"]
    np.testing.assert_array_equal(buffer.priorities, state["priorities"])
    batch = buffer.sample_arrays(64)
    slots = batch.indices % buffer.capacity
    np.testing.assert_array_equal(batch.actions.ravel(), state["columns"]["actions"].ravel()[slots])
    for key, store in state["stores"].items():
        observations = batch.observations if key is None else batch.observations[key]
        assert observations.tobytes() == store["pool"][store["ids"][slots, 0]].tobytes()
    buffer.n_steps, buffer.gamma = 2, 0.5
    batch = buffer.sample_arrays(500)
    expected_links = state["columns"]["_linked"].ravel()[batch.indices % buffer.capacity]
    np.testing.assert_array_equal(batch.discounts.ravel() == 0.25, expected_links)


def test_newer_format_raises():
    buffer = make_counting_buffer(4, [0])
    with pytest.raises(ValueError, match="format 3"):
        buffer.__setstate__(buffer.__getstate__() | {"format": 3})
