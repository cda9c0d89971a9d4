import pickle
import re

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_dueling_per import PrioritizedReplayBuffer
from sb3_dueling_per.replay.buffer import ACTION_MASK, DISCARD, NEXT_ACTION_MASK, OFF_POLICY, TIMEOUT
from tests.helpers import VECTOR, add_counting_transition, make_counting_buffer, make_image_space

ACTION_SPACE = spaces.Discrete(2)


@pytest.fixture(autouse=True)
def seed_numpy():
    np.random.seed(0)


def get_sampled_return(buffer, transition):
    batch = buffer.sample(200)
    row = batch.observations[:, 0].tolist().index(transition)
    return tuple(
        field[row, 0].item() for field in (batch.rewards, batch.discounts, batch.next_observations, batch.dones)
    )


def test_three_step_return():
    buffer = make_counting_buffer(10, [1, 2, 4], n_steps=3, gamma=0.5)
    assert get_sampled_return(buffer, 0) == (3, 0.125, 3, 0)
    assert get_sampled_return(buffer, 1) == (4, 0.25, 3, 0)


@pytest.mark.parametrize(("end", "done"), [("timeout", 0), ("termination", 1)])
def test_timeout_bootstraps_and_termination_does_not(end, done):
    buffer = make_counting_buffer(10, [1, 2, 4], {1: end}, n_steps=3, gamma=0.5)
    assert get_sampled_return(buffer, 0) == (2, 0.25, 2, done)


def test_frequencies_and_weights_follow_the_priorities_with_alpha_applied_once():
    buffer = make_counting_buffer(11, [0] * 11, alpha=0.5, beta=0.7, eps=1)
    roots = np.arange(1, 12)
    buffer.update_priorities(np.arange(11), -(roots**2 - 1.0))
    assert buffer.priorities == pytest.approx(roots)
    sampled_indices = np.concatenate([buffer.sample_arrays(4).indices for _ in range(10_000)])
    assert np.bincount(sampled_indices) / len(sampled_indices) == pytest.approx(roots / 66, abs=0.004)
    batch = buffer.sample(64)
    expected = (11 * roots[batch.indices] / 66) ** -0.7
    assert batch.weights.shape == (64, 1)
    assert batch.weights[:, 0].numpy() == pytest.approx(expected / expected.mean(), rel=1e-5)


def test_transition_gets_max_priority_when_its_return_is_complete():
    buffer = make_counting_buffer(10, [0, 0], alpha=1, eps=1, n_steps=2)
    buffer.update_priorities([0, 1], [8, 0])
    add_counting_transition(buffer, 2)
    assert buffer.priorities.tolist() == [9, 9, 5]


def test_update_skips_overwritten_transition():
    buffer = make_counting_buffer(4, [0] * 4, alpha=1, eps=1)
    stale_indices = buffer.sample(4).indices
    add_counting_transition(buffer, 4)
    assert sorted(buffer.sample(4).indices) == [1, 2, 3, 4]
    buffer.update_priorities(stale_indices, np.full(4, 6.0))
    assert buffer.priorities.tolist() == [1, 7, 7, 7]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_td_error_or_reward_changes_nothing(value):
    buffer = make_counting_buffer(4, [0, 0])
    initial_state = pickle.dumps(buffer)
    with pytest.raises(FloatingPointError, match="TD error"):
        buffer.update_priorities([0, 1], [5, value])
    with pytest.raises(FloatingPointError, match="reward"):
        add_counting_transition(buffer, 2, value)
    assert pickle.dumps(buffer) == initial_state


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="empty"):
        make_counting_buffer(4, []).sample(1)
    with pytest.raises(IndexError, match=r"indices\[0\]=1 is outside"):
        make_counting_buffer(4, [0]).update_priorities([1], [1])
    with pytest.raises(ValueError, match="alpha must be a number at least 0 and at most 1"):
        make_counting_buffer(4, [], alpha=-1)
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB"):
        PrioritizedReplayBuffer(10**12, VECTOR, ACTION_SPACE)


