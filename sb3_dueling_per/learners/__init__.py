"""Learners run the updates. The PyTorch learner defines the result, and the others accelerate it."""
