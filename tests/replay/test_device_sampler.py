"""The device sampler gives the host sampler's batches for the same random numbers."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.replay import device_sampler
from sb3_dueling_per.replay.buffer import ACTION_MASK, NEXT_ACTION_MASK
from sb3_dueling_per.replay.device_sampler import DeviceSampler
from tests.helpers import VECTOR, make_image_space

DEVICE = th.device("cuda" if th.cuda.is_available() else "cpu")
SPACES = {
    "vector": VECTOR,
    "discrete": spaces.Discrete(50),
    "channels_first": make_image_space(3, 5, 7),
    "channels_last": make_image_space(5, 7, 3),
    "dict": spaces.Dict(b=spaces.Box(0, 1, (3,), np.float64), a=make_image_space(2, 5, 7), c=spaces.MultiBinary(3)),
}
N_ENVS = 2


def add_random_rows(buffer, row_count):
    def sample_observations():
        samples = [buffer.observation_space.sample() for _ in range(N_ENVS)]
        is_dict = isinstance(samples[0], dict)
        return {key: np.stack([each[key] for each in samples]) for key in samples[0]} if is_dict else np.stack(samples)

    observations = sample_observations()
    for _ in range(row_count):
        next_observations, (actions, dones) = sample_observations(), np.random.randint(2, size=(2, N_ENVS))
        infos = [{ACTION_MASK: np.random.rand(2) < 0.5, NEXT_ACTION_MASK: np.ones(2, bool)} for _ in range(N_ENVS)]
        buffer.add(observations, next_observations, actions, np.random.rand(N_ENVS), dones, infos)
        observations = next_observations


@pytest.mark.parametrize("max_bytes", [0, 15_000, 10**9], ids=["host", "outgrows_device", "device"])
@pytest.mark.parametrize("name", SPACES)
def test_batches_match_host_sampler(name, max_bytes, monkeypatch):
    monkeypatch.setattr(device_sampler, "UPLOAD_BLOCK_BYTES", 200)
    np.random.seed(0)
    SPACES[name].seed(0)
    buffer = PrioritizedReplayBuffer(
        200, SPACES[name], spaces.Discrete(2), DEVICE, N_ENVS, n_steps=3, action_mask_size=2
    )
    sampler = DeviceSampler(buffer, DEVICE, max_bytes)
    # The counts wrap around the buffer within one upload and across several. `None` resets the buffer.
    for seed, row_count in enumerate([1, 0, 3, 40, 70, 1, 250, 30, None, 5]):
        if row_count is None:
            buffer.reset()
        add_random_rows(buffer, 2 if row_count is None else row_count)
        batches = []
        for sample in (sampler.sample, buffer.sample):
            np.random.seed(seed)
            batches.append(sample(16 + seed % 2))
        th.testing.assert_close(*(batch._asdict() for batch in batches), rtol=0, atol=0)
        buffer.update_priorities(batches[0].indices, np.random.rand(len(batches[0].indices)))
        assert sum(frames.nbytes for frames in sampler._frames.values()) <= max_bytes
        assert sampler._frames or max_bytes < 10**9
