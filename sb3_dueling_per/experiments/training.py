"""Trains the run in a run directory until its budget is used or a signal arrives."""

import time
from contextlib import closing
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per import checkpoint
from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config.components import build_callbacks
from sb3_dueling_per.config.settings import build_model_kwargs, get_algorithm_class
from sb3_dueling_per.experiments.budget import Budget, handle_stop_signals
from sb3_dueling_per.experiments.checkpointing import CheckpointingCallback
from sb3_dueling_per.experiments.envs import make_envs
from sb3_dueling_per.experiments.logs import create_log_directory
from sb3_dueling_per.experiments.metrics import MetricsCallback
from sb3_dueling_per.experiments.model_files import save_model
from sb3_dueling_per.experiments.model_selection import ModelSelectionCallback
from sb3_dueling_per.experiments.model_sources import find_model_source
from sb3_dueling_per.experiments.progress import ProgressDisplay
from sb3_dueling_per.experiments.run_directory import MODEL_FILE, RunConfig, lock_directory


def create_model(config: RunConfig, envs: VecEnv, device: str) -> DuelingDoubleBase:
    """Return the untrained model that `config` describes."""
    kwargs = build_model_kwargs(config.settings)
    return get_algorithm_class(config.algo)(env=envs, seed=config.seed, device=device, **kwargs)


def train_run(
    directory: Path, device: str = "auto", use_tensorboard: bool = False, start_time: float | None = None
) -> int | None:
    """Train from `checkpoint.zip`, else from `model.zip`, else from a new model. Call it from the main thread.

    The run is saved periodically, at the end, on SIGINT, SIGTERM and SIGHUP, and before an exception propagates.

    :param directory: A run directory from `create_run`.
    :param device: The model's device.
    :param use_tensorboard: Log to TensorBoard as well as to `progress.csv`.
    :param start_time: The `time.monotonic()` from which a budget in minutes counts; by default, now.
    :return: The number of the signal that stopped the run, or `None` if the run finished.
    """
    start_time = time.monotonic() if start_time is None else start_time
    config = RunConfig.load(directory)
    with lock_directory(directory):
        has_checkpoint = (directory / checkpoint.FILE_NAME).exists()
        source = None if has_checkpoint or not (directory / MODEL_FILE).exists() else find_model_source(directory)
        normalizer = source.pickled_normalizer if source else None
        envs = make_envs(config.env_id, config.settings, config.settings["n_envs"], normalizer, is_training=True)
        with closing(envs):
            if has_checkpoint:
                model = get_algorithm_class(config.algo).load_checkpoint(directory, envs, device)
            elif source is not None:
                model = get_algorithm_class(config.algo).load(source.path, envs, device)
                model.is_resuming = model.num_timesteps > 0
            else:
                model = create_model(config, envs, device)
            print(f"Training {config.algo} on {config.env_id} in {directory}", flush=True)
            budget = Budget(model, config, start_time)
            if budget.get_progress() < 1 or not model.num_timesteps:
                _train_and_save(model, config, directory, budget, use_tensorboard)
            elif has_checkpoint:  # a kill during the last save can have left model.zip older than the checkpoint
                save_model(model, config, directory, with_checkpoint=False)
    return budget.stop_signal


def _train_and_save(
    model: DuelingDoubleBase, config: RunConfig, directory: Path, budget: Budget, use_tensorboard: bool
) -> None:
    if config.minutes is not None:
        model.progress_source = lambda: 1 - budget.get_progress()
    display, checkpointing = (
        ProgressDisplay(is_main_output=True),
        CheckpointingCallback(model, config, directory, budget),
    )
    callbacks: list[BaseCallback] = [*build_callbacks(config.settings), MetricsCallback(budget, display), checkpointing]
    if config.eval_freq is not None:
        callbacks.insert(-1, ModelSelectionCallback(config, directory, budget, display))
    log_formats = ["csv", "tensorboard"] if use_tensorboard else ["csv"]
    model.set_logger(configure(str(create_log_directory(directory)), log_formats))
    with closing(model.logger), handle_stop_signals(budget.request_stop):
        try:
            with display:
                model.learn(budget.get_remaining_steps(), callbacks, log_interval=None)  # type: ignore[arg-type]
        except KeyboardInterrupt:  # a second SIGINT, which can interrupt an update
            raise
        except BaseException as error:
            checkpointing.save_run()
            if budget.stop_signal is None or not isinstance(error, OSError):  # after SIGHUP, terminal writes fail
                error.add_note(f"(The run is saved in {directory}.)")
                raise
        else:
            checkpointing.save_run()
