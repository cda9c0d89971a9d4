"""The only module that reads PyTorch's private attributes. pyproject.toml bounds the versions that it supports."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _MODULE_HOOKS]
_get_gradient_state = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def get_children(module: nn.Module) -> list[nn.Module]:
    """As `module.children()`, but a child that occurs twice is listed twice."""
    return [child for child in module._modules.values() if child is not None]


def list_modules(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()`, in a fifth of the time, but breadth first and with duplicates."""
    modules = [module]
    for each in modules:
        if children := each._modules:
            modules += [child for child in children.values() if child is not None]
    return modules


def set_training_flags(modules: list[nn.Module], training: bool) -> None:
    """Assign `training` without `Module.__setattr__`, which would take longer than a small forward pass."""
    for module in modules:
        vars(module)["training"] = training


def is_customized(module: nn.Module) -> bool:
    """Whether the module has a hook, its own or a global one, or a method that was assigned to the instance."""
    state = vars(module)
    has_hook = any(_GLOBAL_HOOKS) or any(state[name] for name in _MODULE_HOOKS)
    return has_hook or "forward" in state or "extract_features" in state


def has_gradient_hooks(parameter: th.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: th.optim.Optimizer) -> bool:
    """Whether `optimizer.step` runs other code too. PyTorch's schedulers assign a wrapper to the instance."""
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or "step" in vars(optimizer))


def interpolate_parameters(targets: Sequence[th.Tensor], sources: Sequence[th.Tensor], weight: float) -> None:
    """Move each of `targets` the fraction `weight` of the way to its source, in one call."""
    with th.no_grad():
        th._foreach_lerp_(list(targets), list(sources), weight)


def list_tensors(structure: Any) -> list[th.Tensor]:
    """The tensors in nested tuples and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(structure) if isinstance(leaf, th.Tensor)]


def describe_tensors(structure: Any) -> tuple[tuple[th.Size, th.dtype], ...]:
    return tuple((tensor.shape, tensor.dtype) for tensor in list_tensors(structure))


def copy_tensors(targets: list[th.Tensor], sources: list[th.Tensor]) -> None:
    """Copy each of `sources` into its target, in one call."""
    th._foreach_copy_(targets, sources)


def map_tensors(function: Callable[[th.Tensor], Any], structure: Any) -> Any:
    return _pytree.tree_map_only(th.Tensor, function, structure)


class ModuleSnapshot:
    """Detects a change to a network's modules, hooks or tensor addresses. It runs at each step, so it reads little."""

    def __init__(self, network: nn.Module) -> None:
        # These references also keep each `id` and address from being reused.
        self._modules = list(network.modules())
        self._tensors = [*network.parameters(), *network.buffers()]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._states = [vars(module) for module in self._modules]
        members = [state[name] for state in self._states for name in ("_modules", "_parameters", "_buffers")]
        self._member_views = [each.values() for each in members if each]
        self._forward_containers: list[Any] = [*self._states, *self._list_hooks(_MODULE_HOOKS[:2]), *_GLOBAL_HOOKS]
        self._backward_containers = [*self._list_hooks(_MODULE_HOOKS[2:]), *(each for each in members if not each)]
        self._parameters = list(network.parameters())
        self._forward_fingerprint, self._backward_fingerprint = self._read_forward_state(), self._read_backward_state()

    def is_stale(self, include_backward: bool) -> bool:
        """Whether the forward pass may have changed, or with `include_backward` either pass."""
        if self._read_forward_state() != self._forward_fingerprint:
            return True
        return include_backward and self._read_backward_state() != self._backward_fingerprint

    def _list_hooks(self, names: Sequence[str]) -> list[dict[int, Any]]:
        return [state[name] for state in self._states for name in names]

    def _read_forward_state(self) -> list[int]:
        return [
            *map(len, self._forward_containers),
            *map(id, chain.from_iterable(self._member_views)),
            *map(th.Tensor.data_ptr, self._tensors),
        ]

    def _read_backward_state(self) -> list[object]:
        flags = chain.from_iterable(map(_get_gradient_state, self._parameters))
        return [*map(len, self._backward_containers), *map(bool, flags)]
