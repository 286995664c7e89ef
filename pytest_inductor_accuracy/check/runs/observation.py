"""The values that a run leaves behind for the comparison."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.errors import describe_error
from ...numerics.rule import comparable_numbers
from ...tensors.aliasing import Aliases
from ...tensors.leaves import Container, Opaque
from ...tensors.subclasses import is_wrapper, plain_parts


class LeafKind(enum.Enum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "state"
    INPUT = "input"


@dataclass(frozen=True)
class Leaf:
    """A copy of one value.

    `form` describes its type, dtype and shape, and must be the same in every run. Expected rows
    store it in their causes, so its wording is fixed. `numbers` holds the elements, flat and on the
    CPU, which may differ within a limit.
    """

    kind: LeafKind
    form: str
    numbers: torch.Tensor | None = None
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] | None = None
    opaque: bool = False
    # For an exception, its type and message. A compiled kernel words those in its own way.
    error: str | None = None
    # Set for a gradient that is None. Its numbers are then zeros.
    missing: bool = False
    # For a weight, its numbers when the run began.
    start: torch.Tensor | None = None
    requires_grad: bool = False

    @property
    def is_updated_weight(self) -> bool:
        if self.start is None or self.numbers is None or self.start is self.numbers:
            return False
        return not self.start.equal(self.numbers)

    @property
    def value(self) -> Any:
        """For a debugger: the numbers in their shape, or else the words for it."""
        if self.numbers is None:
            return self.error or self.form
        is_complex = self.numbers.numel() != math.prod(self.shape)
        return self.numbers.view((*self.shape, 2) if is_complex else self.shape)


@dataclass(frozen=True)
class Snapshot:
    """All that the model's caller could see after one call. Leaves go by paths like output[0]."""

    leaves: dict[str, Leaf]
    aliases: Aliases
    # The state and inputs that this call changed.
    mutated: frozenset[str] = frozenset()


# One run: a snapshot for each of its calls.
Observation = list[Snapshot]
# Names one leaf of a run: the index of the call, and the leaf's path.
Key = tuple[int, str]


def leaves_of(observation: Observation) -> dict[Key, Leaf]:
    return {
        (index, name): leaf
        for index, snapshot in enumerate(observation)
        for name, leaf in snapshot.leaves.items()
    }


def share_equal_leaves(first: Observation, second: Observation) -> Observation:
    """Saves memory: where the two runs agree, `second` is made to point at the leaf of `first`."""
    for known, snapshot in zip(first, second, strict=False):
        for name, leaf in snapshot.leaves.items():
            if name in known.leaves and same_leaf(leaf, known.leaves[name]):
                snapshot.leaves[name] = known.leaves[name]
    return second


def same_leaf(first: Leaf, second: Leaf) -> bool:
    if first is second:
        return True
    if first.form != second.form:
        return False
    if first.numbers is None or second.numbers is None or first.numbers.equal(second.numbers):
        return True
    return torch.allclose(first.numbers, second.numbers, rtol=0, atol=0, equal_nan=True)


def make_leaves(kind: LeafKind, value: Any, path: str) -> Iterator[tuple[str, Leaf]]:
    """One leaf, or for a tensor subclass one for each plain tensor inside."""
    if not isinstance(value, torch.Tensor) or not is_wrapper(value):
        yield path, make_leaf(kind, value)
        return
    # Eager waits for the result of a collective when it is used, and a compiled graph at its end.
    wrapper = "" if hasattr(value, "trigger_wait") else f" in a {type(value).__name__}"
    for name, part in plain_parts(value, path):
        leaf = make_tensor_leaf(kind, part.detach())
        yield (
            name,
            dataclasses.replace(leaf, form=leaf.form + wrapper, requires_grad=value.requires_grad),
        )


def make_leaf(kind: LeafKind, value: Any) -> Leaf:
    if isinstance(value, BaseException):
        return Leaf(kind, "an exception", error=describe_error(value))
    if isinstance(value, Container | Opaque):
        return Leaf(kind, f"a {value.type_name}", opaque=isinstance(value, Opaque))
    if isinstance(value, torch.Tensor):
        leaf = make_tensor_leaf(kind, value.detach())
        return dataclasses.replace(leaf, requires_grad=value.requires_grad)
    if isinstance(value, np.ndarray | np.generic | numbers.Number):
        array = np.array(value)
        if array.dtype.kind in "biufc":
            form = f"a {type(value).__name__}"
            if isinstance(value, np.ndarray):
                form += f" of {array.dtype}, shape {array.shape}"
            return Leaf(kind, form, _flat_numbers(torch.from_numpy(array)), array.shape)
    if isinstance(value, set | frozenset):
        return Leaf(kind, f"a set of {sorted(map(repr, value))}")
    return Leaf(kind, repr(value))


def make_tensor_leaf(kind: LeafKind, tensor: torch.Tensor, copy: bool = True) -> Leaf:
    if tensor.is_meta:
        return Leaf(kind, "a meta tensor", opaque=True)
    form = f"a {tensor.dtype} tensor on {tensor.device.type}"
    stride = None
    if type(tensor) is not torch.Tensor and not tensor.is_nested:
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_nested:
        form += f", nested shapes {[tuple(part.shape) for part in tensor.unbind()]}"
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif kind is LeafKind.OUTPUT:
        stride = tuple(
            s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        )
    shape = tuple(tensor.shape)
    return Leaf(kind, f"{form}, shape {shape}", _flat_numbers(tensor, copy), shape, stride)


def _flat_numbers(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    on_host = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format)
    return comparable_numbers(on_host.reshape(-1))
