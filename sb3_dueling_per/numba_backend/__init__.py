"""Runs known networks and the default losses in Numba, since PyTorch's cost per call exceeds their arithmetic."""
