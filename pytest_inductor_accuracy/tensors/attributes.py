"""Notices state that a model keeps in Python objects, which the comparison does not look at."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from .calls import as_given, captured_by
from .leaves import MODULE_INTERNALS

# This reaches the fields of an object in a module's list.
_DEPTH = 3


class StateChanges:
    """Whether a call has changed an attribute of a module, or the closure of a function."""

    def __init__(self) -> None:
        self.seen = False

    def watch(self, model: torch.nn.Module) -> Callable[[], None]:
        """Returns the function to call after each call of the model."""
        before = _contents(model)

        def compare() -> None:
            now = _contents(model)
            self.seen |= len(now) != len(before) or any(map(_differ, before, now))

        return compare


def _contents(model: torch.nn.Module) -> list[Any]:
    found = [v for m in model.modules() for n, v in vars(m).items() if n not in MODULE_INTERNALS]
    if as_given(model) is not model:
        found += captured_by(as_given(model)).values()
    level = found
    for _ in range(_DEPTH - 1):
        level = [part for value in level for part in _parts(value)]
        found = found + level
    return found


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    is_data = not callable(value) and not isinstance(value, torch.Tensor | type(torch))
    return list(getattr(value, "__dict__", {}).values()) if is_data else []


def _differ(first: Any, second: Any) -> bool:
    by_value = type(first) is type(second) and type(first) in (int, float, str)
    return first is not second and not (by_value and first == second)
