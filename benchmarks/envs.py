"""Steps per second of the environments, with random actions and resets included."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, closing
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import vizdoom

import doom_envs
from benchmarks.common import (
    CORRIDOR,
    PLATFORM_HEADER,
    ROOT,
    Result,
    ResultStore,
    format_platform,
    format_ratio,
    format_table,
    measure_throughput,
)
from benchmarks.upstream_env import make_upstream_env
from doom_envs.actions import ActionSet

STEPS_PER_ROUND, FRAME_STACK = 1500, 2
TURBO_RUN_NAME, TURBO_ENV_COUNT = "turbo", 16
SCALING_RUN_NAME, SCALING_ENV_COUNT = "scaling", 64
TURBO_PROFILES = {
    "160x120 to 36x80": {
        "obs_resize": (36, 80),
        "obs_crop": (24, 24, 0, 0),
        "vizdoom_config": {"screen_resolution": "RES_160X120"},
    },
    "320x240 to 84x84, its native path": {},
}
_GENERATOR = np.random.default_rng(0)

type Job = Callable[[], int]


def _make_engine_job(exit_stack: ExitStack) -> Job:
    """`make_action` and `get_state` at 160x120 in GRAY8, without CPU affinity."""
    game = vizdoom.DoomGame()
    game.load_config(f"{vizdoom.scenarios_path}/deadly_corridor.cfg")
    game.set_config({"window_visible": False, "render_decals": False, "render_particles": False})
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.GRAY8)
    game.init()
    exit_stack.callback(game.close)
    button_states = ActionSet([button.name for button in game.get_available_buttons()], "combined").button_states

    def run_steps() -> int:
        for action in _GENERATOR.integers(len(button_states), size=STEPS_PER_ROUND):
            game.make_action(button_states[action], 4)
            if game.get_state() is None:
                game.new_episode()
        return STEPS_PER_ROUND

    return run_steps


def _call_pinned[T](function: Callable[[], T]) -> T:
    """Call `function` on one core. A process that it starts inherits that affinity."""
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed_cores)})
    try:
        return function()
    finally:
        os.sched_setaffinity(0, allowed_cores)


def _make_pinned_engine_job(exit_stack: ExitStack) -> Job:
    job = _call_pinned(lambda: _make_engine_job(exit_stack))
    return lambda: _call_pinned(job)


def _make_single_env_job(env: gym.Env, step_count: int) -> Job:
    env.reset(seed=0)

    def run_steps() -> int:
        for action in _GENERATOR.integers(env.action_space.n, size=step_count):  # type: ignore[attr-defined]
            if any(env.step(action)[2:4]):
                env.reset()
        return step_count

    return run_steps


def _make_vector_env_job(envs: Any, n_envs: int) -> Job:
    envs.reset()

    def run_steps() -> int:
        batches = _GENERATOR.integers(envs.action_space.n, size=(2 * STEPS_PER_ROUND // n_envs, n_envs))
        for actions in batches:
            envs.step(actions)
        return batches.size

    return run_steps


def _make_envpool(n_envs: int) -> Any:
    import envpool

    config_path = Path("corridor.cfg")
    config = Path(vizdoom.scenarios_path, "deadly_corridor.cfg").read_text().replace("RES_320X240", "RES_160X120")
    config_path.write_text(f"{config}\nscreen_format = GRAY8\nrender_decals = false\nrender_particles = false\n")
    return envpool.make_gymnasium(
        "DeadlyCorridor-v1",
        num_envs=n_envs,
        cfg_path=str(config_path.resolve()),
        **{"img_height": 36, "img_width": 80, "stack_num": FRAME_STACK, "frame_skip": 4, "use_combined_action": True},
    )


def _make_turbo_job(exit_stack: ExitStack, kwargs: dict[str, Any]) -> Job:
    command = [ROOT / ".venv-turbo/bin/python", "-P", ROOT / "benchmarks/turbo_worker.py"]
    command.append(json.dumps(kwargs | {"num_envs": TURBO_ENV_COUNT}))
    pipe, step_count = subprocess.PIPE, 2 * STEPS_PER_ROUND // TURBO_ENV_COUNT * TURBO_ENV_COUNT
    worker = exit_stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
    exit_stack.callback(worker.stdin.close)

    def run_steps() -> int:
        print(step_count, file=worker.stdin, flush=True)
        return int(worker.stdout.readline())

    return run_steps


def measure_turbo() -> Result:
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory), ExitStack() as exit_stack:
        envs = exit_stack.enter_context(closing(doom_envs.make_vec_env(CORRIDOR, TURBO_ENV_COUNT, 0, actions="single")))
        jobs = {name: _make_turbo_job(exit_stack, kwargs) for name, kwargs in TURBO_PROFILES.items()}
        return measure_throughput(jobs | {"ours": _make_vector_env_job(envs, TURBO_ENV_COUNT)})


def _make_env_process_job(exit_stack: ExitStack) -> Job:
    """One single env per core, each in its own process, with no synchronization between steps."""
    process_count = os.process_cpu_count() or 1
    executors = [exit_stack.enter_context(ProcessPoolExecutor(1)) for _ in range(process_count)]

    def run_steps() -> int:
        futures = [executor.submit(_step_process_env, core_index) for core_index, executor in enumerate(executors)]
        return sum(future.result() for future in futures)

    return run_steps


@cache
def _get_process_env_job(core_index: int) -> Job:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[core_index]})
    return _make_single_env_job(gym.make(CORRIDOR), STEPS_PER_ROUND)


def _step_process_env(core_index: int) -> int:
    return _get_process_env_job(core_index)()


def measure_scaling() -> Result:
    with ExitStack() as exit_stack:
        process_job = _make_env_process_job(exit_stack)
        envs = exit_stack.enter_context(closing(doom_envs.make_vec_env(CORRIDOR, SCALING_ENV_COUNT, 0)))
        rates = measure_throughput({"processes": process_job, "ours": _make_vector_env_job(envs, SCALING_ENV_COUNT)})
    return rates | {"cores": os.process_cpu_count()}


def measure_step_rates(n_envs: int) -> Result:
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory), ExitStack() as exit_stack:
        jobs = {"bare": _make_engine_job(exit_stack), "pinned": _make_pinned_engine_job(exit_stack)}
        if n_envs == 1:
            env = exit_stack.enter_context(gym.make(CORRIDOR, frame_stack=FRAME_STACK))
            jobs["ours"] = _make_single_env_job(env, STEPS_PER_ROUND)
            jobs["peer"] = _make_single_env_job(exit_stack.enter_context(make_upstream_env()), STEPS_PER_ROUND // 10)
        else:
            envs = exit_stack.enter_context(
                closing(doom_envs.make_vec_env(CORRIDOR, n_envs, 0, frame_stack=FRAME_STACK))
            )
            jobs["ours"] = _make_vector_env_job(envs, n_envs)
            jobs["peer"] = _make_vector_env_job(exit_stack.enter_context(closing(_make_envpool(n_envs))), n_envs)
        return measure_throughput(jobs)


def measure_section(store: ResultStore) -> None:
    for n_envs in (1, 2, 4, 16, 64):
        store.measure_run(str(n_envs), measure_step_rates, n_envs)
    store.measure_run(TURBO_RUN_NAME, measure_turbo)
    store.measure_run(SCALING_RUN_NAME, measure_scaling)


def format_section(results: dict[str, Result]) -> str:
    rows = [
        [
            "one env" if n_envs == "1" else f"`make_vec_env`, {n_envs} envs",
            rates["ours"],
            *(f"{format_ratio(rates['ours'], rates[key])} of {rates[key]:,.0f}" for key in ("bare", "pinned", "peer")),
            *format_platform([rates]),
        ]
        for n_envs, rates in results.items()
        if n_envs.isdigit()
    ]
    tables = [format_table(["", "ours", "bare engine", "bare engine, pinned", "peer", *PLATFORM_HEADER], rows)]
    if rates := results.get(TURBO_RUN_NAME):
        title = f"`env-vizdoom-turbo`, {TURBO_ENV_COUNT} envs"
        tables.append(_format_comparison(title, {name: rates[name] for name in TURBO_PROFILES}, rates))
    if rates := results.get(SCALING_RUN_NAME):
        title = f"independent single-env processes, against {SCALING_ENV_COUNT} envs"
        tables.append(_format_comparison(title, {f"one on each of {rates['cores']} cores": rates["processes"]}, rates))
    return "\n\n".join(tables)


def _format_comparison(title: str, peer_rates: dict[str, float], result: Result) -> str:
    rows = [
        [name, rate, result["ours"], format_ratio(result["ours"], rate), *format_platform([result])]
        for name, rate in peer_rates.items()
    ]
    return format_table([title, "steps/s", "ours", "ratio", *PLATFORM_HEADER], rows)
