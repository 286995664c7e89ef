"""Points the functions of a copied model at the copy.

deepcopy shares functions. So a `forward` that was wrapped or compiled and then assigned, or a hook
that closes over a layer, would go on running the original model.
"""

import copy
import functools
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from ..calls import captured_by, modules_on

_CALLABLES = (FunctionType, MethodType, functools.partial)


class Rebinder:
    """Works on the memo of a finished deepcopy, which maps the id of each object to its copy."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo

    def rebind_copies(self) -> None:
        """Replace the functions that the copied objects hold, where they lead to an original."""
        for original, copied in list(self._memo.items()):
            if original in (id(copied), id(self._memo)):  # It is shared, or deepcopy's own list.
                continue
            holder: Any = copied if isinstance(copied, dict | list) else _attributes(copied)
            for key, value in list(
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            ):
                if type(value) in _CALLABLES:
                    holder[key] = self.rebound(value)

    def rebound(self, value: Any) -> Any:
        """The value itself, unless it leads to something that has been copied."""
        if not self._leads_to_original(value, set()):
            return value
        if id(value) in self._memo and type(value) not in (MethodType, functools.partial):
            return self._memo[id(value)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self.rebound(value.__func__), self.rebound(value.__self__))
        if isinstance(value, functools.partial):
            args, keywords = self.rebound(value.args), self.rebound(value.keywords)
            partial = functools.partial(self.rebound(value.func), *args, **keywords)
            vars(partial).update(self.rebound(vars(value)))
            return partial
        if type(value) is dict:
            return {key: self.rebound(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.rebound, value))
        if not (modules := modules_on(value)):
            return copy.deepcopy(value, self._memo)
        # The object may hold much else, as a test case does. That stays shared.
        holder = copy.copy(value)
        self._remember(value, holder)
        vars(holder).update(self.rebound(modules))
        return holder

    def _function(self, original: FunctionType) -> FunctionType:
        cells = original.__closure__ or ()
        # Functions that shared a variable share its new cell too.
        moved = [c for c in cells if id(c) not in self._memo and self._leads_to_original(c, set())]
        for cell in moved:
            self._remember(cell, CellType())
        closure = tuple(self._memo.get(id(cell), cell) for cell in cells)
        function = FunctionType(original.__code__, original.__globals__, closure=closure)
        self._remember(original, function)
        for cell in moved:
            self._memo[id(cell)].cell_contents = self.rebound(cell.cell_contents)
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__"):
            setattr(function, name, self.rebound(getattr(original, name)))
        for name, value in vars(original).items():
            # Dynamo recognises its own wrappers by an attribute that holds their id.
            is_own_id = type(value) is int and value == id(original)
            setattr(function, name, id(function) if is_own_id else self.rebound(value))
        return function

    def _remember(self, original: Any, copied: Any) -> None:
        self._memo[id(original)] = copied
        self._memo.setdefault(id(self._memo), []).append(original)  # Or its id could be reused.

    def _leads_to_original(self, value: Any, seen: set[int]) -> bool:
        if self._memo.get(id(value), value) is not value:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        return any(self._leads_to_original(part, seen) for part in _parts(value))


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in _CALLABLES:
        return captured_by(value).values()
    if type(value) is CellType:
        return [] if value == CellType() else [value.cell_contents]
    if type(value) in (dict, list, tuple):
        return value.values() if type(value) is dict else value
    if isinstance(value, torch.optim.Optimizer):
        return value.param_groups
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return [value.optimizer]
    return modules_on(value).values()


def _attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}
