"""Takes any nesting of values apart into named leaves.

A diagnosis copies this file into its script, so it imports nothing from this package.
"""

import dataclasses
import enum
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
    *(type(None), str, bytes, range, slice, set, frozenset, enum.Enum, type),
    *(torch.dtype, torch.device, torch.layout),
)
_NUMERIC = (torch.Tensor, np.ndarray, np.generic, numbers.Number)
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
# How deep to look for tensors in a module's attribute. This reaches into a key-value cache, but
# stops before it has followed a logger through the whole program.
_ATTRIBUTE_DEPTH = 3
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Container:
    """Stands for a container itself, so that its type is compared too."""

    type_name: str


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that cannot be looked into."""

    type_name: str


def walk(
    value: Any, path: str, depth: float = math.inf, _parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield (path, leaf), where the path is the Python expression that reaches the leaf."""
    if isinstance(value, _NUMERIC + _PLAIN):
        yield path, value
        return
    children = children_of(value)
    if children is None:
        yield path, Opaque(type(value).__name__)
        return
    yield path, Container(type(value).__name__)
    if depth and id(value) not in _parents:
        for step, child in children:
            yield from walk(child, path + step, depth - 1, (*_parents, id(value)))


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


def attribute_state(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers that modules keep in plain attributes rather than in buffers."""
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name in MODULE_INTERNALS:
                continue
            path = f"{prefix}.{name}" if prefix else name
            if isinstance(value, torch.Tensor) or type(value) in (int, float):
                yield path, value
            else:
                yield from tensors_in(value, path, _ATTRIBUTE_DEPTH)


def children_of(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, _CODE):
        return None
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, torch.nn.Module):
        return [(f".{name}", t) for name, t in (*value.named_parameters(), *value.named_buffers())]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = list(getattr(value, "__dict__", ()))
        for cls in type(value).__mro__:
            slots = vars(cls).get("__slots__", ())
            names += [slots] if isinstance(slots, str) else slots
    names = [name for name in names if not name.startswith("__") and hasattr(value, name)]
    return [(f".{name}", getattr(value, name)) for name in names] or None
