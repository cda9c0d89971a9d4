"""Replay on stacked frames, beside cpprb, Tianshou and TorchRL, and how its times scale with the capacity."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import psutil
import torch as th
from gymnasium import spaces

from benchmarks.common import (
    PLATFORM_HEADER,
    Result,
    ResultStore,
    drop_platform,
    format_platform,
    format_ratio,
    format_table,
    run_in_subprocess,
)
from sb3_dueling_per import PrioritizedReplayBuffer

FRAME_STACK, BATCH_SIZE, N_ENVS, EPISODE_LENGTH = 4, 128, 16, 64
FRAME_SHAPE = (36, 80)
OPERATIONS = ("add", "sample", "update")
SCALING_RUN_NAME = "growth"

type Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # observations, next observations and dones, for all envs
type BufferOperations = tuple[
    Callable[[Step], Any], Callable[[], Any], Callable[[Any, np.ndarray], Any]
]  # `OPERATIONS`

_ACTIONS, _REWARDS, _INFOS = np.zeros(N_ENVS, np.int64), np.ones(N_ENVS, np.float32), [{}] * N_ENVS


def _build_own_buffer(capacity: int, frame_shape: tuple[int, int]) -> BufferOperations:
    space = spaces.Box(0, 255, (FRAME_STACK, *frame_shape), np.uint8)
    buffer = PrioritizedReplayBuffer(capacity, space, spaces.Discrete(4), "cpu", N_ENVS)
    return (
        lambda step: buffer.add(step[0], step[1], _ACTIONS, _REWARDS, step[2], _INFOS),
        lambda: buffer.sample(BATCH_SIZE).indices,
        buffer.update_priorities,
    )


def _build_cpprb_buffer(capacity: int, frame_shape: tuple[int, int]) -> BufferOperations:
    """cpprb shares frames only between consecutive steps of an episode, with the stack axis last."""
    from cpprb import PrioritizedReplayBuffer as Buffer

    fields = {"obs": {"shape": (*frame_shape, FRAME_STACK), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    buffer = Buffer(capacity, fields, next_of="obs", stack_compress="obs")

    def add_step(step: Step) -> None:
        buffer.add(obs=step[0], next_obs=step[1], act=_ACTIONS, rew=_REWARDS, done=step[2])
        if step[2][-1]:
            buffer.on_episode_end()

    return add_step, lambda: buffer.sample(BATCH_SIZE)["indexes"], buffer.update_priorities


def _build_tianshou_buffer(capacity: int, frame_shape: tuple[int, int]) -> BufferOperations:
    from tianshou.data import Batch, PrioritizedVectorReplayBuffer

    frame_sharing_kwargs = {"stack_num": FRAME_STACK, "ignore_obs_next": True, "save_only_last_obs": True}
    buffer = PrioritizedVectorReplayBuffer(capacity, N_ENVS, alpha=0.6, beta=0.4, **frame_sharing_kwargs)
    truncations = np.zeros(N_ENVS, bool)
    return (
        lambda step: buffer.add(
            Batch(obs=step[0], obs_next=step[1], act=_ACTIONS, rew=_REWARDS, terminated=step[2], truncated=truncations)
        ),
        lambda: buffer.sample(BATCH_SIZE)[1],
        buffer.update_weight,
    )


def _build_torchrl_buffer(capacity: int, frame_shape: tuple[int, int]) -> BufferOperations:
    """TorchRL's fastest configuration stores complete stacks."""
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(capacity), batch_size=BATCH_SIZE)
    return (
        lambda step: buffer.extend(tuple(map(th.from_numpy, (*step, _ACTIONS, _REWARDS)))),
        lambda: buffer.sample(return_info=True)[1]["index"],
        lambda indices, td_errors: buffer.update_priority(indices, th.from_numpy(td_errors).float()),
    )


BUFFER_BUILDERS = {
    "ours": _build_own_buffer,
    "cpprb": _build_cpprb_buffer,
    "Tianshou": _build_tianshou_buffer,
    "TorchRL": _build_torchrl_buffer,
}