def test_invalid_assigned_n_steps_raises():
    buffer = make_counting_buffer(4, [0])
    buffer.n_steps = 0
    with pytest.raises(ValueError, match="n_steps must be an integer, at least 1"):
        buffer.sample(1)


def test_n_steps_and_gamma_can_change_between_samples():
    buffer = make_counting_buffer(10, [1, 2, 4])
    buffer.n_steps, buffer.gamma = 3, 0.5
    assert get_sampled_return(buffer, 0) == (3, 0.125, 3, 0)
    buffer.n_steps, buffer.gamma = 2, 0.25
    assert get_sampled_return(buffer, 0) == (1.5, 0.0625, 2, 0)


def test_each_transition_gets_max_priority_once_while_n_steps_changes():
    buffer = make_counting_buffer(10, [0] * 4, alpha=1, eps=1, n_steps=4)
    buffer.update_priorities([0], [8])
    buffer.n_steps = 1
    add_counting_transition(buffer, 4)
    assert buffer.priorities.tolist() == [9] * 5
    buffer.update_priorities(np.arange(5), [8, 0, 0, 0, 0])
    buffer.n_steps = 3
    add_counting_transition(buffer, 5)
    assert buffer.priorities.tolist() == [9, 1, 1, 1, 1, 13 / 5]


@pytest.mark.parametrize(
    ("kwargs", "update_count", "expected"), [({}, 99, 5e5), ({}, 2000, 2), ({"max_priority_decay": 1}, 2000, 1e6)]
)
def test_entry_priority_decays_after_outlier(kwargs, update_count, expected):
    buffer = make_counting_buffer(4, [0], alpha=1, eps=1, **kwargs)
    buffer.update_priorities([0], [1e6])
    for _ in range(update_count):
        buffer.update_priorities([0], [1])
    add_counting_transition(buffer, 1)
    assert buffer.priorities[1] == pytest.approx(expected, rel=0.01)


def test_update_of_only_overwritten_transitions_keeps_entry_priority():
    buffer = make_counting_buffer(2, [0] * 3, max_priority_decay=0)
    buffer.update_priorities([0], [5])
    add_counting_transition(buffer, 3)
    assert buffer.priorities.tolist() == [1, 1]


def test_set_alpha_rescales_priorities_and_keeps_discarded_transitions_at_zero():
    buffer = make_counting_buffer(4, [0], alpha=1, eps=1)
    buffer.add(np.zeros((1, 2)), np.zeros((1, 2)), [0], [0], [False], [{DISCARD: True}])
    buffer.update_priorities([0], [8])
    buffer.set_alpha(0.5)
    add_counting_transition(buffer, 2)
    assert buffer.priorities.tolist() == [3, 0, 3]
    buffer.set_alpha(0)
    assert buffer.priorities.tolist() == [1, 0, 1]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("argument_index", [0, 1])
@pytest.mark.parametrize(
    ("key", "value"), [("vector", np.nan), ("vector", -np.inf), ("vector", 1e300), ("image", np.nan)]
)
def test_non_finite_observation_is_not_stored(key, value, argument_index):
    space = spaces.Dict(image=make_image_space(4, 4, 2), vector=VECTOR)
    buffer = PrioritizedReplayBuffer(3, space, ACTION_SPACE, "cpu", n_envs=3)
    observations = [{name: np.zeros((3, *subspace.shape)) for name, subspace in space.items()} for _ in range(2)]
    buffer.add(*observations, [0] * 3, [0] * 3, [False] * 3, [{}] * 3)
    initial_state = pickle.dumps(buffer)
    observations[0]["image"] += 1
    observations[argument_index][key][1, -1] = value
    with pytest.raises(FloatingPointError, match=rf"Env 1 returned \S+ in observation\['{key}'\]"):
        buffer.add(*observations, [1] * 3, [1] * 3, [False] * 3, [{}] * 3)
    assert pickle.dumps(buffer) == initial_state


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({ACTION_MASK: [1, 1]}, "infos[0] has no 'replay_next_action_mask'"),
        ({ACTION_MASK: [1], NEXT_ACTION_MASK: [1, 1]}, "infos[0]['replay_action_mask'] has shape (1,), expected (2,)"),
    ],
)
def test_invalid_action_mask_raises(info, message):
    buffer = make_counting_buffer(4, [], action_mask_size=2)
    with pytest.raises(ValueError, match=re.escape(message)):
        buffer.add(np.zeros((1, 2)), np.zeros((1, 2)), [0], [0], [False], [info])
    assert buffer.size() == 0


