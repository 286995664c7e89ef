"""Runs a model and records all that its caller could see."""

import enum
import math
import numbers
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_inductor_accuracy.check.aliasing import Aliases, find_aliases
from pytest_inductor_accuracy.check.copying import has_plain_storage
from pytest_inductor_accuracy.check.leaves import (
    Container,
    Opaque,
    attribute_state,
    tensors_in,
    walk,
)
from pytest_inductor_accuracy.check.seeding import seed_everything
from pytest_inductor_accuracy.check.subject import Instance, Subject, invoke
from pytest_inductor_accuracy.workload import Inputs


class Kind(enum.Enum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    STATE = "state"
    INPUT = "input"


@dataclass(frozen=True)
class Leaf:
    """One value. `form` must match exactly; `numbers`, flat and on the CPU, within a bound."""

    kind: Kind
    form: str
    numbers: torch.Tensor | None = None
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] | None = None
    opaque: bool = False


@dataclass(frozen=True)
class Call:
    leaves: dict[str, Leaf]
    aliases: Aliases
    # The state and inputs that this call changed.
    mutated: frozenset[str] = frozenset()


Observation = list[Call]


def observe(
    subject: Subject,
    instance: Instance,
    forward: Callable[..., Any] | None = None,
    autocast: bool = True,
) -> Observation:
    """Make every call, through `forward` if given and otherwise to the model itself."""
    seed_everything(subject.job.seed)
    state = _StateWatcher(instance.model, subject)
    observation = []
    earlier: dict[str, torch.Tensor] = {}
    for inputs in instance.calls:
        before = state.snapshot() | _snapshot_inputs(inputs)
        with torch.set_grad_enabled(subject.config.training):
            with subject.device.autocast(subject.precision.autocast if autocast else None):
                outputs = invoke(instance.model if forward is None else forward, inputs)
                loss_of = subject.loaded.workload.loss if subject.config.training else None
                loss = loss_of(outputs) if loss_of else None
            leaves = {name: _snapshot(Kind.OUTPUT, v) for name, v in walk(outputs, "output")}
            if subject.config.training:
                _backward(outputs, loss)
                leaves.update(_take_gradients(instance.model, inputs))
        subject.device.synchronize()
        after = state.snapshot() | _snapshot_inputs(inputs)
        mutated = frozenset(n for n in before if n in after and not same_leaf(before[n], after[n]))
        returned = dict(tensors_in(outputs, "output"))
        reachable = {**dict(tensors_in(inputs, "inputs")), **state.tensors(), **earlier}
        observation.append(Call(leaves | after, find_aliases(returned, reachable), mutated))
        if not subject.config.cudagraphs:  # They reuse their output memory by design.
            earlier = {f"the previous call's {name}": t.detach() for name, t in returned.items()}
        del outputs, loss, returned, reachable
    return observation


def _snapshot_inputs(inputs: Inputs) -> dict[str, Leaf]:
    return {name: _snapshot(Kind.INPUT, value) for name, value in walk(inputs, "inputs")}


def _backward(outputs: Any, loss: torch.Tensor | None) -> None:
    if loss is not None:
        loss.backward()
        return
    roots = {name: tensor for name, tensor in tensors_in(outputs) if tensor.requires_grad}
    if roots:
        torch.autograd.backward(list(roots.values()), [_cotangent(*root) for root in roots.items()])


def _cotangent(name: str, output: torch.Tensor) -> torch.Tensor:
    """A fixed random direction: a mean's gradient vanishes behind a softmax or a normalisation.

    Sixteenths scaled by a power of two are exact in every dtype, so all runs get the same.
    """
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    steps = generator.integers(-16, 16, size=tuple(output.shape), dtype=np.int8)
    scale = 2.0 ** -(4 + min(8, round(math.log2(max(output.numel(), 1)) / 2)))
    return (torch.as_tensor(steps).to(output.device, output.dtype) + 0.5) * scale


