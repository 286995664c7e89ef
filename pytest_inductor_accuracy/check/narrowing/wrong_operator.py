"""Narrows a wrong kernel to the operator that is wrong by itself, or to the smallest such group."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...compiler import compiler_state
from ...compiler.seeding import borrowed_generators
from ...core.failure import name_of_group
from ...kernels.describing import KernelWork
from ...kernels.evaluation import apply, evaluate, fill_in
from ...kernels.graph_plan import Operation, Role
from ...kernels.kernel_check import KernelCheck
from ...kernels.report import KernelFault
from ...tensors.calls import invoke
from ...tensors.eager_internals import operator_named, tree_map_only, without_autocast
from .allowance import Allowance, OutOfTrials
from .arguments import Argument
from .cutting import Cutter
from .graph_reading import snippet_of
from .snippet import Snippet

log = logging.getLogger(__name__)

_MOST_TRIALS = 16
_MOST_SECONDS = 120
# The operators that are tried side by side have inputs of no more than this between them.
_BYTES_AT_ONCE = 1 << 28


def with_wrong_operator(finding: KernelFault) -> KernelFault:
    """Call this with Inductor set up as it was for the kernel. Dynamo is not reset.

    If no trial goes wrong, the finding keeps the operators that its wrong result was the work of.
    """
    work = finding.work
    if work is None or not (calls := _calls_among(work.operations)):
        return finding
    if sum(each.target is not operator.getitem for each in work.operations) == 1:
        operators = [_name_of(calls[0])]
    else:
        with borrowed_generators(), torch.no_grad(), without_autocast():
            operators = _Search(work, calls).smallest_group()
    if not (name := name_of_group(operators)):
        return finding
    return dataclasses.replace(finding, failure=dataclasses.replace(finding.failure, operator=name))


def snippet_of_kernel(work: KernelWork) -> Snippet:
    """What no operator of ATen stands for is evaluated beforehand, and becomes an input."""
    return _Search(work, _calls_among(work.operations)).together()


class _Search:
    def __init__(self, work: KernelWork, calls: Sequence[Operation]) -> None:
        self._work, self._calls = work, calls
        self._known = work.inputs()
        self._allowance = Allowance(_MOST_TRIALS, _MOST_SECONDS)

    def smallest_group(self) -> list[str]:
        cutter = None
        with contextlib.suppress(OutOfTrials):
            if alone := self._wrong_by_itself():
                return alone
            if self._fails(together := self.together()):
                cutter = Cutter(together, self._fails)
                cutter.cut_operators()
        return cutter.best.operators if cutter else []

    def _wrong_by_itself(self) -> list[str]:
        """One graph tries many operators, each on inputs of its own."""
        names = {name for each in self._calls for name in each.inputs}
        graph = _Graph()
        values = dict(self._known)
        coming = evaluate(self._work.operations, self._known, names, apply)
        for call in self._calls:
            while not values.keys() >= set(call.inputs):
                values.update([next(coming)])
            graph.outputs.append(graph.call(call, {n: graph.given(values[n]) for n in call.inputs}))
            if graph.bytes > _BYTES_AT_ONCE or call is self._calls[-1]:
                if (finding := self._finding(graph.snippet())) and finding.work:
                    return [_name_of(each) for each in _calls_among(finding.work.operations)]
                graph = _Graph()
        return []

    def together(self) -> Snippet:
        operations, graph = self._work.operations, _Graph()
        made = {each.name for each in self._calls}
        picks = (each for each in operations if each.target is operator.getitem)
        made |= {each.name for each in picks if made.issuperset(each.inputs)}
        needed = {name for each in operations if each.name in made for name in each.inputs} - made
        values = self._known | dict(evaluate(operations, self._known, needed, apply))
        nodes = {name: graph.given(values[name]) for name in sorted(needed)}
        for each in operations:
            if each.name in made:
                nodes[each.name] = graph.call(each, nodes)
        graph.outputs += [nodes[name] for name in nodes if name in made and not nodes[name].users]
        return graph.snippet()

    def _fails(self, snippet: Snippet) -> bool:
        return self._finding(snippet) is not None

    def _finding(self, snippet: Snippet) -> KernelFault | None:
        self._allowance.spend()
        check = KernelCheck(self._work.multiplier, self._work.precision)
        with compiler_state.uncached_graphs(), check.installed(cached=False):
            check.start_run()
            try:
                invoke(torch.compile(snippet.function(), dynamic=False), snippet.arguments()[0])
            except Exception:  # Apart from its neighbours, as_strided may have nothing to read.
                log.info("cannot try these operators alone", exc_info=True)
        return check.finding


class _Graph:
    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._arguments: list[Argument] = []
        self.outputs: list[Any] = []
        self.bytes = 0

    def given(self, value: Any) -> Any:
        """Its tensors become inputs, and its numbers stay as they are."""
        return tree_map_only(torch.Tensor, self._input, value)

    def _input(self, tensor: torch.Tensor) -> fx.Node:
        self._arguments.append(Argument.copy_of(tensor.detach()))
        self.bytes += tensor.numel() * tensor.element_size()
        return self._graph.placeholder(f"given{len(self._arguments)}")

    def call(self, operation: Operation, nodes: dict[str, Any]) -> fx.Node:
        args, kwargs = fill_in((operation.args, operation.kwargs), nodes)
        target = operation.target
        function = operator_named(target) if isinstance(target, str) else target
        return self._graph.call_function(function, args, dict(kwargs))

    def snippet(self) -> Snippet:
        self._graph.output(tuple(self.outputs))
        return snippet_of(fx.GraphModule(torch.nn.Module(), self._graph), [self._arguments])


def _calls_among(operations: Sequence[Operation]) -> list[Operation]:
    """Those that Inductor lowers as they stand."""
    roles = (Role.ARITHMETIC, Role.EXACT)
    return [each for each in operations if each.role in roles and isinstance(each.target, str)]


def _name_of(operation: Operation) -> str:
    return str(operator_named(str(operation.target)).overloadpacket)
