"""Keeps a study on one environment, and makes sure that it evaluates the preset."""

import os
import socket
from typing import Any

import optuna
import psutil
from optuna.trial import FrozenTrial, TrialState


def bind_study_to_env(study: optuna.Study, env_id: str) -> None:
    """Record that `study` tunes `env_id`, or raise if it already tunes another environment."""
    if (study_env_id := study.user_attrs.get("env_id", env_id)) != env_id:
        raise ValueError(f"The study {study.study_name!r} tunes {study_env_id}; choose another --study-name")
    study.set_user_attr("env_id", env_id)


def record_worker(trial: optuna.Trial) -> None:
    """Record which process runs `trial`, so that other workers can detect its termination."""
    trial.set_user_attr("worker", {"host": socket.gethostname(), "pid": os.getpid()})


def enqueue_preset(study: optuna.Study, params: dict[str, Any]) -> None:
    """Enqueue a trial with `params`, unless one has a result or is still going to have one."""
    preset_trials = [trial for trial in study.trials if trial.system_attrs.get("fixed_params") == params]
    if all(trial.state == TrialState.FAIL or _is_abandoned(trial) for trial in preset_trials):
        study.enqueue_trial(params)


def _is_abandoned(trial: FrozenTrial) -> bool:
    worker = trial.user_attrs.get("worker", {})
    is_local = worker.get("host") == socket.gethostname()
    return trial.state == TrialState.RUNNING and is_local and not psutil.pid_exists(worker["pid"])