def _generate_steps(frame_shape: tuple[int, int], is_episode_major: bool) -> list[Step]:
    """Return one episode per env. If `is_episode_major`, each batch holds consecutive steps, in cpprb's layout."""
    frames = np.random.default_rng(0).integers(256, size=(EPISODE_LENGTH + 1, N_ENVS, *frame_shape), dtype=np.uint8)
    frame_indices = np.maximum(np.arange(EPISODE_LENGTH + 1)[:, None] + np.arange(1 - FRAME_STACK, 1), 0)
    stacks = frames[frame_indices].swapaxes(1, 2)
    dones = np.repeat(np.arange(EPISODE_LENGTH)[:, None] == EPISODE_LENGTH - 1, N_ENVS, axis=1)
    fields = [stacks[:-1], stacks[1:], dones]
    if is_episode_major:
        fields[:2] = [np.moveaxis(field, 2, -1) for field in fields[:2]]
        fields = [field.swapaxes(0, 1).reshape(field.shape) for field in fields]
    return list(zip(*map(np.ascontiguousarray, fields), strict=True))


def time_library(name: str, capacity: int, frame_shape: tuple[int, int]) -> dict[str, float]:
    """Return the median microseconds of each operation on a full buffer, and the bytes per transition."""
    th.set_num_threads(1)
    steps, td_errors = _generate_steps(frame_shape, name == "cpprb"), np.random.default_rng(0).random(BATCH_SIZE)
    add, sample, update = BUFFER_BUILDERS[name](1024, frame_shape)  # loads the library before memory is measured
    add(steps[0])
    update(sample(), td_errors)
    initial_rss = psutil.Process().memory_info().rss
    add, sample, update = BUFFER_BUILDERS[name](capacity, frame_shape)
    for index in range(row_count := capacity // N_ENVS):
        add(steps[index % EPISODE_LENGTH])
    bytes_per_transition = (psutil.Process().memory_info().rss - initial_rss) / capacity
    timestamps = []
    for index in range(row_count, row_count + 300):
        add_start = time.perf_counter()
        add(steps[index % EPISODE_LENGTH])
        sample_start = time.perf_counter()
        indices = sample()
        update_start = time.perf_counter()
        update(indices, td_errors)
        timestamps.append((add_start, sample_start, update_start, time.perf_counter()))
    microseconds = 1e6 * np.median(np.diff(timestamps), axis=0)
    return dict(zip(OPERATIONS, microseconds, strict=True)) | {"bytes": bytes_per_transition}


def compare_libraries(capacity: int) -> Result:
    unshared_bytes = 2 * FRAME_STACK * np.prod(FRAME_SHAPE) * capacity
    is_skipped = {"TorchRL": unshared_bytes > 0.8 * psutil.virtual_memory().available, "cpprb": not find_spec("cpprb")}
    names = [name for name in BUFFER_BUILDERS if not is_skipped.get(name)]
    return {name: run_in_subprocess(time_library, name, capacity, FRAME_SHAPE) for name in names}


def measure_scaling() -> Result:
    return {f"{size:,}": run_in_subprocess(time_library, "ours", size, (8, 8)) for size in (10**5, 10**6, 10**7)}


def measure_section(store: ResultStore) -> None:
    for capacity in (10**5, 10**6):
        store.measure_run(f"{capacity:,}", compare_libraries, capacity)
    store.measure_run(SCALING_RUN_NAME, measure_scaling)


def format_section(results: dict[str, Result]) -> str:
    comparison_rows, scaling_rows = [], []
    for run_name, result in results.items():
        for name, timings in drop_platform(result).items():
            microseconds, platform = [timings[operation] for operation in OPERATIONS], format_platform([result])
            if run_name == SCALING_RUN_NAME:
                scaling_rows.append([name, *microseconds, *platform])
                continue
            ratio = format_ratio(sum(microseconds), sum(result["ours"][operation] for operation in OPERATIONS))
            frame_count = f"{timings['bytes'] / np.prod(FRAME_SHAPE):.2f}"
            comparison_rows.append([run_name, name, *microseconds, ratio, frame_count, *platform])
    time_header = [f"{operation}, µs" for operation in OPERATIONS]
    header = ["capacity", "library", *time_header, "all three, against ours", "frames each", *PLATFORM_HEADER]
    return (
        format_table(header, comparison_rows)
        + "\n\nOurs alone, on 8x8 frames:\n\n"
        + format_table(["capacity", *time_header, *PLATFORM_HEADER], scaling_rows)
    )
