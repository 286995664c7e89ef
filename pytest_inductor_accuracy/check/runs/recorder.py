"""Runs a model, and records all that its caller could see after each call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_inductor_accuracy.check.runs.observation import (
    Kind,
    Leaf,
    Observation,
    Snapshot,
    make_leaf,
    make_tensor_leaf,
    same_leaf,
)
from pytest_inductor_accuracy.check.runs.program import backpropagate, call_in_turn
from pytest_inductor_accuracy.check.subject import Instance, Subject
from pytest_inductor_accuracy.core.workload import Inputs
from pytest_inductor_accuracy.tensors.aliasing import Aliases, find_aliases
from pytest_inductor_accuracy.tensors.copying import has_plain_storage
from pytest_inductor_accuracy.tensors.leaves import attribute_state, tensors_in, walk
from pytest_inductor_accuracy.tensors.seeding import seed_everything


def observe(
    subject: Subject,
    instance: Instance,
    forward: Callable[..., Any] | None = None,
    autocast: bool = True,
) -> Observation:
    """Make every call, through `forward` if given and otherwise to the model itself."""
    seed_everything(subject.options.seed)
    training = subject.config.training
    recorder = _Recorder(subject, instance)
    program = call_in_turn(
        instance.model if forward is None else forward,
        instance.calls,
        functools.partial(
            subject.device.autocast, subject.precision.autocast if autocast else None
        ),
        subject.loaded.workload.loss,
        recorder.backward if training else None,
    )
    with torch.set_grad_enabled(training):
        return list(map(recorder.record, program))


class _Recorder:
    """Takes the snapshots of one run. For each call, `backward` comes first and then `record`."""

    def __init__(self, subject: Subject, instance: Instance) -> None:
        self._subject = subject
        self._model = instance.model
        self._state = _StateWatcher(instance.model, subject)
        self._later_calls = iter(instance.calls)
        self._outputs: dict[str, Leaf] | None = None
        self._previous_outputs: dict[str, torch.Tensor] = {}
        self._await_call(self._state.leaves())

    def backward(self, outputs: Any, loss: torch.Tensor | None) -> None:
        # The outputs are copied first, because a backward pass may overwrite them.
        self._outputs = _copy_leaves(Kind.OUTPUT, outputs, "output")
        backpropagate(outputs, loss)

    def record(self, outputs: Any) -> Snapshot:
        leaves = self._outputs or _copy_leaves(Kind.OUTPUT, outputs, "output")
        if self._subject.config.training:
            leaves |= _take_gradients(self._model, self._inputs)
        self._subject.device.synchronize()
        state = self._state.leaves()
        before, after = self._before, state | _copy_leaves(Kind.INPUT, self._inputs, "inputs")
        mutated = frozenset(n for n in before if n in after and not same_leaf(before[n], after[n]))
        snapshot = Snapshot(leaves | after, self._aliases(outputs), mutated)
        self._await_call(state)
        return snapshot

    def _await_call(self, state: dict[str, Leaf]) -> None:
        """Note how things stand before the next call, to tell afterwards what it changed."""
        self._inputs: Inputs = next(self._later_calls, ())
        self._before = state | _copy_leaves(Kind.INPUT, self._inputs, "inputs")
        self._outputs = None

    def _aliases(self, outputs: Any) -> Aliases:
        returned = dict(tensors_in(outputs, "output"))
        others = dict(tensors_in(self._inputs, "inputs")) | self._state.tensors()
        aliases = find_aliases(returned, others | self._previous_outputs)
        if not self._subject.config.cudagraphs:  # They reuse their output memory by design.
            self._previous_outputs = {
                f"the previous call's {name}": tensor.detach() for name, tensor in returned.items()
            }
        return aliases


def _copy_leaves(kind: Kind, value: Any, path: str) -> dict[str, Leaf]:
    return {name: make_leaf(kind, part) for name, part in walk(value, path)}


def _take_gradients(model: torch.nn.Module, inputs: Inputs) -> dict[str, Leaf]:
    sources = [*tensors_in(model, "model"), *tensors_in(inputs, "inputs")]
    sources = [(name, t) for name, t in sources if t.requires_grad and t.is_leaf]
    gradients = {
        # A compiled backward may give zeros where eager gives no gradient.
        f"{name}.grad": make_leaf(Kind.GRADIENT, torch.zeros_like(t) if t.grad is None else t.grad)
        for name, t in sources
    }
    for _, tensor in sources:
        tensor.grad = None
    return gradients


class _StateWatcher:
    """Copies a model's state after each call, but keeps only one copy of what has not changed."""

    def __init__(self, model: torch.nn.Module, subject: Subject) -> None:
        self._model = model
        self._watch_weights = not subject.loaded.read_only_weights
        self._given = dict(tensors_in(subject.model, "model"))
        self._last: dict[str, Leaf] = {}

    def leaves(self) -> dict[str, Leaf]:
        current = {}
        for name, value in self._values():
            if isinstance(value, torch.nn.Parameter) and not self._watch_weights:
                continue
            given, last = self._given.get(name), self._last.get(name)
            if isinstance(value, torch.nn.Parameter) and given is not None and _equal(value, given):
                leaf = make_tensor_leaf(Kind.STATE, given.detach(), copy=False)
            else:
                leaf = make_leaf(Kind.STATE, value)
            current[name] = last if last is not None and same_leaf(leaf, last) else leaf
        self._last = current
        return current

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self._values() if isinstance(value, torch.Tensor)}

    def _values(self) -> Iterator[tuple[str, Any]]:
        yield from tensors_in(self._model, "model")
        yield from ((f"model.{name}", value) for name, value in attribute_state(self._model))


def _equal(weight: torch.Tensor, given: torch.Tensor) -> bool:
    """Compares values and not dtypes, since the reference's copy of a weight is wider."""
    plain = has_plain_storage(weight) and has_plain_storage(given) and weight.shape == given.shape
    return plain and bool((weight == given.to(weight.device)).all())
