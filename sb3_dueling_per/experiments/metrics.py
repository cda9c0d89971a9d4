"""Logs the learning curve of a training run."""

from collections import deque
from numbers import Real

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.algorithm.action_masks import get_action_masks
from sb3_dueling_per.experiments.budget import Budget
from sb3_dueling_per.experiments.episodes import Episode, list_successes
from sb3_dueling_per.experiments.logs import MINUTES, SCORE
from sb3_dueling_per.experiments.progress import ProgressDisplay
from sb3_dueling_per.replay import PrioritizedReplayBuffer

ROW_COUNT = 100  # of the learning curve, over the entire budget
WINDOW_SIZE = 100  # episodes in each moving average


class MetricsCallback(BaseCallback):
    """Writes a row to SB3's logger for each percent of `budget`, and updates `display`."""

    model: DuelingDoubleBase

    def __init__(self, budget: Budget, display: ProgressDisplay) -> None:
        super().__init__()
        self._budget, self._display = budget, display
        self._episodes: deque[Episode] = deque(maxlen=WINDOW_SIZE)
        self._return_pairs: deque[tuple[float, float]] = deque(maxlen=WINDOW_SIZE)  # predicted and actual

    def _on_training_start(self) -> None:
        self._row_index = int(self._budget.get_progress() * ROW_COUNT)
        self._predicted_returns = np.full(self.model.n_envs, np.nan)  # unknown for each env's first episode
        self._returns, self._discounts = np.zeros(self.model.n_envs), np.ones(self.model.n_envs)

    def _on_step(self) -> bool:
        self._returns += self._discounts * self.locals["rewards"]
        self._discounts *= self.model.gamma
        if len(done_indices := self.locals["dones"].nonzero()[0]):
            self._finish_episodes(done_indices)
        if (row_index := int(self._budget.get_progress() * ROW_COUNT)) > self._row_index:
            self._row_index = row_index
            self._write_row()
        if self._display.is_due():
            self._show_progress()
        return True

    def _on_training_end(self) -> None:
        self._write_row()
        self._show_progress()

    def _finish_episodes(self, env_indices: np.ndarray) -> None:
        infos, dones = self.locals["infos"], self.locals["dones"]
        masks = get_action_masks(self.training_env, infos, dones)[env_indices] if self.model.use_action_masks else None
        batch = self.locals["new_obs"]
        observations = (
            {key: batch[key][env_indices] for key in batch} if isinstance(batch, dict) else batch[env_indices]
        )
        for index in env_indices.tolist():
            if "episode" in infos[index]:
                self._episodes.append(Episode.from_info(infos[index]))
            if not np.isnan(self._predicted_returns[index]):
                self._return_pairs.append((self._predicted_returns[index], self._returns[index]))
        self._predicted_returns[env_indices] = self.model.q_values(observations, masks).max(axis=1)
        self._returns[env_indices], self._discounts[env_indices] = 0, 1

    def _write_row(self) -> None:
        self.logger.record(MINUTES, self._budget.get_elapsed_seconds() / 60)
        if self._episodes:
            self.logger.record(SCORE, np.mean([episode.score for episode in self._episodes]))
        if self._return_pairs:
            for name, mean in zip(("first_q", "true_return"), np.mean(self._return_pairs, axis=0), strict=True):
                self.logger.record(f"rollout/{name}", mean)
        for episode_info in self.model.ep_info_buffer or ():
            for key in episode_info.keys() - {"r", "l", "t"}:  # the `info_keywords` of `monitor_kwargs`
                if isinstance(episode_info[key], Real | np.bool_):
                    self.logger.record_mean(f"monitor/{key}", float(episode_info[key]))
        if isinstance(buffer := self.model.replay_buffer, PrioritizedReplayBuffer) and buffer.size():
            for percentile, value in zip((5, 50, 95), np.percentile(buffer.priorities, (5, 50, 95)), strict=True):
                self.logger.record(f"replay/priority_{percentile}", value)
        # SB3 logs the mean of this buffer as the success rate, and omits the episodes that lack `is_success`.
        self.model.ep_success_buffer = deque(list_successes(list(self._episodes)), maxlen=WINDOW_SIZE)
        self.model.dump_logs()

    def _show_progress(self) -> None:
        text = f"{self._budget.get_elapsed_seconds():.0f} s  {self.model.num_timesteps:,} steps"
        if self._episodes:
            text += f"  score {np.mean([episode.score for episode in self._episodes]):,.1f}"
        if successes := list_successes(list(self._episodes)):
            text += f"  success {np.mean(successes):.0%}"
        self._display.show_progress(self._budget.get_progress(), text)
