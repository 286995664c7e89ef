"""Takes any nesting of values apart into named leaves.

A diagnosis copies this file into its script, so it imports nothing from this package.
"""

import dataclasses
import enum
import itertools
import math
import numbers
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_PLAIN = (
    *(type(None), str, bytes, range, slice, set, frozenset, enum.Enum, type, BaseException),
    *(torch.dtype, torch.device, torch.layout),
)
_NUMERIC = (torch.Tensor, np.ndarray, np.generic, numbers.Number)
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
# How deep to look for tensors in a module's attribute. This reaches into a key-value cache, but
# stops before it has followed a logger through the whole program.
_ATTRIBUTE_DEPTH = 3
# The most leaves that a container may have, to be opened again by each path that leads to it.
_LARGEST_REOPENED = 1000
# torch.compile(module) adds this to paths. It is left out, so that every run has the same ones.
COMPILED_STEP = "_orig_mod."
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Container:
    """Stands for a container itself, so that its type is compared too."""

    type_name: str


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that cannot be looked into."""

    type_name: str


@dataclass
class _Opened:
    """A container whose children `walk` is going through."""

    value: Any
    path: str
    depth: float
    children: Iterator[tuple[str, Any]]
    # How many leaves had been yielded before them.
    start: int
    in_cycle: bool = False


def walk(
    value: Any, path: str, depth: float = math.inf, names: Mapping[int, str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield (path, leaf), where the path is the Python expression that reaches the leaf.

    `names` says, by their ids, what to call objects that are the keys of a mapping.

    A container that is met again is opened again, so that it looks like a copy of itself. If it is
    large or part of a cycle it is not, because the paths to it may be countless.
    """
    opened: list[_Opened] = []
    on_the_way: set[int] = set()
    # Holding these keeps their ids from being used again.
    only_once: dict[tuple[int, float], Any] = {}
    for count in itertools.count(1):
        if isinstance(value, _NUMERIC + _PLAIN):
            yield path, value
        elif (children := children_of(value, names)) is None:
            yield path, Opaque(type(value).__name__)
        else:
            yield path, Container(type(value).__name__)
            if id(value) in on_the_way or (id(value), depth) in only_once:
                opened[-1].in_cycle = True
            elif depth:
                opened.append(_Opened(value, path, depth, iter(children), count))
                on_the_way.add(id(value))
        while opened and (child := next(opened[-1].children, None)) is None:
            closed = opened.pop()
            on_the_way.remove(id(closed.value))
            if closed.in_cycle or count - closed.start > _LARGEST_REOPENED:
                only_once[id(closed.value), closed.depth] = closed.value
            if opened:
                opened[-1].in_cycle |= closed.in_cycle
        if not opened or child is None:
            return
        path = opened[-1].path + child[0].replace(COMPILED_STEP, "")
        value, depth = child[1], opened[-1].depth - 1


def tensors_in(
    value: Any, path: str = "", depth: float = math.inf
) -> Iterator[tuple[str, torch.Tensor]]:
    return (
        (name, leaf) for name, leaf in walk(value, path, depth) if isinstance(leaf, torch.Tensor)
    )


def holds_numbers(value: Any) -> bool:
    return any(
        leaf.numel() if isinstance(leaf, torch.Tensor) else getattr(leaf, "size", 1)
        for _, leaf in walk(value, "")
        if isinstance(leaf, _NUMERIC)
    )


def weight_names(model: torch.nn.Module) -> dict[int, str]:
    """The `names` for `walk`. An optimizer keeps its state by weight."""
    return {id(tensor): name for name, tensor in tensors_in(model, "model")}


def attribute_state(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers that modules keep in plain attributes rather than in buffers."""
    names = weight_names(model)
    for prefix, module in model.named_modules():
        if "dynamo_ctx" in vars(module):  # The wrapper that torch.compile puts around a module.
            continue
        for name, value in vars(module).items():
            if name in MODULE_INTERNALS:
                continue
            path = (f"{prefix}.{name}" if prefix else name).replace(COMPILED_STEP, "")
            if isinstance(value, torch.Tensor) or type(value) in (int, float):
                yield path, value
            else:
                parts = walk(value, path, _ATTRIBUTE_DEPTH, names)
                yield from (part for part in parts if isinstance(part[1], torch.Tensor))


def children_of(value: Any, names: Mapping[int, str] | None = None) -> list[tuple[str, Any]] | None:
    if isinstance(value, _CODE):
        return None
    if isinstance(value, Mapping):
        entries = enumerate(value.items())
        return [
            (f"[{_key_text(key, index, names or {})}]", child) for index, (key, child) in entries
        ]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, torch.nn.Module):
        return [(f".{name}", t) for name, t in (*value.named_parameters(), *value.named_buffers())]
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    else:
        fields = list(getattr(value, "__dict__", ()))
        for cls in type(value).__mro__:
            slots = vars(cls).get("__slots__", ())
            fields += [slots] if isinstance(slots, str) else slots
    fields = [name for name in fields if not name.startswith("__") and hasattr(value, name)]
    return [(f".{name}", getattr(value, name)) for name in fields] or None


def _key_text(key: Any, position: int, names: Mapping[int, str]) -> str:
    """The repr of a tensor or another object holds values or an address, which differ by run."""
    if id(key) in names:
        return names[id(key)]
    return repr(key) if _is_literal(key) else f"<key {position}>"


def _is_literal(key: Any) -> bool:
    if isinstance(key, tuple | frozenset):
        return all(map(_is_literal, key))
    return isinstance(key, (*_PLAIN, np.generic, numbers.Number))
