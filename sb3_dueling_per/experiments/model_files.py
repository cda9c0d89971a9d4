"""Writes a run's models. Each is an SB3 zip file that also contains its env's settings and its normalizer.

A model therefore matches its normalizer after a kill at any point, and can be copied out of its run directory.
"""

import io
import json
import pickle
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch as th

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.run_directory import RunConfig
from sb3_dueling_per.files import atomic_write

METADATA_MEMBER, NORMALIZER_MEMBER = "experiment.json", "vecnormalize.pkl"


def save_model(model: DuelingDoubleBase, config: RunConfig, directory: Path, *, with_checkpoint: bool) -> None:
    """Replace `model.zip`, `vecnormalize.pkl` and optionally `checkpoint.zip`, and delete the old model's results.

    No file is replaced until all are written. The checkpoint is replaced first, so it is never older than the model.
    """
    with ExitStack() as exit_stack:
        _write_model(model, config, exit_stack.enter_context(atomic_write(directory / run_directory.MODEL_FILE)))
        if normalizer := model.get_vec_normalize_env():
            file = exit_stack.enter_context(atomic_write(directory / run_directory.NORMALIZER_FILE))
            pickle.dump(normalizer, file)
            file.flush()
        if with_checkpoint:
            model.save_checkpoint(directory)
        for name in (run_directory.REPORT_FILE, run_directory.VIDEO_FILE, run_directory.EVALUATION_FILE):
            (directory / name).unlink(missing_ok=True)


def save_best_model(model: DuelingDoubleBase, config: RunConfig, directory: Path, selection_score: float) -> None:
    """Replace `best_model.zip`, with the `selection_score` that a later model must exceed, and delete its results."""
    with atomic_write(directory / run_directory.BEST_MODEL_FILE) as file:
        _write_model(model, config, file, selection_score=selection_score)
        for name in (run_directory.REPORT_FILE, run_directory.BEST_EVALUATION_FILE):
            (directory / name).unlink(missing_ok=True)


def read_member(path: Path, name: str) -> bytes | None:
    """Return the member `name` of the model file `path`, or `None` if there is no such member."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(name) if name in archive.namelist() else None
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot load {path}: {error}") from error


def read_metadata(path: Path) -> dict[str, Any]:
    """Return `env_id`, `settings` and, for a best model, `selection_score`. A file from another writer gives `{}`."""
    return json.loads(read_member(path, METADATA_MEMBER) or "{}")


def _write_model(model: DuelingDoubleBase, config: RunConfig, file: IO[bytes], **metadata: Any) -> None:
    _check_finite(model)
    model.save(content := io.BytesIO())
    with zipfile.ZipFile(content, "a") as archive:
        metadata |= {"env_id": config.env_id, "settings": config.settings}
        archive.writestr(METADATA_MEMBER, json.dumps(metadata))
        if normalizer := model.get_vec_normalize_env():
            archive.writestr(NORMALIZER_MEMBER, pickle.dumps(normalizer))
    file.write(content.getbuffer())
    file.flush()  # a full disk must raise before any file is replaced


def _check_finite(model: DuelingDoubleBase) -> None:
    values: dict[str, Any] = dict(model.policy.state_dict())
    for index, state in model.policy.optimizer.state_dict()["state"].items():
        values |= {f"optimizer.state[{index}].{name}": value for name, value in state.items()}
    if normalizer := model.get_vec_normalize_env():
        observation_statistics = vars(normalizer).get("obs_rms", {})
        if not isinstance(observation_statistics, dict):
            observation_statistics = {"obs_rms": observation_statistics}
        for name, statistics in [*observation_statistics.items(), ("ret_rms", normalizer.ret_rms)]:
            values[f"VecNormalize.{name}"] = th.from_numpy(np.array([statistics.mean, statistics.var]))
    for name, value in values.items():
        if isinstance(value, th.Tensor) and not value.isfinite().all():
            raise FloatingPointError(f"{name} is not finite, so the model was not saved; earlier files are unchanged")
