"""Checks the kernels and the rewrites of all graphs that Inductor compiles for one model."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from pytest_inductor_accuracy.check.compare.comparison import Finding, KernelReport
from pytest_inductor_accuracy.check.kernels.findings import describe_origins
from pytest_inductor_accuracy.check.kernels.judging import Judge
from pytest_inductor_accuracy.check.kernels.placing import first_departure
from pytest_inductor_accuracy.check.kernels.rewrites import (
    Capture,
    Difference,
    Rewrites,
    Uncheckable,
)
from pytest_inductor_accuracy.check.kernels.tally import Tally
from pytest_inductor_accuracy.check.kernels.watch import Graph, Watch
from pytest_inductor_accuracy.core.errors import describe_error
from pytest_inductor_accuracy.core.plumbing.text import clip
from pytest_inductor_accuracy.core.result import REWRITE
from pytest_inductor_accuracy.tensors import internals
from pytest_inductor_accuracy.tensors.calls import invoke
from pytest_inductor_accuracy.tensors.copies.copier import Copier
from pytest_inductor_accuracy.tensors.graphs.evaluation import Arithmetic, evaluate_graph
from pytest_inductor_accuracy.tensors.graphs.plan import Plan, Step
from pytest_inductor_accuracy.tensors.graphs.wrapper import observed, source_of

log = logging.getLogger(__name__)

# `kernel_resolution` holds for this share of the buffers.
_RESOLVED_SHARE = 0.95
# A graph's rewrites are checked on the first call at each of this many sizes.
_MOST_SIZES = 3
# With more elements than this in its inputs, one size must do: fp64 is then much of a cell's cost.
_LARGE_GRAPH = 10**8
_LONGEST_ERROR = 200
_KERNEL_CALL = re.compile(r"^ +(\w+ = )?(cpp_\w+\(|\w+\.run\(|extern_kernels\.|torch\.ops\.)", re.M)


@dataclass(frozen=True)
class _Evaluated:
    """Takes the place of a `Watch` when a graph is evaluated instead of run."""

    outputs: Any
    replaces_call: bool = True


class Audit:
    """`StrictCheck` makes one for each compiler that runs a Python wrapper.

    Inside `installed`, each graph that is compiled or loaded gets a plan. Each run of the model
    then goes: `start_run`, `start_step` before each call or yield, and `finish_run`.
    """

    def __init__(self, judge: Judge, share_weights: bool, replayed: str | None = None) -> None:
        """If the kernel named `replayed` is wrong, the finding keeps its inputs."""
        self._judge = judge
        self._share_weights = share_weights
        self._replayed = replayed
        self._patches = contextlib.ExitStack()
        self._graphs: list[Graph] = []
        self._loaded = 0
        self._notes: list[str] = []
        self._tally = Tally(judge, replayed)
        # By the graph and the sizes that it was called at.
        self._captures: dict[Any, Capture] = {}
        self._rewrites_passed: set[Any] = set()
        self._substitute: Arithmetic | None = None

    @contextlib.contextmanager
    def installed(self, cached: bool) -> Iterator[None]:
        """`cached` says whether a later process may load these graphs from Inductor's cache."""
        with self._patches:
            try:
                # This imports private parts of torch, which another release may lack.
                from pytest_inductor_accuracy.tensors.graphs.hooks import planning_graphs

                self._patches.enter_context(planning_graphs(self._load, self._capture, cached))
            except (ImportError, AttributeError) as error:
                self._notes.append(f"the kernel check does not fit this torch: {error}")
            yield

    @property
    def finding(self) -> Finding | None:
        return self._tally.finding

    def start_run(self) -> None:
        self._tally = Tally(self._judge, self._replayed)

    def start_step(self, moment: str) -> None:
        self._tally.moment = moment

    def finish_run(self, references: Sequence[torch.Tensor]) -> KernelReport:
        """`references` are the flat outputs of the model's fp64 run."""
        tally, notes = self._tally, list(self._notes)
        finding, unchecked = tally.finding, []
        while self._captures and not finding:
            key = next(iter(self._captures))
            rewrites = Rewrites(self._captures.pop(key), self._evaluating, self._share_weights)
            try:
                if difference := rewrites.first_difference(references):
                    finding = self._wrong_rewrite(rewrites, difference)
                else:
                    self._rewrites_passed.add(key)
            except Exception as error:
                log.info("cannot check the rewrites of a graph", exc_info=True)
                why = str(error) if isinstance(error, Uncheckable) else describe_error(error)
                unchecked.append(clip(why, _LONGEST_ERROR))
        self._captures.clear()
        notes += [f"the rewrites of a graph were not checked: {why}" for why in unchecked]
        resolutions = tally.resolutions
        return KernelReport(
            finding,
            float(np.quantile(resolutions, _RESOLVED_SHARE)) if resolutions else None,
            tally.checked_calls / tally.kernel_calls if tally.kernel_calls else None,
            bool(self._rewrites_passed) and not unchecked,
            list(dict.fromkeys(notes)),
        )

    def _load(self, module: ModuleType | None, plan: Plan | None) -> None:
        self._loaded += 1
        if module is None:
            self._notes.append("kernels that are called from C++ or a CUDA graph were not checked")
            return
        try:
            if plan is None:
                self._notes.append("the kernels of a graph were not checked; see the cell's log")
            graph = Graph(module, plan or _plan_of_nothing(source_of(module)))
            start = functools.partial(self._observer, graph)
            self._patches.enter_context(observed(module, graph.plan.steps, start))
            if plan is not None:
                self._graphs.append(graph)
        except Exception:
            log.warning("cannot watch %s", module.__file__, exc_info=True)
            self._notes.append("a graph's wrapper could not be watched; see the cell's log")

    def _observer(self, graph: Graph, args: list[Any]) -> Any:
        if self._substitute is None:
            with internals.plain_eager():
                return Watch(graph, args, self._tally)
        if not graph.plan.operations:
            raise NotImplementedError("a graph has no plan")
        with torch.no_grad():
            return _Evaluated(evaluate_graph(graph.plan, args, self._substitute))

    def _capture(self, graph: torch.fx.GraphModule, compile_graph: Callable[[], Any]) -> Any:
        loaded, watched = self._loaded, len(self._graphs)
        compiled = compile_graph()
        # Without a plan, a wrapper would run its kernels on float64 inputs.
        if self._loaded == loaded or self._loaded - loaded != len(self._graphs) - watched:
            return compiled

        seen: set[Any] = set()

        @functools.wraps(compiled)
        def noting_calls(*args: Any) -> Any:
            key = (id(graph), *map(_size_of, args))
            large = sum(arg.numel() for arg in args if isinstance(arg, torch.Tensor)) > _LARGE_GRAPH
            if len(seen) < (1 if large else _MOST_SIZES):
                seen.add(key)
            if key in seen and key not in self._captures and key not in self._rewrites_passed:
                with internals.plain_eager():
                    kept = _kept(args)
                self._captures[key] = Capture(graph, compiled, kept, torch.is_grad_enabled())
            return invoke(compiled, args)

        return noting_calls

    @contextlib.contextmanager
    def _evaluating(self, arithmetic: Arithmetic) -> Iterator[None]:
        self._substitute = arithmetic
        try:
            yield
        finally:
            self._substitute = None

    def _wrong_rewrite(self, rewrites: Rewrites, difference: Difference) -> Finding:
        backward = "gradient" in difference.value
        sentence = f"{REWRITE} changed the values of the {'backward ' * backward}graph"
        evidence = [
            f"in fp64, {difference.value} of the final graph is {difference.error:.3g} of its RMS"
            f" away from that of the captured graph; the limit is {difference.limit:.3g}"
        ]
        graphs = {id(graph.plan): graph for graph in self._graphs}
        try:
            found = first_departure(rewrites, [g.plan for g in self._graphs], backward)
        except Exception:
            log.info("cannot place a wrong rewrite", exc_info=True)
            found = None
        if found is None:
            return Finding(None, sentence, evidence[0], "")
        plan, operation, step = found
        evidence += [f"it seems to depart at {operation.name}"]
        evidence += describe_origins([operation.origin])
        sentence += f", ahead of kernel {step.kernel}" if step else ""
        source = source_of(graphs[id(plan)].module)
        return Finding(step.kernel if step else None, sentence, "\n".join(evidence), source)


def _plan_of_nothing(source: str) -> Plan:
    """For a graph that has no plan. Its kernel calls still count against the coverage."""
    steps = tuple(Step("", generated=False) for _ in _KERNEL_CALL.finditer(source))
    return Plan({}, (), {}, steps, {}, backward=False)


def _kept(args: Sequence[Any]) -> list[Any]:
    """The model may change its inputs and buffers later. Any values of its weights will do."""
    copier = Copier()
    return [
        copier.copy(arg) if isinstance(arg, torch.Tensor) and not _is_weight(arg) else arg
        for arg in args
    ]


def _size_of(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return None if arg.is_nested else arg.shape
    return arg if isinstance(arg, int | float) else None


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
