"""The loop over a workload's calls, which every run of either protocol goes through.

A diagnosis copies this file into its script. So of this package it imports only the modules that
are copied with it.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...core.boundary import hands_over
from ...numerics.directions import backward_from_outputs
from ...tensors.calls import as_given, invoke

# For one call: whether the model is in train mode, and whether gradients are on. None is as usual.
Manner = tuple[bool | None, bool | None]


class NoGenerator(TypeError):
    """A program returned its results instead of yielding them."""


def in_manners(
    model: torch.nn.Module, calls: Iterable[Any], manners: Sequence[Manner]
) -> Iterator[Any]:
    """Pass on each call's inputs once its manner is set. The caller restores the gradient mode."""
    if not manners:
        yield from calls
        return
    usual_modes = {module: module.training for module in model.modules()}
    usual_gradients, switched = torch.is_grad_enabled(), False
    for inputs, (training, gradients) in zip(calls, manners, strict=True):
        if training is not None:
            invoke(model.train, (training,))
        elif switched:
            invoke(model.train, (usual_modes[model],))
            for module, usual in usual_modes.items():
                module.training = usual
        switched = training is not None
        torch.set_grad_enabled(usual_gradients if gradients is None else gradients)
        yield inputs


def call_in_turn(
    forward: Callable[..., Any],
    calls: Iterable[Any],
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    loss_of: Callable[[Any], Any] | None = None,
    backward: Callable[[Any, Any], None] | None = None,
) -> Generator[Any, None, None]:
    """Make each call, and then its backward pass if `backward` is given. Yield the outputs.

    It is a generator, so that its caller can look at the model between calls. The caller seeds
    the run, and switches gradients on or off.
    """
    for inputs in calls:
        differentiates = backward is not None and torch.is_grad_enabled()
        with autocast():
            outputs = invoke(forward, inputs)
            loss = invoke(loss_of, (outputs,)) if loss_of and differentiates else None
        if backward and differentiates:
            backward(outputs, loss)
        yield outputs
        del outputs, loss  # They would otherwise hold their memory during the next call.


@hands_over
def run_program(
    program: Callable[..., Any], model: Any, calls: Iterable[Any]
) -> Generator[Any, None, None]:
    """Run a workload's program once for each call's inputs, and pass on what it yields."""
    for inputs in calls:
        steps = invoke(functools.partial(program, model), inputs)
        if not isinstance(steps, Iterator):
            kind = type(steps).__name__
            raise NoGenerator(f"program must yield what is to be compared, not return a {kind}")
        yield from steps


def compiled_by(own: Callable[[Any], Any], model: torch.nn.Module) -> Any:
    """What to call, after a workload's own `compile` function has had the model."""
    compiled = invoke(own, (as_given(model),))
    return model if compiled is None else compiled


def stand_in(
    model: torch.nn.Module,
    forward: Callable[..., Any],
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] | None,
) -> Any:
    """What a program gets as its model. A call to it goes to `forward`, under autocast.

    In all else it is the model, whose attributes it shares. So its names are the same in every
    run, and a method such as `generate` calls the compiled model, as it calls `self`.
    """
    if forward is model and autocast is None:
        return as_given(model)

    @hands_over
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not twin:  # Another model, which the program has made of the same class.
            return kind.__call__(self, *args, **kwargs)
        if autocast is None:
            return forward(*args, **kwargs)
        with autocast():
            return forward(*args, **kwargs)

    def plain(self: Any) -> Any:
        return model if self is twin else _sharing_attributes(kind, self)

    kind: Any = type(model)
    members = {
        "__call__": call,
        "__deepcopy__": lambda self, memo: copy.deepcopy(plain(self), memo),
        "__reduce_ex__": lambda self, protocol: (copy.copy, (plain(self),)),
        "__module__": kind.__module__,
    }
    if as_given(model) is not model:
        members["__getattr__"] = lambda self, name: getattr(
            model if hasattr(model, name) else as_given(model), name
        )
    twin = _sharing_attributes(type(kind)(kind.__name__, (kind,), members), model)
    return twin


def _sharing_attributes(kind: type, other: Any) -> Any:
    instance: Any = object.__new__(kind)
    object.__setattr__(instance, "__dict__", vars(other))
    return instance


def backpropagate(outputs: Any, loss: torch.Tensor | None) -> None:
    """From the loss, or without one from all outputs."""
    if loss is None:
        backward_from_outputs(outputs)
    else:
        _backward_from(loss)


@hands_over
def _backward_from(loss: torch.Tensor) -> None:
    loss.backward()
