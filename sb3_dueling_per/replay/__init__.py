"""Prioritized replay."""

from sb3_dueling_per.replay.buffer import PrioritizedReplayBuffer, PrioritizedSamples

__all__ = ["PrioritizedReplayBuffer", "PrioritizedSamples"]
