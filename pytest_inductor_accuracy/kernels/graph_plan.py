"""A compiled graph as plain data, which Inductor's cache can store beside the generated code."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# Ends the name of a convolution's or a linear layer's value before its bias is added.
WITHOUT_BIAS = " without bias"
MAIN_FUNCTION = "call"


@dataclass(frozen=True)
class Ref:
    """In an operation's arguments, stands for the value of an earlier operation."""

    name: str


class Role(enum.Enum):
    INPUT = "input"
    # Its one argument is its value: a tensor, or a subgraph as a `Computation`.
    CONSTANT = "constant"
    # It does no arithmetic, so its arguments need not be widened. Views are of this kind.
    EXACT = "exact"
    ARITHMETIC = "arithmetic"
    # An operator that writes in place, or the one that makes a private copy for it to write to.
    IN_PLACE = "in place"
    # Fresh memory, as from torch.empty. Floats evaluate to NaN, which stands for any value.
    UNWRITTEN = "unwritten"
    # It draws from torch's generator, so its results are taken as given.
    RANDOM = "random"
    # A custom operator or a collective. It may have side effects, and so is never called again.
    FOREIGN = "foreign"
    # Its work is done elsewhere: by subgraphs with plans of their own, or by the collective that it
    # waits for. It is evaluated only as a part of the whole graph.
    DELEGATED = "delegated"
    # Nothing here can evaluate it.
    UNKNOWN = "unknown"

    @property
    def is_given(self) -> bool:
        """Whether a kernel that reads its results takes them as they are."""
        return self in (Role.RANDOM, Role.FOREIGN, Role.DELEGATED)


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
class Fold:
    """How the partial results that one stage of a split reduction leaves combine into a value."""

    # Their contents. Welford's algorithm, for example, has three.
    parts: tuple[str, ...]
    # These two pick a function in `folding.py`.
    reduction: str
    result: int
    # How many of their dimensions are the value's own.
    ndim: int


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
    # Whether it is of int64, and is held as narrower integers. The indices of a sort are.
    is_narrowed: bool = False
    # If it is held as partial results. The content is then the first of those.
    fold: Fold | None = None

    @property
    def contents(self) -> tuple[str, ...]:
        return self.fold.parts if self.fold else (self.content,)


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
    # To evaluate `operations` in order, start from the kernel's `inputs`, and the values `carried`
    # over from earlier kernels. That gives its `results`.
    inputs: tuple[Holder, ...] = ()
    carried: tuple[Holder, ...] = ()
    operations: tuple[str, ...] = ()
    results: tuple[Holder, ...] = ()
    # For the call of an operation whose results are given: its name, and the variable that it
    # returns to. The `operations` then lead to its `arguments`, which are checked instead.
    given: str | None = None
    returned: str | None = None
    arguments: tuple[str, ...] = ()
    # Whether all that the compiler does in this call can be checked.
    is_complete: bool = False
    # Those of its statements that make its results from what the kernel left in a workspace.
    finishing: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Computation:
    """What a graph computes."""

    operations: Mapping[str, Operation]
    # The graph's outputs, with `Ref`s in them, and the last value of each input that it changes.
    outputs: Any
    updates: Mapping[str, str]

    @property
    def inputs(self) -> list[str]:
        """In the order of the arguments."""
        return [name for name, each in self.operations.items() if each.role is Role.INPUT]


@dataclass(frozen=True, eq=False)
class GraphPlan(Computation):
    """A computation, and how one function of a wrapper goes about it."""

    steps: tuple[Step, ...]
    # For each content, the Python expression that gives its tensor in the wrapper.
    variables: Mapping[str, str]
    backward: bool
    # The contents that must still be as their steps left them when the function returns.
    lasting: tuple[str, ...] = ()
    function: str = MAIN_FUNCTION
    # For each content that is a slice of a concatenation: that buffer, and the slice's layout.
    slices: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # For CUDA graphs, Inductor moves some of the steps into functions of these names.
    partitions: tuple[str, ...] = ()
    # The positions of the outputs that are not merely kept for the backward pass. None for all.
    visible: tuple[int, ...] | None = None

    @property
    def is_subgraph(self) -> bool:
        return self.function != MAIN_FUNCTION

    def subgraphs(self) -> Iterator[tuple["GraphPlan", Operation]]:
        """Those that have functions of their own, each with an operation that calls it."""
        for caller in self.operations.values():
            for name in caller.inputs if caller.role is Role.DELEGATED else ():
                source = self.operations[name]
                if source.role is Role.CONSTANT and isinstance(source.args[0], GraphPlan):
                    yield source.args[0], caller

    def with_subgraphs(self) -> list["GraphPlan"]:
        """This plan, and then those of its subgraphs at any depth."""
        nested = (each for subgraph, _ in self.subgraphs() for each in subgraph.with_subgraphs())
        return list(dict.fromkeys([self, *nested]))
