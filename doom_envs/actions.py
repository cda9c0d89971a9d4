"""Maps a scenario's buttons to a discrete action space."""

import math
import operator
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from gymnasium import spaces
from gymnasium.error import InvalidAction

from doom_envs.checks import check_choice, check_names

MAX_ACTIONS = 4096
KINDS = ("combined", "single", "multi_discrete", None)

# An action presses at most one button of each group. Any other button is a group of its own.
GROUPS = (("MOVE_FORWARD", "MOVE_BACKWARD", "MOVE_LEFT", "MOVE_RIGHT"), ("TURN_LEFT", "TURN_RIGHT"))
# A group under "multi_discrete" only: the indices of "combined" actions are part of saved models.
WEAPON_GROUP = (*(f"SELECT_WEAPON{slot}" for slot in "1234567890"), "SELECT_NEXT_WEAPON", "SELECT_PREV_WEAPON")
# The values of each continuous button: degrees per tic, or Doom's walking and running speeds.
DELTA_STEPS = {
    "TURN_LEFT_RIGHT_DELTA": (-6, -1, 1, 6),
    "LOOK_UP_DOWN_DELTA": (-3, -1, 1, 3),
    "MOVE_FORWARD_BACKWARD_DELTA": (-50, -25, 25, 50),
    "MOVE_LEFT_RIGHT_DELTA": (-40, -24, 24, 40),
    "MOVE_UP_DOWN_DELTA": (-40, -20, 20, 40),
}


class _Choice(NamedTuple):
    name: str
    button_index: int
    value: float


_NOOP = _Choice("NOOP", 0, 0.0)


class ActionSet:
    """The actions that a list of buttons gives.

    `factors` is the number of choices in each group, slowest-changing first. For a `Discrete` space, `button_states`
    holds each action's value for each button.

    :param buttons: ViZDoom button names.
    :param kind: `"combined"`, `"single"`, `"multi_discrete"`, or a list of names such as `"MOVE_FORWARD+ATTACK"`.
        None selects `"combined"` if that gives at most `MAX_ACTIONS` actions, and `"multi_discrete"` otherwise.
    """

    def __init__(self, buttons: list[str], kind: str | Sequence[str] | None) -> None:
        if not buttons:
            raise ValueError("The scenario's .cfg lists no available_buttons")
        self._button_count = len(buttons)
        self.kind: str | list[str]
        self.factors: tuple[int, ...]
        if isinstance(kind, list | tuple):
            self._actions = _parse_actions(buttons, kind)
            self.kind, self.factors = self.get_meanings(), (len(kind),)
        else:
            self.kind, self._groups = _select_groups(buttons, check_choice("actions", kind, KINDS))
            self.factors = tuple(map(len, self._groups))
            self._actions = [] if self.kind == "multi_discrete" else list(product(*self._groups))
        self.button_states = [self._sum_choices(choices) for choices in self._actions]
        self.space: spaces.Space = (
            spaces.Discrete(len(self._actions)) if self._actions else spaces.MultiDiscrete(list(self.factors))
        )

    def get_meanings(self) -> list[Any]:
        """The name of each action, or for a `MultiDiscrete` space, a list of names for each dimension."""
        if not self._actions:
            return [[choice.name for choice in group] for group in self._groups]
        return ["+".join(choice.name for choice in action if choice.value) or _NOOP.name for action in self._actions]

    def get_button_states(self, action: Any) -> list[float]:
        """Each button's value under `action`. Raises `InvalidAction` if it is outside `space`."""
        try:
            if self._actions:
                if (index := operator.index(action)) >= 0:
                    return self.button_states[index]
            elif min(indices := list(map(operator.index, action))) >= 0:
                return self._sum_choices([group[index] for group, index in zip(self._groups, indices, strict=True)])
        except TypeError, IndexError, ValueError:
            pass
        if self._actions:
            raise InvalidAction(f"An action is an integer from 0 to {len(self._actions) - 1}, not {action!r}")
        raise InvalidAction(f"An action is {len(self.factors)} integers from 0 to below {self.factors}, not {action!r}")

    def _sum_choices(self, choices: Sequence[_Choice]) -> list[float]:
        button_states = [0.0] * self._button_count
        for choice in choices:
            button_states[choice.button_index] += choice.value
        return button_states


def _select_groups(buttons: list[str], kind: str | None) -> tuple[str, list[list[_Choice]]]:
    """The resolved `kind`, and its groups of choices."""
    if kind == "single":
        return kind, [[choice for button in buttons for choice in _list_choices(buttons, button)]]
    groups = _build_groups(buttons, GROUPS)
    combination_count = math.prod(map(len, groups))
    if kind != "multi_discrete" and combination_count <= MAX_ACTIONS:
        return "combined", groups
    if kind == "combined":
        raise ValueError(
            f"actions='combined' gives {combination_count:,} actions, and the limit is {MAX_ACTIONS:,}; "
            "select fewer `buttons`, or use actions='multi_discrete' or 'single'"
        )
    return "multi_discrete", _build_groups(buttons, (*GROUPS, WEAPON_GROUP))


def _parse_actions(buttons: list[str], names: Sequence[object]) -> list[tuple[_Choice, ...]]:
    """Invert `ActionSet.get_meanings`."""
    if not 0 < len(names) <= MAX_ACTIONS:
        raise ValueError(f"actions must list 1 to {MAX_ACTIONS:,} actions, not {len(names):,}")
    choices = {choice.name: choice for button in buttons for choice in _list_choices(buttons, button)}
    choices[_NOOP.name] = _NOOP
    actions = []
    for name in names:
        parts = check_names(f"The action {name!r}", [part.strip() for part in str(name).split("+")], choices)
        actions.append(tuple(sorted({choices[part] for part in parts})))
    return actions


def _build_groups(buttons: list[str], named_groups: Sequence[Sequence[str]]) -> list[list[_Choice]]:
    groups = [[button for button in group if button in buttons] for group in named_groups]
    groups += [[button] for button in buttons if not any(button in group for group in named_groups)]
    return [
        [_NOOP, *(choice for button in group for choice in _list_choices(buttons, button))] for group in groups if group
    ]


def _list_choices(buttons: list[str], button: str) -> list[_Choice]:
    index = buttons.index(button)
    if button in DELTA_STEPS:
        return [_Choice(f"{button}={step}", index, step) for step in DELTA_STEPS[button]]
    return [_Choice(button, index, 1.0)]
