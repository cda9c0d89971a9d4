"""Saves a run periodically, and stops it when its budget says so."""

import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.experiments.budget import Budget
from sb3_dueling_per.experiments.model_files import save_model
from sb3_dueling_per.experiments.run_directory import RunConfig

MIN_CHECKPOINT_INTERVAL_SECONDS = 30.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02


class CheckpointingCallback(BaseCallback):
    """Saves `model` in the run directory `directory`."""

    model: DuelingDoubleBase

    def __init__(self, model: DuelingDoubleBase, config: RunConfig, directory: Path, budget: Budget) -> None:
        super().__init__()
        self.model, self._config, self._directory, self._budget = model, config, directory, budget
        self._next_save_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS

    def save_run(self) -> None:
        """Write the model and the checkpoint, and schedule the next save."""
        start_time = time.monotonic()
        vars(self.model)["seconds_trained"] = self._budget.get_elapsed_seconds()
        save_model(self.model, self._config, self._directory, with_checkpoint=True)
        interval = max(MIN_CHECKPOINT_INTERVAL_SECONDS, (time.monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION)
        self._next_save_time = time.monotonic() + interval

    def _on_step(self) -> bool:
        if time.monotonic() >= self._next_save_time:
            self.save_run()
        return not self._budget.should_stop()
