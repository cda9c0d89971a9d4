"""Writes an agent as an ONNX model or as NumPy arrays."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.files import atomic_write
from sb3_dueling_per.pretrained import save_weights

MASKS_INPUT, OUTPUTS = "action_masks", ["action", "q_values"]


def export_weights(agent: Agent, path: Path) -> None:
    """Write the online network of `agent` to `path`, in the format of the pretrained agent."""
    if agent.normalizer is not None and agent.normalizer.norm_obs:
        raise ValueError("The weights would lack the model's VecNormalize statistics; --onnx includes them")
    save_weights(agent.model, path)


def export_onnx(agent: Agent, path: Path) -> None:
    """Write the greedy policy of `agent` to `path`.

    The inputs are `observation`, or one per key of a `Dict` space, and for a model with masks the Boolean
    `action_masks`, `(batch_size, mask_size)`. The outputs are `action`, `(batch_size, *action_space.shape)`, and
    `q_values`, `(batch_size, mask_size)`.
    """
    if not find_spec("onnxscript"):
        raise ImportError('ONNX export requires the `onnx` extra: pip install ".[onnx]"')
    space = agent.model.observation_space
    input_spaces = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
    examples = {name: np.stack([subspace.sample(), subspace.sample()]) for name, subspace in input_spaces.items()}
    if duplicates := examples.keys() & {*OUTPUTS, *[MASKS_INPUT] * agent.model.use_action_masks}:
        raise ValueError(f"The observation key {min(duplicates)!r} is also the name of an ONNX input or output")
    if agent.model.use_action_masks:
        examples[MASKS_INPUT] = np.ones((2, agent.model.action_layout.mask_size), bool)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with atomic_write(path) as file, warnings.catch_warnings(action="ignore"):
        program = th.onnx.export(
            _OnnxPolicy(agent).eval(),
            tuple(map(th.from_numpy, examples.values())),
            input_names=list(examples),
            output_names=OUTPUTS,
            dynamic_shapes=(tuple({0: "batch"} for _ in examples),),
            verbose=False,
        )
        assert program is not None
        file.write(program.model_proto.SerializeToString())


class _OnnxPolicy(th.nn.Module):
    """Maps unnormalized observations, followed by the masks if any, to the greedy actions and the Q-values."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy: Any = agent.model.policy
        self._use_action_masks = agent.model.use_action_masks
        self._normalizer = agent.normalizer if agent.normalizer is not None and agent.normalizer.norm_obs else None

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        inputs, masks = (inputs[:-1], inputs[-1]) if self._use_action_masks else (inputs, None)
        space = self.policy.observation_space
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else [None]
        observations = {key: self._normalize_input(key, tensor) for key, tensor in zip(keys, inputs, strict=True)}
        return self.policy.compute_actions_and_q_values(observations.get(None, observations), masks)

    def _normalize_input(self, key: str | None, tensor: th.Tensor) -> th.Tensor:
        if (normalizer := self._normalizer) is None:
            return tensor
        all_statistics: Any = normalizer.obs_rms
        if (statistics := all_statistics if key is None else all_statistics.get(key)) is None:
            return tensor
        mean, deviation = th.tensor(statistics.mean), th.tensor(np.sqrt(statistics.var + normalizer.epsilon))
        return ((tensor - mean) / deviation).clamp(-normalizer.clip_obs, normalizer.clip_obs).float()
