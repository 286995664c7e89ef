"""Calls a model. A diagnosis copies this file into its script, so it needs only torch."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core.boundary import hands_over


def split_inputs(
    inputs: Sequence[Any] | Mapping[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def invoke(model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any]) -> Any:
    """Call code of the model or the compiler. What it raises is theirs."""
    return invoke_with(model, *split_inputs(inputs))


@hands_over
def invoke_with(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    return function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def as_given(model: torch.nn.Module) -> Callable[..., Any]:
    """Undoes `as_module`."""
    return model.function if isinstance(model, _Function) else model


def captured_by(function: Any) -> dict[str, Any]:
    """By name, what a callable holds, such as its closure and its default arguments."""
    if inspect.ismethod(function):
        return {"owner": function.__self__, "method": function.__func__}
    if isinstance(function, functools.partial):
        arguments = {f"argument{index}": value for index, value in enumerate(function.args)}
        return {"partial": function.func, **arguments, **function.keywords}
    if not inspect.isfunction(function):
        return {} if inspect.isclass(function) else dict(getattr(function, "__dict__", {}))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    return {
        **{name: cell.cell_contents for name, cell in cells if cell != types.CellType()},
        **dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)),
        **(function.__kwdefaults__ or {}),
    }


def modules_on(holder: Any) -> dict[str, torch.nn.Module]:
    """The modules among the attributes of an ordinary object, such as the `self` of a test."""
    if isinstance(holder, torch.nn.Module | type | types.ModuleType):
        return {}
    attributes: dict[str, Any] = {}
    for owner in (*reversed(type(holder).__mro__), holder):
        attributes |= getattr(owner, "__dict__", {})
    return {name: part for name, part in attributes.items() if isinstance(part, torch.nn.Module)}


def reachable_from(function: Any) -> list[tuple[str, Any]]:
    """What it holds, what the functions, lists and dicts among that hold, and so on."""
    found = {id(value): (name, value) for name, value in captured_by(function).items()}
    pending = list(found.values())
    # An object may hold other models besides. Those that are used have their names in the code.
    used = _names_in(function)
    for name, value in pending:
        used |= _names_in(value)
        parts: dict[str, Any] = {n: m for n, m in modules_on(value).items() if n in used}
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            parts = captured_by(value)
        elif type(value) in (list, tuple, dict):
            members = value.values() if type(value) is dict else value
            parts = {f"{name}_{index}": member for index, member in enumerate(members)}
        for entry in parts.items():
            if id(entry[1]) not in found:
                found[id(entry[1])] = entry
                pending.append(entry)
    return pending


def _names_in(function: Any) -> set[str]:
    plain = function.__func__ if inspect.ismethod(function) else function
    return set(plain.__code__.co_names) if inspect.isfunction(plain) else set()


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # The modules and weights that it holds must be cast, copied and compared.
        for name, held in reachable_from(function):
            is_weight = isinstance(held, torch.Tensor) and held.requires_grad and held.is_leaf
            if is_weight or isinstance(held, torch.nn.Module | torch.nn.Parameter):
                while hasattr(self, name):
                    name += "_"
                if isinstance(held, torch.nn.Module | torch.nn.Parameter):
                    setattr(self, name, held)
                else:
                    self.register_buffer(name, held)

    @hands_over
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
