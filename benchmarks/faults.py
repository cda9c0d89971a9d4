"""Kills trainers and engines at random moments, and runs one trainer for ten million steps."""

import faulthandler
import logging
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import doom_envs
from benchmarks.common import (
    CORRIDOR,
    NOT_MEASURED,
    PLATFORM_HEADER,
    Result,
    ResultStore,
    drop_platform,
    format_platform,
    format_table,
    run_in_subprocess,
)
from sb3_dueling_per import DuelingDoubleDQN, checkpoint
from sb3_dueling_per.experiments import checkpointing

ENGINE_PHASES = ("start", "reset", "step", "render", "close")


def _list_shared_files() -> set[Path]:
    return set(Path("/dev/shm").glob("ViZDoom*"))


def _find_leaked_resources(temporary_directory: str, original_shared_files: set[Path]) -> list[object]:
    """Processes and files that still exist after up to five seconds."""
    deadline = time.monotonic() + 5
    while True:
        processes = psutil.process_iter(["cwd", "cmdline"])
        leaked = [
            *(process for process in processes if temporary_directory in str(process.info)),
            *Path(temporary_directory).glob("doom_envs-*"),
            *_list_shared_files() - original_shared_files,
        ]
        if not leaked or time.monotonic() > deadline:
            return leaked
        time.sleep(0.05)


def _run_trainer(run_directory: Path, temporary_directory: str) -> None:
    os.setpgid(0, 0)
    os.environ["TMPDIR"] = tempfile.tempdir = temporary_directory
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    resume = ["--resume"] * (run_directory / "run.json").exists()
    settings = ["n_envs=2", "buffer_size=5000", "learning_starts=50"]
    sys.argv = ["dueling-per", "train", "--out", str(run_directory), *resume, "--set", *settings]
    # Saving takes half of the time. Unlike an assignment, `patch` raises if a constant has been renamed.
    with patch.multiple(checkpointing, MIN_CHECKPOINT_INTERVAL_SECONDS=0, MAX_CHECKPOINT_TIME_FRACTION=1):
        runpy.run_module("sb3_dueling_per.cli", run_name="__main__")


def kill_trainers(kill_count: int = 100) -> dict[str, int]:
    """A kill may come during start-up. Each trainer is forked from this process, which has done the imports."""
    counts = dict.fromkeys(("kills", "during a write", "checkpoints lost", "processes or files left", "steps kept"), 0)
    rng, shared_files = random.Random(0), _list_shared_files()
    DuelingDoubleDQN("CnnPolicy", CORRIDOR).learn(120).env.close()  # type: ignore[union-attr]  # loads the kernels
    with tempfile.TemporaryDirectory() as output_directory, tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(output_directory, "run")
        for _ in range(kill_count):
            trainer = multiprocessing.get_context("fork").Process(
                target=_run_trainer, args=(run_directory, temporary_directory)
            )
            trainer.start()
            time.sleep(rng.uniform(0.05, 2))
            assert trainer.is_alive() and trainer.pid, "the trainer exited before the signal"
            signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            rng.choice([os.kill, os.killpg])(trainer.pid, signal_number)
            trainer.join()
            counts["kills"] += 1
            counts["processes or files left"] = len(_find_leaked_resources(temporary_directory, shared_files))
            for partial_file in run_directory.glob(".*.partial"):
                counts["during a write"] += 1
                partial_file.unlink()
            if counts["steps kept"] or (run_directory / checkpoint.FILE_NAME).exists():
                model = DuelingDoubleDQN.load_checkpoint(run_directory, doom_envs.make_vec_env(CORRIDOR, 2))
                counts["checkpoints lost"] += model.num_timesteps < counts["steps kept"]
                counts["steps kept"] = model.num_timesteps
    return counts


def _signal_engine(engine: psutil.Process | None, signal_number: int, signal_times: list[float]) -> None:
    """Signal `engine`, or else the one that is starting, unless it has exited."""
    with suppress(psutil.NoSuchProcess, StopIteration):
        engine = engine or next(child for child in psutil.Process().children() if "+viz_instance_id" in child.cmdline())
        engine.send_signal(signal_number)
        signal_times.append(time.monotonic())


def _run_phase(env: Any, phase: str) -> None:
    if phase == "close":
        env.close()
    elif phase in ("start", "reset") or any(env.step(0)[2:4]):
        env.reset()
    elif phase == "render":
        env.render()


