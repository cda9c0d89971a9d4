"""Memory use while filling, saving and loading a buffer."""

import pickle
import tracemalloc
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import doom_envs
from sb3_dueling_per import DuelingDoubleDQN, PrioritizedReplayBuffer
from sb3_dueling_per.checkpoint import read_replay_buffer
from sb3_dueling_per.replay import frame_pool
from tests.helpers import CORRIDOR, make_image_space

IMAGE_SPACE = make_image_space(4, 128, 128)


@contextmanager
def trace_allocations():
    """Yield an object whose `peak_bytes` is set on exit."""
    result = SimpleNamespace()
    tracemalloc.start()
    try:
        yield result
        result.peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def add_unstacked_images(buffer, count):
    images = np.random.default_rng(0).integers(256, size=(2, 1, *IMAGE_SPACE.shape), dtype=np.uint8)
    for step in range(count):
        buffer.add(*(images + np.uint8(step % 256)), [0], [0], [False], [{}])


@pytest.fixture
def buffer(monkeypatch):
    monkeypatch.setattr(frame_pool, "_MAX_CHUNK_BYTES", 2**19)
    buffer = PrioritizedReplayBuffer(1000, IMAGE_SPACE, spaces.Discrete(2), "cpu")
    add_unstacked_images(buffer, 301)
    pickle.loads(pickle.dumps(buffer, protocol=5))  # compiles the kernels outside the traced code
    return buffer


@pytest.mark.parametrize("is_single_array", [False, True])
def test_loading_and_growing_do_not_copy_frames(buffer, is_single_array, monkeypatch):
    state = buffer.__getstate__()
    if is_single_array:  # as in format 1
        state["_frame_stores"][None]["frames"] = [np.concatenate(state["_frame_stores"][None]["frames"])]
    monkeypatch.setattr(PrioritizedReplayBuffer, "__getstate__", lambda _: state)
    with zipfile.ZipFile("checkpoint.zip", "w") as archive:
        archive.writestr("replay.pkl", pickle.dumps(buffer, protocol=5))
    with trace_allocations() as allocations, zipfile.ZipFile("checkpoint.zip") as archive:
        loaded = read_replay_buffer(archive)
        add_unstacked_images(loaded, 20)
    assert buffer.nbytes < loaded.nbytes < allocations.peak_bytes < 1.1 * loaded.nbytes


def test_unstacked_images_that_cannot_fit_raise_early(monkeypatch):
    monkeypatch.setattr(frame_pool, "_MAX_CHUNK_BYTES", 2**19)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000_000))
    buffer = PrioritizedReplayBuffer(1000, IMAGE_SPACE, spaces.Discrete(2), "cpu")
    with pytest.raises(MemoryError, match=r"Lower buffer_size to 4\d\d or less"):
        add_unstacked_images(buffer, 50)
    assert buffer.sample(4).observations.shape == (4, *IMAGE_SPACE.shape)


def test_corridor_stores_one_frame_per_transition_and_saves_without_copy():
    with closing(doom_envs.make_vec_env(CORRIDOR, 2, frame_stack=4)) as envs:
        model = DuelingDoubleDQN("CnnPolicy", envs, learning_starts=10**6, seed=0).learn(2000)
    assert model.replay_buffer.nbytes / 2000 < 1.15 * 36 * 80
    with trace_allocations() as allocations:
        model.save_replay_buffer("replay.pkl")
        model.save_checkpoint("run")
    assert Path("replay.pkl").stat().st_size < 1.15 * 2000 * 36 * 80
    assert allocations.peak_bytes < model.replay_buffer.nbytes
