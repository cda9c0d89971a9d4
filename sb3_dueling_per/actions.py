"""Maps the actions of a discrete space to the outputs of a Q-network."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

MAX_JOINT_ACTIONS = 256  # by default, larger products of choices get one output per choice, not per action

type Array = Any  # a NumPy array or a tensor; a method returns the kind that it receives


class ActionLayout:
    """The outputs form branches, and Q(s, a) is the sum of one output from each branch.

    A `Discrete` space has one branch, with one output per action. So has a joint layout of a `MultiDiscrete` or
    `MultiBinary` space, in C order. Otherwise each dimension is a branch, with one output per choice.

    :param space: A `Discrete`, `MultiDiscrete` or `MultiBinary` space.
    :param joint: Whether each combination of choices has its own output. By default, if there are at most 256.
    """

    def __init__(self, space: spaces.Space, joint: bool | None = None) -> None:
        match space:
            case spaces.Discrete():
                sizes, starts = np.array([space.n], np.int64), np.array([space.start], np.int64)
            case spaces.MultiDiscrete():
                sizes, starts = space.nvec.astype(np.int64).ravel(), space.start.astype(np.int64).ravel()
            case spaces.MultiBinary():
                sizes, starts = np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape), np.int64)
            case _:
                raise ValueError(f"The action space must be Discrete, MultiDiscrete or MultiBinary, not {space}")
        self.space = space
        self.choice_counts: tuple[int, ...] = tuple(sizes.tolist())
        action_count = math.prod(self.choice_counts)
        self.is_joint = len(sizes) == 1 or (action_count <= MAX_JOINT_ACTIONS if joint is None else joint)
        if self.is_joint and action_count > 2**24:
            raise ValueError(f"{space} has {action_count:,} actions; one output for each is limited to {2**24:,}")
        self.branch_sizes = (action_count,) if self.is_joint else self.choice_counts
        self.branch_offsets = np.cumsum([0, *self.branch_sizes])
        self.choice_offsets = np.cumsum([0, *self.choice_counts])
        self.output_size, self.mask_size = sum(self.branch_sizes), sum(self.choice_counts)
        self.is_identity = isinstance(space, spaces.Discrete) and space.start == 0
        self._constants = {"sizes": sizes, "starts": starts, "shifts": self.choice_offsets[:-1] - starts}
        if self.is_joint:
            choices = np.array(np.unravel_index(np.arange(action_count), self.choice_counts))
            self._constants["strides"] = action_count // np.cumprod(sizes)
            self._constants["output_choices"] = choices + self.choice_offsets[:-1, None]
        self._device_constants: dict[tuple[str, th.device], th.Tensor] = {}

    def __reduce__(self) -> tuple[type[ActionLayout], tuple[spaces.Space, bool]]:
        return ActionLayout, (self.space, self.is_joint)

    def encode_actions(self, actions: Array) -> Array:
        """Convert the env's actions, `(batch_size, ...)`, to output indices, `(batch_size, branch_count)`."""
        actions = actions.reshape(len(actions), -1)
        actions = actions.long() if isinstance(actions, th.Tensor) else actions.astype(np.int64, copy=False)
        if self.is_identity:
            return actions
        if not self.is_joint:
            return actions + self._get_constant("shifts", actions)
        choices = actions - self._get_constant("starts", actions)
        return (choices * self._get_constant("strides", actions)).sum(1)[:, None]

    def decode_actions(self, indices: Array) -> Array:
        """Convert output indices, `(batch_size, branch_count)`, to actions, `(batch_size, *space.shape)`."""
        if self.is_identity:
            return indices[:, 0]
        if self.is_joint:
            choices = indices // self._get_constant("strides", indices) % self._get_constant("sizes", indices)
            actions = choices + self._get_constant("starts", indices)
        else:
            actions = indices - self._get_constant("shifts", indices)
        actions = actions.reshape(-1, *self.space.shape or ())
        return actions if isinstance(actions, th.Tensor) else actions.astype(self.space.dtype, copy=False)

    def expand_masks(self, masks: Array) -> Array:
        """Convert masks of choices, `(batch_size, mask_size)`, to masks of outputs, `(batch_size, output_size)`."""
        if len(self.branch_sizes) == len(self.choice_counts):
            return masks
        return masks[:, self._get_constant("output_choices", masks)].all(1)

    def select_greedy(self, q_values: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        """The output indices of the best valid action, `(batch_size, branch_count)`.

        :param q_values: `(batch_size, output_size)`.
        :param masks: True for each valid choice, `(batch_size, mask_size)`.
        """
        q_values = self._mask_outputs(q_values, masks)
        if self.is_joint:
            return q_values.argmax(dim=1, keepdim=True)
        branches = pairwise(self.branch_offsets.tolist())
        return th.stack([q_values[:, start:stop].argmax(dim=1) + start for start, stop in branches], dim=1)

    def gather_values(self, values: th.Tensor, indices: th.Tensor) -> th.Tensor:
        """The values of the actions with these output indices, `(batch_size, branch_count)`.

        Q-values, `(batch_size, output_size)`, give `(batch_size, 1)`.
        Quantiles, `(batch_size, n_quantiles, output_size)`, give `(batch_size, n_quantiles)`.
        """
        if values.ndim == 3:
            return values.gather(2, indices[:, None].expand(-1, values.shape[1], -1)).sum(dim=2)
        return values.gather(1, indices) if self.is_joint else values.gather(1, indices).sum(dim=1, keepdim=True)

    def compute_choice_values(self, q_values: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        """For each choice, the value of the best valid action that includes it, or -inf: `(batch_size, mask_size)`.

        :param q_values: `(batch_size, output_size)`.
        :param masks: True for each valid choice, `(batch_size, mask_size)`.
        """
        q_values = self._mask_outputs(q_values, masks)
        if len(self.choice_counts) == 1:
            return q_values
        if self.is_joint:
            table = q_values.unflatten(1, self.choice_counts)
            parts = [table.movedim(axis, 1).flatten(2).amax(dim=2) for axis in range(1, table.ndim)]
            return th.cat(parts, dim=1)
        branches = q_values.split(self.branch_sizes, dim=1)
        maxima = [branch.amax(dim=1, keepdim=True) for branch in branches]
        gaps = th.cat([maximum - branch for branch, maximum in zip(branches, maxima, strict=True)], dim=1)
        return sum(maxima) - gaps

    def _mask_outputs(self, q_values: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return q_values if masks is None else q_values.masked_fill(~self.expand_masks(masks), -math.inf)

    def _get_constant(self, name: str, like: Array) -> Array:
        constant = self._constants[name]
        if not isinstance(like, th.Tensor):
            return constant
        if like.is_cpu:
            return th.from_numpy(constant)
        if (key := (name, like.device)) not in self._device_constants:  # a CUDA graph cannot capture the copy
            self._device_constants[key] = th.tensor(constant, device=like.device)
        return self._device_constants[key]
