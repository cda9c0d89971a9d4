"""The passes of one update, prepared in Python so that they run in one call without the GIL."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_dueling_per.numba_backend import interpreter
from sb3_dueling_per.numba_backend.losses import LossBatch
from sb3_dueling_per.numba_backend.network import NumbaNetwork

type LossResult = tuple[float, float, float, np.ndarray]  # the loss, the mean Q-value and absolute TD error, TD errors


class UpdatePasses:
    """One thread's views of the weights. Each view has its own gradient and noise buffers."""

    def __init__(self, online: BasePolicy, target: BasePolicy) -> None:
        # In the order of `compute_loss`: the online pass, the target pass and the selection pass.
        self._networks = self.online, self._target, self._selection = tuple(map(NumbaNetwork, (online, target, online)))
        self._has_equal_encoders = self._target.encoder_key == self._selection.encoder_key

    def sample_noises(self, enabled: bool, double_q: bool) -> list[list[np.ndarray]]:
        """The noise of each pass, or no entries if there are no noisy layers."""
        networks = self._networks[: 2 + double_q] if self.online.noisy_weights or self._target.noisy_weights else ()
        return [network.sample_noise(enabled) for network in networks]

    def prepare_job(
        self,
        observations: Any,
        next_observations: Any,
        batch: LossBatch,
        noises: list[list[np.ndarray]],
        double_q: bool,
    ) -> Callable[[], LossResult]:
        """Apply `noises` and encode the observations. The job fills `online.gradient`."""
        for network, noise in zip(self._networks, noises, strict=False):
            network.apply_noise(noise)
        selection_inputs = target_inputs = self._target.encode(next_observations)
        if double_q and not self._has_equal_encoders:
            selection_inputs = self._selection.encode(next_observations)
        passes = self.online.layers, self._target.layers, self._selection.layers[: None if double_q else 0]
        return partial(
            self._run_passes, passes, (self.online.encode(observations), target_inputs, selection_inputs), batch
        )

    def _run_passes(
        self, passes: tuple[np.ndarray, ...], inputs: tuple[np.ndarray, ...], batch: LossBatch
    ) -> LossResult:
        result = interpreter.compute_gradients(passes, inputs, batch)
        for weights in self.online.noisy_weights:
            weights.compute_sigma_gradients()
        return result
