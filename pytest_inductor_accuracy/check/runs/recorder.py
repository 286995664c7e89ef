"""Runs a model, and records all that its caller could see after each call or yield."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compiler import compiler_state
from ...compiler.seeding import seed_everything
from ...core.workload import Inputs
from ...tensors.aliasing import Aliases, find_aliases
from ...tensors.eager_internals import plain_eager
from ...tensors.leaves import attribute_state, tensors_in, walk, weight_names
from ...tensors.subclasses import has_plain_storage
from ..subject import Instance, Subject
from .observation import (
    Leaf,
    LeafKind,
    Observation,
    Snapshot,
    make_leaves,
    make_tensor_leaf,
    same_leaf,
)
from .program import backpropagate, call_in_turn, in_manners, run_program, stand_in


def observe(
    subject: Subject,
    instance: Instance,
    forward: Callable[..., Any] | None = None,
    autocast: bool = True,
    after_step: Callable[[], None] = lambda: None,
    other_seed: bool = False,
) -> Observation:
    """Make every call, through `forward` if given and otherwise to the model itself."""
    seed_everything(subject.options.seed ^ other_seed)
    training, model = subject.config.training, instance.model
    forward = model if forward is None else forward
    region = None
    if autocast and subject.precision.autocast:
        region = functools.partial(torch.autocast, subject.device.kind, subject.precision.autocast)
    recorder = _Recorder(subject, instance)
    calls = map(recorder.expect, in_manners(model, instance.calls, subject.manners))
    if program := subject.workload.program:
        steps = run_program(program, stand_in(model, forward, region), calls)
    else:
        backward = recorder.backward if training else None
        steps = call_in_turn(
            forward, calls, region or contextlib.nullcontext, instance.loss, backward
        )
    observation = []
    # Closing a program that was cut short lets it leave the `with` blocks that it is in.
    with torch.set_grad_enabled(training), contextlib.closing(steps):
        for snapshot in map(recorder.record, steps):
            observation.append(snapshot)
            after_step()
    return observation


class _Recorder:
    """Takes the snapshots of one run.

    For each call, `expect` comes first, then `backward` in training, and then `record`. For a
    program, `expect` is followed by a `record` for each yield.
    """

    def __init__(self, subject: Subject, instance: Instance) -> None:
        self._subject = subject
        self._model = instance.model
        self._watcher = _StateWatcher(instance.model, subject)
        self._state = self._watcher.leaves()
        self._inputs: Inputs = ()
        self._before: dict[str, Leaf] = {}
        self._outputs: dict[str, Leaf] | None = None
        self._previous_outputs: dict[str, torch.Tensor] = {}

    def expect(self, inputs: Inputs) -> Inputs:
        """Note how things stand before a call, to tell afterwards what it changed."""
        self._inputs = inputs
        self._before = self._state | self._copy(LeafKind.INPUT, inputs, "inputs")
        return inputs

    def backward(self, outputs: Any, loss: torch.Tensor | None) -> None:
        self._subject.device.synchronize()
        # The outputs are copied first, because a backward pass may overwrite them.
        self._outputs = self._copy(LeafKind.OUTPUT, outputs, "output")
        backpropagate(outputs, loss)

    def record(self, outputs: Any) -> Snapshot:
        self._subject.device.synchronize()
        leaves = self._outputs or self._copy(LeafKind.OUTPUT, outputs, "output")
        leaves |= self._gradients()
        self._state = self._watcher.leaves()
        before, after = (
            self._before,
            self._state | self._copy(LeafKind.INPUT, self._inputs, "inputs"),
        )
        mutated = frozenset(n for n in before if n in after and not same_leaf(before[n], after[n]))
        self._before, self._outputs = after, None
        return Snapshot(leaves | after, self._aliases(outputs), mutated)

    def _copy(self, kind: LeafKind, value: Any, path: str) -> dict[str, Leaf]:
        names = weight_names(self._model) if self._subject.workload.program else None
        parts = walk(value, path, names=names)
        return dict(leaf for name, part in parts for leaf in make_leaves(kind, part, name))

    def _gradients(self) -> dict[str, Leaf]:
        """Copies the gradients and then clears them, unless a program is in charge of them."""
        program, training = self._subject.workload.program, self._subject.config.training
        if not (training or program):
            return {}
        sources = [*tensors_in(self._model, "model"), *tensors_in(self._inputs, "inputs")]
        sources = [(name, t) for name, t in sources if t.requires_grad and t.is_leaf]
        if not training and all(tensor.grad is None for _, tensor in sources):
            return {}
        gradients = {}
        for name, tensor in sources:
            # A compiled backward may give zeros where eager gives no gradient.
            missing = tensor.grad is None
            gradient = torch.zeros_like(tensor) if missing else tensor.grad
            for path, leaf in make_leaves(LeafKind.GRADIENT, gradient, f"{name}.grad"):
                gradients[path] = dataclasses.replace(leaf, missing=missing)
        for _, tensor in () if program else sources:
            tensor.grad = None
        return gradients

    def _aliases(self, outputs: Any) -> Aliases:
        returned = dict(tensors_in(outputs, "output"))
        others = dict(tensors_in(self._inputs, "inputs")) | self._watcher.tensors()
        aliases = find_aliases(returned, others | self._previous_outputs)
        # CUDA graphs reuse their output memory by design.
        if not (self._subject.config.cudagraphs or compiler_state.has_cuda_graphs()):
            step = self._subject.step_name
            self._previous_outputs = {
                f"the previous {step}'s {name}": tensor.detach()
                for name, tensor in returned.items()
                if has_plain_storage(tensor)
            }
        return aliases


class _StateWatcher:
    """Copies a model's state after each call, but keeps only one copy of what has not changed."""

    def __init__(self, model: torch.nn.Module, subject: Subject) -> None:
        self._model = model
        self._watch_weights = not subject.loaded.read_only_weights
        # These are never written to, so a weight that equals one needs no copy.
        self._given = {} if subject.is_borrowed else dict(tensors_in(subject.model, "model"))
        self._last: dict[str, Leaf] = {}

    def leaves(self) -> dict[str, Leaf]:
        current = {}
        for path, value in self._values():
            is_weight = isinstance(value, torch.nn.Parameter)
            if is_weight and not self._watch_weights:
                continue
            if is_weight and (unchanged := self._as_given(path, value)):
                leaves = {path: unchanged}
            else:
                leaves = dict(make_leaves(LeafKind.STATE, value, path))
            for name, leaf in leaves.items():
                last = self._last.get(name)
                if last is not None and same_leaf(leaf, last):
                    leaf = last
                elif is_weight:
                    start = last.start if last and last.shape == leaf.shape else leaf.numbers
                    leaf = dataclasses.replace(leaf, start=start)
                current[name] = leaf
        self._last = current
        return current

    def _as_given(self, path: str, weight: torch.Tensor) -> Leaf | None:
        given = self._given.get(path)
        with plain_eager():  # The reference would widen it, on a card without fp64 too.
            if given is None or not _equal(weight, given):
                return None
            return make_tensor_leaf(LeafKind.STATE, given.detach(), copy=False)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self._values() if isinstance(value, torch.Tensor)}

    def _values(self) -> Iterator[tuple[str, Any]]:
        registered = list(tensors_in(self._model, "model"))
        yield from registered
        weights = {id(t) for _, t in registered if isinstance(t, torch.nn.Parameter)}
        for name, value in attribute_state(self._model):
            if id(value) not in weights:
                yield f"model.{name}", value


def _equal(weight: torch.Tensor, given: torch.Tensor) -> bool:
    """Compares values and not dtypes, since the reference's copy of a weight is wider."""
    plain = has_plain_storage(weight) and has_plain_storage(given) and weight.shape == given.shape
    return plain and bool((weight == given.to(weight.device)).all())
