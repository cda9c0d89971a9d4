"""What `DuelingDoubleDQN` and `DuelingDoubleQRDQN` add to the classes that they extend."""

from sb3_dueling_per.algorithm.base import DuelingDoubleBase

__all__ = ["DuelingDoubleBase"]
