import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from doom_envs import process, shared_memory
from doom_envs.engine import EngineError
from tests.envs.helpers import is_running
from tests.helpers import CORRIDOR, wait_until

SLOW_START_CONFIG = "available_buttons = { ATTACK }\nepisode_start_time = 300"  # leaves time to send a signal
OWNER_SCRIPT = """
import sys, gymnasium, doom_envs
env = gymnasium.make("DeadlyCorridor-v0")
env.reset()
print(env.engine.process.instance_id, flush=True)
while sys.argv[1] == "play":
    if any(env.step(0)[2:4]):
        env.reset()
input()
if sys.argv[1] == "raise":
    raise ValueError
"""


@pytest.fixture(autouse=True)
def exit_on_deadlock():
    """A blocked ViZDoom call cannot be interrupted, and may hold the GIL."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def kill_holding_mutexes(engine_process):
    """Leave the queues as an engine does that is killed while it sends or receives a message."""
    os.kill(engine_process.pid, signal.SIGSTOP)
    engine_process.shared_memory.unlock_queues()  # in case it was stopped with one locked
    queues = engine_process.shared_memory._queues
    assert len(queues) == 2
    for queue in queues:
        mutex = ctypes.c_int.from_buffer(queue, shared_memory.MUTEX_OFFSET)
        assert ctypes.CDLL(None).pthread_mutex_trylock(ctypes.byref(mutex)) == 0
    os.kill(engine_process.pid, signal.SIGKILL)


@pytest.mark.parametrize("exit_cause", ["exit", "raise", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_owner_exit_leaks_no_process_or_file(exit_cause, tmp_path):
    (temporary := tmp_path / "temporary files").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER_SCRIPT, exit_cause if isinstance(exit_cause, str) else "play"],
        env=os.environ | {"TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as owner:
        instance = owner.stdout.readline().strip()
        children = psutil.Process(owner.pid).children(recursive=True)
        assert "vizdoom" in [child.name() for child in children]
        if not isinstance(exit_cause, str):
            owner.send_signal(exit_cause)
        owner.communicate("\n", timeout=30)
    wait_until(lambda: not any(map(is_running, children)), 10)
    assert instance
    assert not list(Path("/dev/shm").glob(f"*{instance}"))
    assert list(tmp_path.rglob("*")) == [temporary]


def test_close_ends_the_engine_and_reset_starts_another():
    env = gym.make(CORRIDOR)
    for _ in range(2):
        env.reset()
        engine = psutil.Process(env.engine.process.pid)
        env.close()
        env.close()
        assert not is_running(engine)


def test_files_in_working_directory_are_ignored(tmp_path, monkeypatch):
    with gym.make(CORRIDOR) as env:
        expected = env.reset(seed=0)[0]
    Path("_vizdoom.cfg").write_text("render_hud = true\nscreen_resolution = RES_320X240\n")
    Path("doom2.wad").write_text("not a wad")
    (temporary := tmp_path / "it's a directory").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with gym.make(CORRIDOR) as env:
        assert (env.reset(seed=0)[0] == expected).all()
    assert Path.cwd() == tmp_path
    assert len(list(tmp_path.rglob("*"))) == 3


def test_read_only_working_directory(monkeypatch):
    monkeypatch.chdir("/proc")  # read-only even for root
    with gym.make(CORRIDOR) as env:
        assert env.reset()[0].any()


def test_engine_outlives_starting_thread():
    with gym.make(CORRIDOR) as env:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(env.reset).result()
        assert all("discard_transition" not in env.step(0)[4] for _ in range(3))


@pytest.mark.parametrize("fault", ["stop", "kill_holding_mutexes"])
@pytest.mark.parametrize("phase", ["step", "reset", "render", "close"])
def test_dead_or_hung_engine_is_replaced(phase, fault, caplog, monkeypatch):
    with gym.make(CORRIDOR, render_mode="rgb_array", game_variables=["HEALTH"]) as env:
        expected_observation = env.reset(seed=0)[0]
        env.step(6)
        expected_frame = env.render() if phase == "render" else None
        if phase == "render":  # leaves an action for the renderer to replay
            env.reset(seed=0)
            env.render()
            env.step(6)
        engine_process = (env.renderer if phase == "render" else env).engine.process
        engine = psutil.Process(engine_process.pid)
        if fault == "kill_holding_mutexes":
            kill_holding_mutexes(engine_process)
        else:
            monkeypatch.setattr(process, "STEP_TIMEOUT_SECONDS", 1)
            engine.suspend()

        if phase == "step":
            observation, reward, terminated, truncated, info = env.step(0)
            assert (reward, terminated, truncated, info["discard_transition"]) == (0, False, True, True)
            assert observation in env.observation_space
        if phase in ("step", "reset"):
            np.testing.assert_equal(env.reset(seed=0)[0], expected_observation)
        elif phase == "render":
            assert (env.render() == expected_frame).all()
        else:
            env.close()
        assert ("died or hung" in caplog.text) == (phase != "close")
        assert not is_running(engine)


@pytest.mark.parametrize("fill_byte", [b"\0", b"\1"], ids=["lost_wakeup", "internal_lock_held"])
def test_engine_killed_inside_condition_signal_is_replaced(fill_byte):
    with gym.make(CORRIDOR) as env:
        env.reset()
        engine_process = env.engine.process

        def corrupt_conditions_and_kill():
            start, size = shared_memory.CONDITION_OFFSET, shared_memory.CONDITION_SIZE
            engine_process.shared_memory._queues[0][start : start + size] = fill_byte * size  # the replies' queue
            os.kill(engine_process.pid, signal.SIGKILL)

        os.kill(engine_process.pid, signal.SIGSTOP)
        threading.Timer(0.3, corrupt_conditions_and_kill).start()  # while `step` waits for the reply
        assert env.step(0)[4]["discard_transition"]
        assert engine_process._dead_check_count > 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_engine_that_fails_during_start_is_replaced(fault, caplog, monkeypatch, tmp_path, register_config):
    instance_ids = []

    def signal_engine():
        wait_until(lambda: [path for path in tmp_path.glob("*/engine") if path.read_text()])
        pid, instance_id = next(tmp_path.glob("*/engine")).read_text().split()
        while not Path(f"/dev/shm/ViZDoomSM{instance_id}").exists() and Path(f"/proc/{pid}").exists():
            time.sleep(0.001)
        os.kill(int(pid), fault)
        monkeypatch.setattr(process, "START_TIMEOUT_SECONDS", 60)  # for the replacement
        instance_ids.append(instance_id)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(process, "START_TIMEOUT_SECONDS", 3)
    (thread := threading.Thread(target=signal_engine)).start()
    with gym.make(register_config(SLOW_START_CONFIG)) as env:
        assert env.reset()[0].any()
    thread.join()
    assert caplog.text.count("died or hung") == 1
    assert not list(Path("/dev/shm").glob(f"*{instance_ids[0]}"))
    assert not list(tmp_path.glob("doom_envs-*"))


def test_kills_during_calls_never_block():
    """Many of these kills come while the engine holds a mutex."""
    with gym.make(CORRIDOR) as env:
        for delay in (0.002, 0.005, 0.009):
            env.reset(seed=0)
            engine_process = env.engine.process
            threading.Timer(delay, os.kill, (engine_process.pid, signal.SIGKILL)).start()
            while env.engine.process is engine_process:
                if any(env.step(0)[2:4]):
                    env.reset()
            assert not engine_process.game.is_running()
            env.close()


def test_repeated_engine_failures_raise():
    with gym.make(CORRIDOR) as env, pytest.raises(EngineError, match="4 times in a row"):
        for _ in range(4):
            env.reset()
            os.kill(env.engine.process.pid, signal.SIGKILL)
            env.step(0)
