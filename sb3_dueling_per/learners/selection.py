"""Selects the learner for a model, and detects when that selection is out of date."""

from types import NoneType
from typing import Literal

import numpy as np
import torch as th

from sb3_dueling_per.learners.capture_safety import check_capture_safety
from sb3_dueling_per.learners.cuda_graph_learner import CudaGraphLearner
from sb3_dueling_per.learners.numba_learner import NumbaActingLearner, NumbaLearner
from sb3_dueling_per.learners.torch_learner import Model, Networks, TorchLearner
from sb3_dueling_per.numba_backend.lowering import UnsupportedNetworkError
from sb3_dueling_per.torch_internals import ModuleSnapshot, has_gradient_hooks

type Backend = Literal["auto", "torch", "numba", "cuda_graph"]


class LearnerSelection:
    """`learner` runs the updates, `backend` names it, and `reason` says why it was selected.

    An explicit `backend` that cannot run raises `ValueError` with the reason.
    """

    def __init__(
        self, model: Model, networks: Networks, backend: Backend, has_custom_loss: bool, batch_size: int
    ) -> None:
        self._conditions = (networks, backend, has_custom_loss, batch_size, *_get_torch_state())
        self._acting_snapshot, self._target_snapshot = ModuleSnapshot(networks.acting), ModuleSnapshot(networks.target)
        self._snapshots = [self._acting_snapshot, self._target_snapshot]
        if networks.online is not networks.acting:
            self._snapshots.append(ModuleSnapshot(networks.online))
        self.learner, self.backend, self.reason = TorchLearner(model, networks), "torch", f"{backend=} was passed"
        if backend == "torch":
            return
        accelerator = backend
        if backend == "auto":
            accelerator = "cuda_graph" if networks.online.device.type == "cuda" else "numba"
        try:
            if accelerator == "numba":
                self._select_numba(model, networks, backend == "auto", has_custom_loss, batch_size)
            else:
                self._select_cuda_graph(model, networks, backend == "auto", has_custom_loss)
        except UnsupportedNetworkError as error:
            if backend != "auto":
                raise ValueError(f"{backend=} cannot run this model: {error}") from None
            self.reason = str(error)
        else:
            self.backend = accelerator
            if backend == "auto":
                self.reason = "it supports every layer and the loss"
        # After freeing a block this large, glibc keeps smaller ones on its heap. Otherwise it would return each batch
        # to the system, and page faults would cost more than the arithmetic.
        np.empty(31 << 20, np.uint8)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a model selects again, since accelerators point into the original's memory."""
        return NoneType, ()

    def is_current(
        self, networks: Networks, backend: Backend, has_custom_loss: bool, batch_size: int, *, is_acting: bool
    ) -> bool:
        """Whether `learner` is still right for these arguments. `is_acting` checks only the acting pass."""
        if (networks, backend, has_custom_loss, batch_size, *_get_torch_state()) != self._conditions:
            return False
        if is_acting:
            return not self._acting_snapshot.is_stale(include_backward=False)
        return not any(snapshot.is_stale(snapshot is not self._target_snapshot) for snapshot in self._snapshots)

    def _select_numba(
        self, model: Model, networks: Networks, is_automatic: bool, has_custom_loss: bool, batch_size: int
    ) -> None:
        _check_device(networks, "cpu")
        self.learner = acting_learner = NumbaActingLearner(model, networks)  # it remains if a check below fails
        _check_default_update(networks, has_custom_loss)
        if is_automatic and not acting_learner.is_faster_than_torch(batch_size):
            raise UnsupportedNetworkError(
                f"PyTorch's {th.get_num_threads()} threads are faster on a network this large"
            )
        self.learner = NumbaLearner(model, networks)

    def _select_cuda_graph(self, model: Model, networks: Networks, is_automatic: bool, has_custom_loss: bool) -> None:
        _check_device(networks, "cuda")
        if is_automatic:
            _check_default_update(networks, has_custom_loss)
            check_capture_safety(networks.online)
            check_capture_safety(networks.target)
        self.learner = CudaGraphLearner(model, networks)


def _get_torch_state() -> tuple[int, bool]:
    return th.get_num_threads(), th.is_autocast_enabled("cpu") or th.is_autocast_enabled("cuda")


def _check_device(networks: Networks, device_type: str) -> None:
    if networks.online.device.type != device_type:
        raise UnsupportedNetworkError(f"the device is {networks.online.device}, not {device_type}")
    if _get_torch_state()[1]:
        raise UnsupportedNetworkError("autocast is enabled")


def _check_default_update(networks: Networks, has_custom_loss: bool) -> None:
    if has_custom_loss:
        raise UnsupportedNetworkError("compute_loss is overridden")
    if networks.online is not networks.acting:
        raise UnsupportedNetworkError("the model's online network is not its policy's")
    if any(not each.requires_grad or has_gradient_hooks(each) for each in networks.online.parameters()):
        raise UnsupportedNetworkError("a parameter is frozen or has a gradient hook")