def test_action_masks_take_one_bit_per_action():
    buffers = [make_counting_buffer(4, [], action_mask_size=size) for size in (0, 800)]
    info = dict.fromkeys((ACTION_MASK, NEXT_ACTION_MASK), np.ones(800, bool))
    for buffer in buffers:
        buffer.add(np.zeros((1, 2)), np.zeros((1, 2)), [0], [0], [False], [info])
    assert buffers[1].nbytes - buffers[0].nbytes == 200
    assert buffers[0].sample(1)[-2:] == (None, None)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([VECTOR]),
        spaces.Text(3),
        spaces.MultiDiscrete([[2, 2], [2, 2]]),
        spaces.Dict(state=VECTOR),
    ],
)
def test_unsupported_observation_space_is_named(space):
    with pytest.raises(ValueError, match=re.escape(f"{space} at key 'nested' is not supported")):
        PrioritizedReplayBuffer(4, spaces.Dict(nested=space), ACTION_SPACE)
    if not isinstance(space, spaces.Dict):
        with pytest.raises(ValueError, match=re.escape(f"{space} is not supported")):
            PrioritizedReplayBuffer(4, space, ACTION_SPACE)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([3, 400], start=[-9, 1]),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiBinary(5),
    ],
)
def test_actions_are_stored_unchanged(space):
    space.seed(0)
    buffer, actions = PrioritizedReplayBuffer(4, VECTOR, space, "cpu", 4), np.array([space.sample() for _ in range(4)])
    buffer.add(np.zeros((4, 2)), np.zeros((4, 2)), actions, [0] * 4, [False] * 4, [{}] * 4)
    np.testing.assert_array_equal(buffer.sample(4).actions.numpy(), actions.reshape(4, -1), strict=True)


def test_sample_is_sample_arrays_as_tensors():
    buffer = make_counting_buffer(4, [], action_mask_size=2)
    for i in range(4):
        info = {ACTION_MASK: [1, i % 2], NEXT_ACTION_MASK: [i % 2, 1]}
        buffer.add([[i, 0]], [[i + 1, 0]], [i % 2], [i], [False], [info])
    np.random.seed(0)
    arrays = buffer.sample_arrays(3)
    np.random.seed(0)
    for name, field in buffer.sample(3)._asdict().items():
        assert isinstance(field, np.ndarray if name == "indices" else th.Tensor)
        assert isinstance(getattr(arrays, name), np.ndarray)
        np.testing.assert_array_equal(field if name == "indices" else field.numpy(), getattr(arrays, name), strict=True)


SPACES = {
    "stack": make_image_space(3, 4, 4),
    "channels last": make_image_space(4, 4, 3),
    "vector": VECTOR,
    "dict": spaces.Dict(image=make_image_space(2, 3, 3), count=spaces.Discrete(250)),
}
EVENTS = st.sampled_from(
    ["step"] * 5 + ["termination", "timeout", "discontinuity", "unstacked", "unchanged", "discard", "off_policy"]
)
MASK_SIZE = 11


def make_observation(space, history):
    """An observation whose frames are filled with the last values of `history`."""
    if isinstance(space, spaces.Dict):
        return {key: make_observation(subspace, history) for key, subspace in space.items()}
    if len(space.shape) < 3:
        return np.full(space.shape, history[-1], space.dtype)
    axis = np.argmin(space.shape)
    return np.stack([np.full(np.delete(space.shape, axis), n, np.uint8) for n in history[-space.shape[axis] :]], axis)


