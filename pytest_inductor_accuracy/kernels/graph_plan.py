"""A compiled graph as plain data, which Inductor's cache can store beside the generated code."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# Ends the name of a convolution's or a linear layer's value before its bias is added.
WITHOUT_BIAS = " without bias"


@dataclass(frozen=True)
class Ref:
    """In an operation's arguments, stands for the value of an earlier operation."""

    name: str


class Role(enum.Enum):
    INPUT = "input"
    # Its one argument is its value.
    CONSTANT = "constant"
    # It does no arithmetic, so its arguments need not be widened. Views are of this kind.
    EXACT = "exact"
    ARITHMETIC = "arithmetic"
    # An operator that writes in place, or the one that makes a private copy for it to write to.
    IN_PLACE = "in place"
    RANDOM = "random"
    # Fresh memory, as from torch.empty. It evaluates to NaN, which stands for any value.
    UNWRITTEN = "unwritten"
    # It can be evaluated only once the model's run is over, like a custom operator, which may have
    # side effects.
    FOREIGN = "foreign"
    # Nothing here can evaluate it, as with the branches of torch.cond.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Origin:
    """Where in the model an operation came from. Any part may be empty."""

    operator: str = ""
    module: str = ""
    line: str = ""


@dataclass(frozen=True)
class Operation:
    """One node of the final graph. No operation changes a value that another one reads."""

    name: str
    role: Role
    # Operators cannot be pickled, so they go by names like "aten.add.Tensor".
    target: str | Callable[..., Any] = ""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    # For a tensor.
    dtype: torch.dtype | None = None
    # For a symbolic number, a Python expression in the wrapper's variables.
    size: str | None = None
    origin: Origin = Origin()


@dataclass(frozen=True)
class Holder:
    """Says that a buffer of the wrapper holds the value of an operation."""

    value: str
    # Inductor gives a buffer's content a new name each time that a kernel changes it in place.
    content: str
    # If the value is not simply the buffer, Python expressions for the (size, stride, offset) that
    # select it, and for a divisor. A mean, for example, is held as a sum.
    layout: str | None = None
    divisor: str | None = None


@dataclass(frozen=True)
class Step:
    """One kernel call of the wrapper, and how to work out what it should leave behind."""

    kernel: str
    generated: bool
    statements: tuple[str, ...] = ()
    # The contents that it reads, and those that it writes and that something reads later.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    # The variables of all buffers that it writes to, even as scratch space.
    changes: tuple[str, ...] = ()
    # To evaluate `operations` in order, start from the kernel's `inputs`, the values `carried` over
    # from earlier kernels, and the random `draws` that this one made. That gives its `results`.
    inputs: tuple[Holder, ...] = ()
    carried: tuple[Holder, ...] = ()
    draws: tuple[Holder, ...] = ()
    operations: tuple[str, ...] = ()
    results: tuple[Holder, ...] = ()

    @property
    def is_complete(self) -> bool:
        """Whether all that it writes can be checked."""
        return bool(self.results) and len(self.results) + len(self.draws) == len(self.writes)


@dataclass(frozen=True)
class GraphPlan:
    operations: Mapping[str, Operation]
    # The graph's outputs, with `Ref`s in them, and the last value of each input that it changes.
    outputs: Any
    updates: Mapping[str, str]
    steps: tuple[Step, ...]
    # For each content, the Python expression that gives its tensor in the wrapper.
    variables: Mapping[str, str]
    backward: bool

    @property
    def inputs(self) -> list[str]:
        """In the order of the wrapper's arguments."""
        return [name for name, each in self.operations.items() if each.role is Role.INPUT]