def _inject_engine_fault(env: Any, phase: str, signal_number: int, delay_fraction: float) -> float | None:
    """Repeat `phase` until after the signal. Return the seconds to recover, or None if no engine was running."""
    env.close()
    engine = None
    if phase != "start":
        env.reset()
        if phase == "render":
            env.render()
        engine = psutil.Process((env.renderer if phase == "render" else env).engine.process.pid)
    signal_times: list[float] = []
    max_delay_seconds = {"start": 0.2, "close": 0.001}.get(phase, 0.02)
    timer = threading.Timer(delay_fraction * max_delay_seconds, _signal_engine, (engine, signal_number, signal_times))
    timer.start()
    while timer.is_alive():
        _run_phase(env, phase)
    _run_phase(env, phase)
    return time.monotonic() - signal_times[0] if signal_times else None


def kill_engines(trial_count: int = 100, timeout_seconds: float = 1) -> dict[str, dict[str, float]]:
    """Send SIGKILL, or SIGSTOP in every fifth trial, to an engine in each phase. A blocked call ends the process."""
    logging.getLogger("doom_envs").setLevel(logging.ERROR)
    rng, shared_files, rows = random.Random(0), _list_shared_files(), {}
    timeouts = {"STEP_TIMEOUT_SECONDS": timeout_seconds, "START_TIMEOUT_SECONDS": 2 * timeout_seconds}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        patch.object(tempfile, "tempdir", temporary_directory),
        patch.multiple("doom_envs.process", **timeouts),
        gym.make(CORRIDOR, render_mode="rgb_array") as env,
    ):
        expected = env.reset(seed=0)[0]
        for phase in ENGINE_PHASES:
            recovery_seconds, mismatch_count = [], 0
            for trial in range(trial_count):
                faulthandler.dump_traceback_later(60, exit=True)
                signal_number = signal.SIGSTOP if trial % 5 == 4 else signal.SIGKILL
                if (seconds := _inject_engine_fault(env, phase, signal_number, rng.random())) is not None:
                    recovery_seconds.append(seconds)
                mismatch_count += not np.array_equal(env.reset(seed=0)[0], expected)
            faulthandler.cancel_dump_traceback_later()
            env.close()
            rows[phase] = {
                "signals delivered": len(recovery_seconds),
                "slowest recovery, s": max(recovery_seconds, default=0.0),
                "wrong observations afterwards": mismatch_count,
                "processes or files left": len(_find_leaked_resources(temporary_directory, shared_files)),
            }
    return rows


class _RandomFrameVecEnv(DummyVecEnv):
    """Stacks of random 8x8 frames, which cost far less than a game."""

    def step_wait(self) -> Any:
        stacks, dones = self.buf_obs[None], np.random.random(self.num_envs) < 0.02
        stacks[:, :-1], stacks[:, -1] = stacks[:, 1:], np.random.randint(256, size=(self.num_envs, 8, 8))
        infos = [{"terminal_observation": stacks[i].copy()} if done else {} for i, done in enumerate(dones)]
        stacks[dones] = stacks[dones, -1:]
        return stacks.copy(), np.random.randn(self.num_envs), dones, infos


def run_soak_test() -> dict[str, int]:
    def make_placeholder_env() -> gym.Env:
        env: Any = gym.Env()
        env.observation_space, env.action_space = spaces.Box(0, 255, (4, 8, 8), np.uint8), spaces.Discrete(4)
        env.reset = lambda **_: (env.observation_space.sample(), {})
        return env

    envs, megabytes = _RandomFrameVecEnv([make_placeholder_env] * 100), {}
    model = DuelingDoubleDQN("MlpPolicy", envs, buffer_size=500_000, train_freq=1)
    for million in range(1, 11):
        model.learn(10**6, reset_num_timesteps=False)
        megabytes[f"{million}M"] = psutil.Process().memory_info().rss // 10**6
    return megabytes


def measure_section(store: ResultStore) -> None:
    store.measure_run("kills", run_in_subprocess, kill_trainers)
    store.measure_run("engines", run_in_subprocess, kill_engines)
    store.measure_run("soak", run_in_subprocess, run_soak_test)


def format_section(results: dict[str, Result]) -> str:
    tables = []
    for name, title in {
        "kills": "Trainers",
        "engines": "Engines",
        "soak": "Memory, in MB after each million steps",
    }.items():
        if name not in results:
            tables.append(f"{title}: {NOT_MEASURED}.")
            continue
        measurements, platform = drop_platform(results[name]), format_platform([results[name]])
        rows = [{"phase": phase} | row for phase, row in measurements.items()] if name == "engines" else [measurements]
        table = format_table([*rows[0], *PLATFORM_HEADER], [[*row.values(), *platform] for row in rows])
        tables.append(f"{title}:\n\n{table}")
    return "\n\n".join(tables)
