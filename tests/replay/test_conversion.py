import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.replay import conversion
from sb3_dueling_per.replay.buffer import TIMEOUT
from sb3_dueling_per.replay.conversion import copy_transitions
from tests.helpers import VECTOR, make_image_space

ACTION_SPACE = spaces.Discrete(1000)
DICT_SPACE = spaces.Dict(image=make_image_space(5, 5, 2), state=spaces.Discrete(250))


class RecordingBuffer(PrioritizedReplayBuffer):
    add_count = 0

    def add(self, *args):
        self.add_count += 1
        super().add(*args)


def make_observations(space, values):
    if isinstance(space, spaces.Dict):
        return {key: make_observations(subspace, values) for key, subspace in space.items()}
    return np.stack([np.full(space.shape, value, space.dtype) for value in values])


def generate_rows(space, row_count, discontinuity_rate=0.15):
    """Arguments of `add` for two envs, with terminations, timeouts and discontinuities. Actions count transitions."""
    rng, values = np.random.default_rng(0), np.array([0, 100])
    for row in range(row_count):
        dones = rng.random(2) < 0.3
        infos = [{TIMEOUT: done and rng.random() < 0.5} for done in dones]
        observations = make_observations(space, values), make_observations(space, values + 1)
        yield *observations, np.array([2 * row, 2 * row + 1]), rng.random(2), dones, infos
        values = values + 1 + (dones | (rng.random(2) < discontinuity_rate))


def sample_all(buffer):
    np.random.seed(0)
    batch = buffer.sample_arrays(buffer.size() * buffer.n_envs)
    assert len(set(batch.indices)) == len(batch.indices)
    return batch._asdict()


@pytest.mark.parametrize("target_class", [PrioritizedReplayBuffer, RecordingBuffer])
@pytest.mark.parametrize(("row_count", "target_row_count"), [(13, 20), (20, 20), (47, 30), (47, 8)])
@pytest.mark.parametrize(
    ("source_class", "space"), [(ReplayBuffer, VECTOR), (NStepReplayBuffer, VECTOR), (DictReplayBuffer, DICT_SPACE)]
)
def test_copy_equals_adding_newest_rows(source_class, space, row_count, target_row_count, target_class, monkeypatch):
    monkeypatch.setattr(conversion, "_MAX_BLOCK_BYTES", 120)
    source = source_class(40, space, ACTION_SPACE, "cpu", 2)
    target, expected = (target_class(2 * target_row_count, space, ACTION_SPACE, "cpu", 2, n_steps=3) for _ in range(2))
    rows = list(generate_rows(space, row_count))
    for row in rows:
        source.add(*row)
    for row in rows[-min(20, target_row_count) :]:
        expected.add(*row)
    source_state = pickle.dumps(source)
    copy_transitions(source, target)
    np.testing.assert_equal(sample_all(target), sample_all(expected))
    assert set(sample_all(target)["dones"].ravel()) == {0, 1}
    assert pickle.dumps(source) == source_state
    assert getattr(target, "add_count", None) == getattr(expected, "add_count", None)


@pytest.mark.parametrize(("row_count", "first_row"), [(13, 0), (20, 1), (47, 28)])
def test_optimize_memory_usage_skips_overwritten_row(row_count, first_row):
    source = ReplayBuffer(40, VECTOR, ACTION_SPACE, "cpu", 2, True, handle_timeout_termination=False)
    target = PrioritizedReplayBuffer(40, VECTOR, ACTION_SPACE, "cpu", 2)
    for row in generate_rows(VECTOR, row_count, discontinuity_rate=0):
        source.add(*row)
    copy_transitions(source, target)
    batch = sample_all(target)
    assert batch["actions"].ravel().tolist() == list(range(2 * first_row, 2 * row_count))
    is_nonterminal = batch["dones"].ravel() == 0
    assert (batch["next_observations"] == batch["observations"] + 1)[is_nonterminal].all()


def test_returns_do_not_extend_into_later_transitions():
    source, target = (cls(9, VECTOR, ACTION_SPACE, "cpu") for cls in (ReplayBuffer, PrioritizedReplayBuffer))
    row = np.zeros((1, 2)), np.zeros((1, 2)), np.array([0]), [1], [False], [{}]
    source.add(*row)
    copy_transitions(source, target)
    target.n_steps = 2
    target.add(*row)
    assert sample_all(target)["rewards"].tolist() == [[1], [1]]


def test_non_finite_source_leaves_target_empty(monkeypatch):
    monkeypatch.setattr(conversion, "_MAX_BLOCK_BYTES", 64)
    source, target = (cls(40, VECTOR, ACTION_SPACE, "cpu", 2) for cls in (ReplayBuffer, PrioritizedReplayBuffer))
    for row in generate_rows(VECTOR, 15):
        source.add(*row)
    source.observations[10, 1, 0] = np.nan
    with pytest.raises(FloatingPointError, match="Env 1 returned nan"):
        copy_transitions(source, target)
    assert (target.size(), target.can_sample) == (0, False)


def test_incompatible_buffers_raise():
    source, target = (cls(8, VECTOR, ACTION_SPACE, "cpu", 2) for cls in (ReplayBuffer, PrioritizedReplayBuffer))
    with pytest.raises(ValueError, match="n_envs is 2, but the target buffer's is 1"):
        copy_transitions(source, PrioritizedReplayBuffer(8, VECTOR, ACTION_SPACE))
    with pytest.raises(ValueError, match="has no action masks"):
        copy_transitions(source, PrioritizedReplayBuffer(8, VECTOR, ACTION_SPACE, n_envs=2, action_mask_size=1000))
    with pytest.raises(TypeError, match="not a PrioritizedReplayBuffer"):
        copy_transitions(target, target)
    target.add(*next(generate_rows(VECTOR, 1)))
    with pytest.raises(ValueError, match="must be empty"):
        copy_transitions(source, target)
    assert target.size() == 1