def stack_values(values):
    if isinstance(values[0], dict):
        return {key: stack_values([value[key] for value in values]) for key in values[0]}
    return np.stack(values)


def flatten_observation(observation, row=...):
    arrays = observation.values() if isinstance(observation, dict) else [observation]
    return [np.asarray(array[row]).ravel().tolist() for array in arrays]


@given(st.data(), st.sampled_from(list(SPACES)), st.integers(1, 3), st.integers(1, 25), st.integers(1, 5))
def test_samples_match_list_based_reference(data, space_name, n_envs, buffer_size, n_steps):
    space, rng = SPACES[space_name], np.random.default_rng(0)
    kwargs = {"n_steps": n_steps, "gamma": 0.5, "alpha": 0, "action_mask_size": MASK_SIZE}
    buffer = PrioritizedReplayBuffer(buffer_size, space, spaces.Discrete(999), "cpu", n_envs, **kwargs)
    histories, rows = [[env] * 3 for env in range(n_envs)], []
    row_events = st.tuples(
        st.lists(EVENTS, min_size=n_envs, max_size=n_envs), st.sampled_from([*[""] * 8, "cut", "save"])
    )
    for events, operation in data.draw(st.lists(row_events, min_size=1, max_size=45)):
        row = []
        for env, event in enumerate(events):
            history = histories[env]
            if event == "discontinuity":  # the observation changes without a done
                history = [*history[1:], (history[-1] + 1) % 250]
            next_history = {"unstacked": rng.integers(250, size=3).tolist(), "unchanged": history}.get(event)
            next_history = next_history or [*history[1:], int(rng.integers(250))]
            done = event in ("termination", "timeout")
            histories[env] = [int(rng.integers(250))] * 3 if done else next_history
            index = len(rows) * n_envs + env
            info = {TIMEOUT: event == "timeout", DISCARD: event == "discard", OFF_POLICY: event == "off_policy"}
            info[ACTION_MASK], info[NEXT_ACTION_MASK] = rng.random((2, MASK_SIZE)) < 0.5
            step = {"obs": make_observation(space, history), "next_obs": make_observation(space, next_history)}
            step |= {"index": index, "reward": index % 7, "done": done, "info": info}
            row.append(step | {"event": event, "is_cut": bool(operation)})
        arrays = [stack_values([step[key] for step in row]) for key in ("obs", "next_obs", "index", "reward", "done")]
        buffer.add(*arrays, [step["info"] for step in row])
        rows.append(row)
        if operation == "cut":
            buffer.cut()
        elif operation == "save":
            buffer = pickle.loads(pickle.dumps(buffer, protocol=5))

    stored_rows = rows[-max(buffer_size // n_envs, 1) :]
    expected_indices = {step["index"] for row in stored_rows for step in row if step["event"] != "discard"}
    assert buffer.can_sample == bool(expected_indices)
    if not expected_indices:
        return
    batch = buffer.sample(len(expected_indices))
    assert set(batch.indices) == expected_indices
    for i, index in enumerate(batch.indices):
        row_index, env = divmod(index, n_envs)
        steps = [rows[row_index][env]]
        for row in rows[row_index + 1 : row_index + n_steps]:
            if (
                steps[-1]["done"]
                or steps[-1]["is_cut"]
                or row[env]["event"] in ("discontinuity", "discard", "off_policy")
            ):
                break
            steps.append(row[env])
        assert batch.actions[i] == index
        assert flatten_observation(batch.observations, i) == flatten_observation(steps[0]["obs"])
        assert flatten_observation(batch.next_observations, i) == flatten_observation(steps[-1]["next_obs"])
        assert batch.rewards[i] == sum(step["reward"] * 0.5**k for k, step in enumerate(steps))
        assert batch.discounts[i] == 0.5 ** len(steps)
        assert batch.dones[i] == (steps[-1]["event"] == "termination")
        assert batch.action_masks[i].tolist() == steps[0]["info"][ACTION_MASK].tolist()
        assert batch.next_action_masks[i].tolist() == steps[-1]["info"][NEXT_ACTION_MASK].tolist()
