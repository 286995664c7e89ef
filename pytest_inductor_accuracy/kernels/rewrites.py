"""Checks that Inductor's final graphs compute what the graph that Dynamo captured does.

Both are evaluated in float64, forward and backward, on the inputs of a call at each size. The
final graphs are reached through the compiled function, so AOTAutograd's own work is part of it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from ..core.thresholds import MOST_SAMPLES
from ..numerics.directions import direction
from ..numerics.float64 import in_float64
from ..numerics.rule import comparable_numbers
from ..tensors.copies.copier import Copier
from ..tensors.eager_internals import without_autocast
from ..tensors.subclasses import plain_parts, without_nesting
from . import arithmetic, room
from .answering import CapturedCalls
from .captured import CapturedGraph, Reading, WideRun, other_readings
from .doubts import Slot, Values, doubts_between, gravity, is_among
from .evaluation import Arithmetic
from .graph_plan import Operation
from .losses import Uncheckable
from .narrow_saving import saving_narrowly
from .outcomes import Outcomes
from .replaying import Arguments, FinalCall, FinalCalls
from .ties import Ties

_MOST_SIZES = 3
# With more elements than this in its inputs, one size must do: fp64 is then much of the cost.
_LARGE_GRAPH = 10**8


# While it is entered, the wrappers evaluate their plans in this arithmetic and run no kernel.
Substitute = Callable[[Arithmetic], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Capture:
    """A graph that Dynamo captured, what it was compiled to, and the arguments of one call."""

    graph: torch.fx.GraphModule
    compiled: Callable[..., Any]
    args: Sequence[Any]
    grad_enabled: bool
    # If not, the backward graph is left alone, and so is not compiled for our sake.
    with_gradients: bool = True
    # The device and the dtype of the autocast region that it was called in. Only scripts use it.
    autocast: tuple[str, torch.dtype] | None = None

    @property
    def most_sizes(self) -> int:
        """At how many sizes to check this graph, each on its first call."""
        elements = sum(arg.numel() for arg in self.args if isinstance(arg, torch.Tensor))
        return 1 if elements > _LARGE_GRAPH else _MOST_SIZES

    def kept(self) -> "Capture":
        """The model may change its inputs and buffers later. Any values of its weights will do.

        But where there are ranks, weights may be gathered for one call, and then freed.
        """
        has_ranks = distributed.is_available() and distributed.is_initialized()
        copier, lasting = Copier(), () if has_ranks else nn.Parameter
        args = [arg if isinstance(arg, lasting) else _copy(arg, copier) for arg in self.args]
        return dataclasses.replace(self, args=args)


@dataclass(frozen=True)
class Difference:
    value: Slot
    # Both are shares of the value's RMS.
    error: float
    limit: float


@dataclass(frozen=True)
class SharedMemory:
    """Two arguments of a custom operator that overlap only after compilation."""

    call: Operation
    written: str
    other: str


@dataclass(frozen=True)
class SharedSeed:
    """Two draws of one forward pass that Inductor makes from the same seed."""

    draws: tuple[Operation, Operation]


class _Unpaired(NamedTuple):
    operator: str
    in_backward: bool


class Rewrites:
    """Compares the two forms of one captured graph."""

    def __init__(
        self, capture: Capture, substitute: Substitute, outcomes: Outcomes, share_weights: bool
    ) -> None:
        self._capture = capture
        self._substitute = substitute
        self._outcomes = outcomes
        self._devices = {arg.device for arg in capture.args if isinstance(arg, torch.Tensor)}
        self._on_host = self._devices != set(map(room.fp64_device, self._devices))
        self._share_weights = share_weights and not (capture.grad_enabled or self._on_host)
        self.reading = Reading()
        self._ties = Ties()
        # Of the first run of the final graphs.
        self._final_calls = FinalCalls(outcomes, arithmetic.in_float64)

    def first_difference(
        self, references: Sequence[torch.Tensor]
    ) -> Difference | SharedMemory | SharedSeed | None:
        """`references` are flat outputs that are right in fp64. Raises if it cannot tell."""
        nodes = self._capture.graph.graph
        if nodes.find_nodes(op="get_attr") and not nodes.find_nodes(op="output")[0].all_input_nodes:
            raise Uncheckable(
                "it only updates tensors that are built into it, as an optimizer does"
            )
        final = self._run_final(self._final_calls)
        if shared := _shared_seed(self._final_calls.made):
            return shared
        # A graph that is the whole model need not be run in fp64 once more.
        outputs = [value for name, value in final.items() if name.is_output]
        if len(outputs) == len(final) and all(is_among(each, references) for each in outputs):
            return None
        captured, calls = self.run_captured()
        for call, written, other in calls.extra_overlaps:
            return SharedMemory(call.operation, written, other)
        doubts = doubts_between(final, captured)
        has_draws = bool(self._final_calls.draws())
        for reading in other_readings(self._capture.graph, has_draws) if doubts else ():
            values, its_calls = self.run_captured(reading=reading)
            if gravity(its_doubts := doubts_between(final, values)) < gravity(doubts):
                self.reading, captured, calls, doubts = reading, values, its_calls, its_doubts
        obstacle = self._unpaired_call(captured, calls) if doubts else None
        del final, captured, calls
        for sample, is_final in self._noise() if doubts else ():
            for name in doubts.keys() & sample.keys():
                doubts[name].add_noise(sample[name], is_final)
            doubts = {name: doubt for name, doubt in doubts.items() if doubt.remains}
            if not doubts:
                return None
        for slot, doubt in sorted(doubts.items(), key=lambda each: each[0].is_gradient):
            # What differs in the backward pass cannot explain a difference in the forward pass.
            if obstacle and (slot.is_gradient or not obstacle.in_backward):
                raise Uncheckable(f"only one of its two forms calls {obstacle.operator}")
            return Difference(slot, doubt.error, doubt.limit)
        return None

    def agree_in_less_memory(self) -> bool:
        """A shortcut that can only pass them. The substitute should narrow what it keeps, too."""
        final = self._run_final(self._final_calls)
        calls = CapturedCalls(self._final_calls, torch.float64, 0, by_place=True)
        graph = CapturedGraph(self._capture.graph, calls, self.reading.definitions)

        def run(*args: Any) -> Any:
            with saving_narrowly(args):
                return graph(*args)

        values = self._run(run, torch.float64, calls)
        values = _argument_values(self._final_calls, calls.arguments) | values
        has_fault = _shared_seed(self._final_calls.made) or calls.extra_overlaps
        return not (has_fault or doubts_between(final, values))

    def _unpaired_call(self, captured: Values, calls: CapturedCalls) -> _Unpaired | None:
        """One whose results matter, and which the other graph cannot be given."""
        if calls.unanswered and doubts_between(self.run_captured(seed=1)[0], captured):
            return _Unpaired(calls.unanswered[0], in_backward=False)
        return next((_Unpaired(each.family, each.in_backward) for each in calls.unused), None)

    def run_captured(
        self, dtype: torch.dtype = torch.float64, seed: int = 0, reading: Reading | None = None
    ) -> tuple[Values, CapturedCalls]:
        reading = reading or self.reading
        calls = CapturedCalls(self._final_calls, dtype, seed, reading.pairs_draws_by_place)
        values = self._run(
            CapturedGraph(self._capture.graph, calls, reading.definitions), dtype, calls
        )
        return _argument_values(self._final_calls, calls.arguments) | values, calls

    def run_final(self, precision: Arithmetic) -> Values:
        return self._run_final(FinalCalls(self._outcomes, precision))

    def _run_final(self, calls: FinalCalls) -> Values:
        with self._substitute(calls):
            values = self._run(self._capture.compiled, torch.float64, calls)
        return _argument_values(calls, {each: each.arguments for each in calls.made}) | values

    def _noise(self) -> Iterator[tuple[Values, bool]]:
        """What Inductor may rightly do: work in float32, and fold constants in their own dtypes.

        With each sample comes whether it is of the final graph.
        """
        yield self.run_captured(torch.float32)[0], False
        for number in range(MOST_SAMPLES // 2):
            yield self.run_final(arithmetic.WithFoldedConstants(number)), True

    def _run(
        self, function: Callable[..., Any], dtype: torch.dtype, calls: FinalCalls | CapturedCalls
    ) -> Values:
        copier = Copier(dtype, torch.device("cpu") if self._on_host else None)
        given = self._capture.args
        args = [arg if self._is_shared(arg) else _copy(arg, copier) for arg in given]
        inputs = {
            Slot(False, index): arg
            for index, arg in enumerate(args)
            if isinstance(arg, torch.Tensor) and arg is not given[index]
        }
        # A buffer that the graph writes to may come to require a gradient, but has none of its own.
        leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        answering = calls if isinstance(calls, CapturedCalls) else None
        with (
            without_autocast(),
            answering or contextlib.nullcontext(),
            in_float64(WideRun(dtype, answering, self._ties, self._on_host)),
            torch.set_grad_enabled(self._capture.grad_enabled),
        ):
            outputs = function(*args)
            values = {
                Slot(True, index): without_nesting(output)
                for index, output in enumerate(outputs)
                if isinstance(output, torch.Tensor)
            }
            calls.in_backward = True
            values |= _gradients(values, leaves) if self._capture.with_gradients else {}
        # BatchNorm updates its statistics without a word to autograd, so only the values tell.
        values |= {
            Slot(False, index): arg
            for index, (arg, before) in enumerate(zip(args, given, strict=True))
            if Slot(False, index) in inputs and _differ(arg, before)
        }
        return {
            slot._replace(path=path): comparable_numbers(part.detach().to_dense().reshape(-1))
            for slot, value in values.items()
            for path, part in plain_parts(without_nesting(value))
        }

    def _is_shared(self, arg: Any) -> bool:
        return self._share_weights and isinstance(arg, torch.nn.Parameter)


def _argument_values(final: FinalCalls, arguments: Mapping[FinalCall, Arguments]) -> Values:
    return {
        Slot(False, position, call.in_backward, name, call.family): numbers
        for position, call in enumerate(final.made)
        for name, numbers in arguments.get(call, {}).items()
    }


def _shared_seed(calls: Sequence[FinalCall]) -> SharedSeed | None:
    users: dict[int, Operation] = {}
    for call in calls:
        if call.seed is None or call.in_backward:
            continue
        if (first := users.setdefault(call.seed, call.operation)) is not call.operation:
            return SharedSeed((first, call.operation))
    return None


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    pairs = zip(*(plain_parts(without_nesting(each)) for each in (first, second)), strict=True)
    return not all(bool((one == other.to(one.device)).all()) for (_, one), (_, other) in pairs)


def _copy(arg: Any, copier: Copier) -> Any:
    room.make_for([arg])
    return copier.copy(arg) if isinstance(arg, torch.Tensor) else arg


def _gradients(outputs: Values, leaves: Values) -> Values:
    roots = {name: output for name, output in outputs.items() if output.requires_grad}
    if not (roots and leaves and torch.is_grad_enabled()):
        return {}
    directions = [direction(str(slot), root) for slot, root in roots.items()]
    gradients = torch.autograd.grad(
        list(roots.values()), list(leaves.values()), directions, materialize_grads=True
    )
    return {
        slot._replace(is_gradient=True): each for slot, each in zip(leaves, gradients, strict=True)
    }
