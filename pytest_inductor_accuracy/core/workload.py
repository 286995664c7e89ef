"""What a user writes to test a model. Importing this does not import torch."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from pytest_inductor_accuracy.core.configuration import (
    AXES,
    AXIS_DEFAULTS,
    Configuration,
    multiply,
    parse_choices,
)
from pytest_inductor_accuracy.core.errors import InputError

Inputs = Sequence[Any] | Mapping[str, Any]
Builder = TypeVar("Builder", bound=Callable[..., "Workload"])
AxisValues = str | Iterable[str] | None

DECLARATION_ATTRIBUTE = "_inductor_accuracy_declaration"


@dataclass(frozen=True)
class Workload:
    """A model and the calls to make to it.

    Attributes:
        model: A `torch.nn.Module`, or a function without state.
        inputs: A tuple of arguments, or a dict of keyword arguments.
        more_inputs: The inputs of later calls to the same compiled model.
        loss: Maps the outputs to the scalar that training differentiates.
    """

    model: Callable[..., Any]
    inputs: Inputs
    more_inputs: Sequence[Inputs] = ()
    loss: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise TypeError(f"model must be a module or a function, not {_kind(self.model)}")
        object.__setattr__(self, "more_inputs", tuple(self.more_inputs or ()))
        named = [("inputs", self.inputs), *(("each of more_inputs", i) for i in self.more_inputs)]
        for name, inputs in named:
            if not isinstance(inputs, tuple | list | Mapping):
                raise TypeError(
                    f"{name} must be a tuple of arguments or a dict of keyword arguments, "
                    f"not {_kind(inputs)}. For one argument, write (x,)"
                )


@dataclass(frozen=True)
class Loaded:
    """A workload that has just been built, with what its loader knows about the model."""

    workload: Workload
    # What built it, such as a library or a test file.
    source: str | None = None
    # Set if the model never writes to its parameters, so that all runs can share one copy of them.
    read_only_weights: bool = False
    trains_in_train_mode: bool = True
    multiplier: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Declaration:
    """The keywords given to `accuracy_model`."""

    axes: Mapping[str, tuple[str, ...]]
    multiplier: float | None
    reason: str


@overload
def accuracy_model(builder: Builder, /) -> Builder: ...


@overload
def accuracy_model(
    *,
    mode: AxisValues = None,
    dtype: AxisValues = None,
    shape: AxisValues = None,
    wrapper: AxisValues = None,
    device: AxisValues = None,
    multiplier: float | None = None,
    reason: str = "",
) -> Callable[[Builder], Builder]: ...


def accuracy_model(
    builder: Any = None,
    /,
    *,
    mode: AxisValues = None,
    dtype: AxisValues = None,
    shape: AxisValues = None,
    wrapper: AxisValues = None,
    device: AxisValues = None,
    multiplier: float | None = None,
    reason: str = "",
) -> Any:
    """Collect a function that returns a `Workload` as one test for each cell.

    The axis keywords apply where the command line leaves that axis open. `multiplier` is how
    many times eager's error the compiled model may have, and `reason` says why it needs that.
    """
    __tracebackhide__ = True
    given = {"mode": mode, "dtype": dtype, "shape": shape, "wrapper": wrapper, "device": device}
    axes = {
        axis: parse_choices(axis, values, AXES[axis])
        for axis, values in given.items()
        if values is not None
    }
    multiply(AXIS_DEFAULTS | axes, Configuration())  # Raises if no cell is possible.
    if multiplier is not None and not (
        isinstance(multiplier, int | float) and 0 < multiplier < math.inf
    ):
        raise InputError(f"multiplier must be a positive number, not {multiplier!r}")

    def declare(function: Builder) -> Builder:
        __tracebackhide__ = True
        if not inspect.isfunction(function):
            raise TypeError(f"accuracy_model decorates a function, not {_kind(function)}")
        try:
            inspect.signature(function).bind()
        except TypeError:
            raise TypeError(
                f"{function.__name__} must take no arguments: it runs in a process of its own, "
                "without fixtures or a test class"
            ) from None
        setattr(function, DECLARATION_ATTRIBUTE, Declaration(axes, multiplier, reason))
        return function

    return declare if builder is None else declare(builder)


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"
