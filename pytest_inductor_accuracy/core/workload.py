"""What a user writes to test a model. Importing this does not import torch."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

from .boundary import hands_over
from .configuration import AXIS_DEFAULTS, Configuration, multiply, parse_axis
from .errors import BadWorkload, InputError
from .operator_samples import SampleAccount

Inputs = Sequence[Any] | Mapping[str, Any]
Builder = TypeVar("Builder", bound=Callable[..., "Workload"])
AxisValues = str | Iterable[str] | None

DECLARATION_ATTRIBUTE = "_inductor_accuracy_declaration"


@dataclass(frozen=True)
class Workload:
    """A model and the calls to make to it.

    Attributes:
        model: A `torch.nn.Module`, or any other callable.
        inputs: A tuple of arguments, or a dict of keyword arguments.
        more_inputs: The inputs of later calls to the same compiled model.
        loss: Maps the outputs to the scalar that training differentiates. By default, a fixed
            random projection of all outputs. It does not go with `program`.
        compile: Gets the compiled run's own copy of the model. Returns what to call, or None if it
            has compiled the model in place.
        program: A generator `program(model, *inputs)` that stands in for each call. All that it
            yields is compared, and with each yield the model's state and gradients.
    """

    model: Callable[..., Any]
    inputs: Inputs
    more_inputs: Sequence[Inputs] = ()
    loss: Callable[[Any], Any] | None = None
    compile: Callable[[Any], Any] | None = None
    program: Callable[..., Iterator[Any]] | None = None

    @hands_over
    def __post_init__(self) -> None:
        if not callable(self.model):
            raise BadWorkload(f"model must be a module or a function, not {_kind(self.model)}")
        for name in ("loss", "compile", "program"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise BadWorkload(f"{name} must be a function, not {_kind(function)}", name)
        if self.loss is not None and self.program is not None:
            raise BadWorkload(
                "loss does not go with program, which calls backward() itself", "loss"
            )
        object.__setattr__(self, "more_inputs", tuple(self.more_inputs or ()))
        named = [("inputs", self.inputs), *(("each of more_inputs", i) for i in self.more_inputs)]
        for name, inputs in named:
            if not isinstance(inputs, tuple | list | Mapping):
                raise BadWorkload(
                    f"{name} must be a tuple of arguments or a dict of keyword arguments, "
                    f"not {_kind(inputs)}. For one argument, write (x,)",
                    "inputs",
                )


@dataclass(frozen=True)
class Loaded:
    """A workload that has just been built, with what its loader knows about the model."""

    workload: Workload
    # What built it, such as a library or a test file.
    source: str | None = None
    # Set if the model never writes to its parameters, so that all runs can share one copy of them.
    read_only_weights: bool = False
    # Set if the model is still its owner's, since it cannot be copied.
    is_lent: bool = False
    trains_in_train_mode: bool = True
    multiplier: float | None = None
    notes: list[str] = field(default_factory=list)
    samples: SampleAccount | None = None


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
    """Collect a function that returns a `Workload` as one test for each configuration.

    Like a test function, it may be parametrized, take fixtures, and stand in a test class.

    Args:
        mode, dtype, shape, wrapper, device: A value of the pytest option of that name, a list of
            them, or "all". The option overrides the keyword if it is on the command line.
        multiplier: How many times eager's error the compiled model may have.
        reason: Why it needs that multiplier. It is shown with each result.
    """
    __tracebackhide__ = True
    given = {"mode": mode, "dtype": dtype, "shape": shape, "wrapper": wrapper, "device": device}
    axes = {axis: parse_axis(axis, values) for axis, values in given.items() if values is not None}
    multiply(AXIS_DEFAULTS | axes, Configuration())  # Raises if no cell is possible.
    check_multiplier(multiplier)

    def declare(function: Builder) -> Builder:
        __tracebackhide__ = True
        if type(plain := _function_in(function)) is not FunctionType:
            raise TypeError(f"accuracy_model decorates a function, not {_kind(function)}")
        setattr(plain, DECLARATION_ATTRIBUTE, Declaration(axes, multiplier, reason))
        return function

    return declare if builder is None else declare(builder)


def declaration_of(value: object) -> Declaration | None:
    """What `accuracy_model` noted on a function, a static method or a class method."""
    function = _function_in(value)
    return (
        getattr(function, DECLARATION_ATTRIBUTE, None) if type(function) is FunctionType else None
    )


@hands_over
def check_multiplier(multiplier: float | None) -> None:
    if multiplier is not None and not (
        isinstance(multiplier, int | float) and 0 < multiplier < math.inf
    ):
        raise InputError(f"multiplier must be a positive number, not {multiplier!r}")


def _function_in(value: object) -> object:
    # isinstance() would ask a lazy proxy among a test file's globals for its class, and wake it.
    is_method = type(value) in (staticmethod, classmethod, MethodType)
    return value.__func__ if is_method else value  # type: ignore[attr-defined]


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"
