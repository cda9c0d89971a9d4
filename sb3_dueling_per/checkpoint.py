"""A checkpoint is one zip file in a directory. A new checkpoint replaces the previous one atomically."""

import io
import pickle
import random
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling_per.checks import check_format
from sb3_dueling_per.files import atomic_write

FORMAT = 1
FILE_NAME = "checkpoint.zip"
_NORMALIZER_STATISTICS = ("obs_rms", "ret_rms")  # of VecNormalize
_MEMBER_NAMES = {"format", "model.zip", "state.pkl", "replay.pkl"}
_MAX_READ_BYTES = 2**20


class DamagedCheckpointError(ValueError):
    """A checkpoint's file is truncated or corrupted."""


class _BoundedReader(io.RawIOBase):
    """Limits the size of each read. A zip member's `readinto` allocates a temporary copy of all that it reads."""

    def __init__(self, member: IO[bytes]) -> None:
        self._member = member

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._member.read(min(len(buffer), _MAX_READ_BYTES))
        buffer[: len(data)] = data
        return len(data)


def write_checkpoint(model: OffPolicyAlgorithm, checkpoint_directory: Path) -> None:
    """Write `model`, its replay buffer, the RNG states and VecNormalize's statistics to `checkpoint_directory`."""
    normalizer = vars(model.get_vec_normalize_env() or model)
    state = {
        "random": (random.getstate(), np.random.get_state(), th.get_rng_state().numpy()),
        "cuda_random": th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        "normalizer": {name: normalizer[name] for name in _NORMALIZER_STATISTICS if name in normalizer},
    }
    model_file = io.BytesIO()
    model.save(model_file)
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    with atomic_write(checkpoint_directory / FILE_NAME) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("format", str(FORMAT))
        archive.writestr("model.zip", model_file.getvalue())
        for name, value in (("state.pkl", state), ("replay.pkl", model.replay_buffer)):
            with archive.open(name, "w", force_zip64=True) as member:
                pickle.dump(value, member, protocol=5)


@contextmanager
def open_checkpoint(checkpoint_directory: Path) -> Iterator[zipfile.ZipFile]:
    """Open the checkpoint in `checkpoint_directory`, after verifying its checksums and its format."""
    path = checkpoint_directory / FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint in {checkpoint_directory}: {FILE_NAME} is missing")
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"{member} fails its checksum")
            version = int(archive.read("format"))
            if version <= FORMAT and set(archive.namelist()) != _MEMBER_NAMES:
                raise zipfile.BadZipFile(f"its members are {sorted(archive.namelist())}, not {sorted(_MEMBER_NAMES)}")
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError, ValueError) as error:
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {error}") from error
        check_format("checkpoint", version, FORMAT)
        yield archive


def read_replay_buffer(archive: zipfile.ZipFile) -> ReplayBuffer:
    """Unpickle the replay buffer of `archive`, from `open_checkpoint`, without a second copy of its frames."""
    with archive.open("replay.pkl") as member:
        return pickle.load(io.BufferedReader(_BoundedReader(member)))


def restore_state(model: OffPolicyAlgorithm, archive: zipfile.ZipFile) -> None:
    """Restore the RNG states and VecNormalize's statistics from `archive`, and seed the env of `model`."""
    state: dict[str, Any] = pickle.loads(archive.read("state.pkl"))
    normalizer: VecNormalize | None = model.get_vec_normalize_env()
    if bool(state["normalizer"]) != (normalizer is not None):
        raise ValueError("The env must be wrapped in VecNormalize if, and only if, the checkpoint's env was")
    for name, statistics in state["normalizer"].items():
        setattr(normalizer, name, statistics)
    python_state, numpy_state, torch_state = state["random"]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    th.set_rng_state(th.from_numpy(torch_state))
    if state["cuda_random"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(state["cuda_random"]), model.device)
    seed = np.random.randint(2**30)
    model.action_space.seed(seed)
    assert model.env is not None
    model.env.seed(seed)