def _take_gradients(model: torch.nn.Module, inputs: Inputs) -> dict[str, Leaf]:
    sources = [*tensors_in(model, "model"), *tensors_in(inputs, "inputs")]
    sources = [(name, t) for name, t in sources if t.requires_grad and t.is_leaf]
    gradients = {
        # A compiled backward may give zeros where eager gives no gradient.
        f"{name}.grad": _snapshot(Kind.GRADIENT, torch.zeros_like(t) if t.grad is None else t.grad)
        for name, t in sources
    }
    for _, tensor in sources:
        tensor.grad = None
    return gradients


class _StateWatcher:
    """Snapshots a model's state after each call, without copying again what did not change."""

    def __init__(self, model: torch.nn.Module, subject: Subject) -> None:
        self._model = model
        self._watch_weights = not subject.loaded.read_only_weights
        self._given = dict(tensors_in(subject.model, "model"))
        self._last: dict[str, Leaf] = {}

    def snapshot(self) -> dict[str, Leaf]:
        current = {}
        for name, value in self._values():
            if isinstance(value, torch.nn.Parameter) and not self._watch_weights:
                continue
            given, last = self._given.get(name), self._last.get(name)
            if isinstance(value, torch.nn.Parameter) and given is not None and _equal(value, given):
                leaf = _snapshot_tensor(Kind.STATE, given.detach(), copy=False)
            else:
                leaf = _snapshot(Kind.STATE, value)
            current[name] = last if last is not None and same_leaf(leaf, last) else leaf
        self._last = current
        return current

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self._values() if isinstance(value, torch.Tensor)}

    def _values(self) -> Iterator[tuple[str, Any]]:
        yield from tensors_in(self._model, "model")
        yield from ((f"model.{name}", value) for name, value in attribute_state(self._model))


def _equal(weight: torch.Tensor, given: torch.Tensor) -> bool:
    """In value: the reference's copy of a weight has another dtype."""
    plain = has_plain_storage(weight) and has_plain_storage(given) and weight.shape == given.shape
    return plain and bool((weight == given.to(weight.device)).all())


def share_equal_leaves(first: Observation, second: Observation) -> Observation:
    """`second`, holding no copy of what `first` has already."""
    for known, call in zip(first, second, strict=True):
        for name, leaf in call.leaves.items():
            if name in known.leaves and same_leaf(leaf, known.leaves[name]):
                call.leaves[name] = known.leaves[name]
    return second


def same_leaf(first: Leaf, second: Leaf) -> bool:
    if first is second:
        return True
    if first.form != second.form:
        return False
    if first.numbers is None or second.numbers is None or first.numbers.equal(second.numbers):
        return True
    return torch.allclose(first.numbers, second.numbers, rtol=0, atol=0, equal_nan=True)


def _snapshot(kind: Kind, value: Any) -> Leaf:
    if isinstance(value, Container | Opaque):
        return Leaf(kind, f"a {value.type_name}", opaque=isinstance(value, Opaque))
    if isinstance(value, torch.Tensor):
        return _snapshot_tensor(kind, value.detach())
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


def _snapshot_tensor(kind: Kind, tensor: torch.Tensor, copy: bool = True) -> Leaf:
    if tensor.is_meta:
        return Leaf(kind, "a meta tensor", opaque=True)
    form = f"a {tensor.dtype} tensor on {tensor.device.type}"
    stride = None
    if tensor.is_nested:
        form += f", nested shapes {[tuple(part.shape) for part in tensor.unbind()]}"
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif kind is Kind.OUTPUT:
        stride = tuple(
            s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)
        )
    shape = tuple(tensor.shape)
    return Leaf(kind, f"{form}, shape {shape}", _flat_numbers(tensor, copy), shape, stride)


def _flat_numbers(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    flat = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format).reshape(-1)
    if flat.is_complex():
        return torch.view_as_real(flat.resolve_conj()).reshape(-1)
    # torch has few operators for the 8-bit floats and the wide unsigned integers.
    if flat.is_floating_point():
        return flat.bfloat16() if flat.element_size() == 1 else flat
    return flat.long() if flat.dtype in (torch.uint16, torch.uint32, torch.uint64) else flat
