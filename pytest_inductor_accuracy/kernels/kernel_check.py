"""Checks the kernels and the rewrites of all graphs that Inductor compiles meanwhile."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..compiler import compiler_state
from ..core.boundary import called_back
from ..core.errors import FaultyLaunch
from ..tensors.calls import invoke
from ..tensors.eager_internals import plain_eager
from .definitions import philox
from .describing import describe_untaken
from .evaluation import Arithmetic, evaluate_graph
from .graph_plan import GraphPlan, Step
from .losses import REWRITES, Losses, Uncheckable
from .outcomes import Outcomes
from .placing import describe_rewrite
from .report import RESOLVED_SHARE, KernelFault, KernelReport
from .rewrites import Capture, Rewrites
from .watching.loaded_graph import Graph
from .watching.tally import Tally
from .watching.watch import Watch
from .wrapper import Observable, source_of, unplanned_steps

_EXTERNAL_CALL = re.compile(r"^ +(\w+ = )?(extern_kernels|torch\.ops)\.", re.MULTILINE)
# With these settings of Inductor, each kernel is called from Python, where it can be watched.
WATCHABLE = {"cpp_wrapper": False, "fx_wrapper": False, "triton.cudagraphs": False}


@dataclass(frozen=True)
class _Evaluated:
    """Takes the place of a `Watch` when a graph is evaluated instead of run."""

    outputs: Any
    replaces_call: bool = True


class KernelCheck:
    """`standalone.check_kernels` is the simplest way to use one.

    Inside `installed`, each graph that is compiled or loaded gets a plan. Each run of those graphs
    then goes: `start_run`, if wanted `start_step` before each call, and `finish_run`.
    """

    def __init__(
        self,
        multiplier: float | None = None,
        precision: torch.dtype | None = None,
        share_weights: bool = False,
        replayed: str | None = None,
    ) -> None:
        """Without a `precision`, each result's is taken from its graph.

        If the kernel named `replayed` is wrong, the finding keeps its inputs.
        """
        # Of the last run that was finished.
        self.report = KernelReport.of_nothing("no run was finished")
        self.devices: set[torch.device] = set()
        self._new_tally = functools.partial(Tally, multiplier, precision, replayed)
        self._share_weights = share_weights
        self._patches = contextlib.ExitStack()
        # The graphs that have a plan, and the number of all that Inductor has made.
        self.graphs: list[Graph] = []
        self._loaded = 0
        self._has_hidden_graph = self._has_unwatched_graph = self._has_lost_rewrites = False
        self._generated_before = 0
        self._losses = Losses()
        self._tally = self._new_tally()
        # By the graph and the sizes that it was called at.
        self._captures: dict[Any, Capture] = {}
        self._outcomes = Outcomes()
        self._rewrites_passed: set[Any] = set()
        self._substitute: Arithmetic | None = None

    @contextlib.contextmanager
    def installed(self, cached: bool) -> Iterator[None]:
        """`cached` says whether a later process may load these graphs from Inductor's cache."""
        self._generated_before = compiler_state.generated_kernels()
        # This imports private parts of torch, which a run without the kernel check need not have.
        from .planning.hooks import Hooks

        with self._patches:
            for patch, hook in Hooks(self, cached).by_patch().items():
                self._patches.enter_context(patch.hooked_by(hook))
            yield

    @property
    def finding(self) -> KernelFault | None:
        return self._tally.finding

    def launch_raised(self, fault: FaultyLaunch) -> None:
        """It becomes the finding, unless an earlier kernel was wrong."""
        if self._tally.report_launch and not self._tally.finding:
            self._tally.report_launch(fault)

    def start_run(self) -> None:
        self._tally = self._new_tally()

    def start_step(self, number: int, name: str) -> None:
        self._tally.step, self._tally.step_name = number, name

    def finish_run(self, references: Sequence[torch.Tensor] = ()) -> KernelReport:
        """Checks the rewrites. Flat outputs that are known to be right in fp64 can spare a run."""
        self.report = self._report(references)
        self._captures.clear()
        self._outcomes.clear()
        return self.report

    def _report(self, references: Sequence[torch.Tensor]) -> KernelReport:
        tally = self._tally
        if self._has_hidden_graph and not tally.finding:
            return KernelReport(needs_twin=True)
        # Inductor's own count shows a graph that has passed by our hooks.
        is_unseen = not self._loaded and compiler_state.generated_kernels() > self._generated_before
        if (is_unseen or self._has_unwatched_graph) and not tally.finding:
            nothing = KernelReport.of_nothing("a graph's wrapper could not be watched")
            notes = [*nothing.notes, *self._losses.notes]
            return dataclasses.replace(nothing, notes=notes, is_doubtful=True)
        if (
            tally.finding
            and tally.finding.drew_on
            and not philox.is_inductors(tally.finding.drew_on)
        ):
            return KernelReport.of_nothing("Inductor's own generator is not the one that we know")
        finding = tally.finding or self._first_wrong_rewrite(references)
        generated = tally.coverage(only_generated=True)
        return KernelReport(
            finding,
            float(np.quantile(tally.resolutions, RESOLVED_SHARE)) if tally.resolutions else None,
            tally.coverage(),
            generated,
            rewrites_checked=bool(self._rewrites_passed) and not self._has_lost_rewrites,
            is_doubtful=self._losses.met_an_error or generated not in (None, 1),
            reordered_ties=tally.reordered_ties,
            notes=[*self._losses.notes, *([] if finding else describe_untaken(tally.plans_run))],
        )

    def _first_wrong_rewrite(self, references: Sequence[torch.Tensor]) -> KernelFault | None:
        for key in list(self._captures):
            capture = self._captures.pop(key)
            rewrites = Rewrites(capture, self._evaluating, self._outcomes, self._share_weights)
            try:
                difference = rewrites.first_difference(references)
            except Exception as error:
                self.cannot_check(REWRITES, error)
                continue
            if difference:
                sources = {p: g.module for g in self.graphs for p in g.plan.with_subgraphs()}
                return describe_rewrite(rewrites, difference, sources)
            self._rewrites_passed.add(key)
            self._losses.remark(rewrites.reading.remark)
        return None

    def cannot_check(self, what: str, error: Exception) -> None:
        """Checking the rewrites needs every plan, so any loss here costs that check too."""
        self._has_lost_rewrites = True
        self._losses.add(what, error)

    def graph_hidden(self, compiled: Any) -> None:
        """A graph's own options, given to torch.compile, keep its kernels from being watched."""
        self._loaded += 1
        self._has_hidden_graph = True

    def graph_loaded(self, compiled: Any, module: ModuleType, plan: GraphPlan | None) -> None:
        self._loaded += 1
        if plan is None and not self._losses.met_an_error:  # Another process may have cached it.
            self.cannot_check("the kernels of a graph", Uncheckable("it came without a plan"))
        try:
            plans = (plan or _plan_of_nothing(source_of(module))).with_subgraphs()
            graphs = {each.function: Graph(module, each) for each in plans}
            steps = {each.function: each.steps for each in plans}
            start = functools.partial(self._observer, graphs)
            self._patches.enter_context(Observable(module, steps).observed(start))
        except Exception as error:
            self._has_unwatched_graph = True
            self.cannot_check("the kernels of a graph", error)
        else:
            self.graphs += [graphs[plan.function]] if plan else []

    def _observer(self, graphs: dict[str, Graph], function: str, args: list[Any]) -> Any:
        graph = graphs[function]
        if self._substitute is None:
            self._outcomes.run += not graph.plan.is_subgraph
            with called_back(), plain_eager():
                self.devices.update(arg.device for arg in args if isinstance(arg, torch.Tensor))
                return Watch(graph, args, self._tally, self._losses, self._outcomes)
        if not graph.plan.operations:
            raise Uncheckable("its backward graph has no plan")
        with torch.no_grad():
            return _Evaluated(evaluate_graph(graph.plan, args, self._substitute))

    def graph_captured(self, graph: torch.fx.GraphModule, compile_graph: Callable[[], Any]) -> Any:
        loaded, watched = self._loaded, len(self.graphs)
        compiled = compile_graph()
        # Without a plan, a wrapper would run its kernels on float64 inputs.
        if self._loaded == loaded or self._loaded - loaded != len(self.graphs) - watched:
            return compiled

        seen: set[Any] = set()

        @functools.wraps(compiled)
        def noting_calls(*args: Any) -> Any:
            with called_back():
                self._note_call(Capture(graph, compiled, args, torch.is_grad_enabled()), seen)
            return invoke(compiled, args)

        return noting_calls

    def _note_call(self, call: Capture, seen: set[Any]) -> None:
        key = (id(call.graph), *map(_size_of, call.args))
        if len(seen) < call.most_sizes:
            seen.add(key)
        if key in seen and key not in self._captures and key not in self._rewrites_passed:
            try:
                with plain_eager():
                    self._captures[key] = call.kept()
                self._outcomes.room += 1
            except Exception as error:
                self.cannot_check(REWRITES, error)

    @contextlib.contextmanager
    def _evaluating(self, arithmetic: Arithmetic) -> Iterator[None]:
        self._substitute = arithmetic
        try:
            yield
        finally:
            self._substitute = None


def _plan_of_nothing(source: str) -> GraphPlan:
    """For a graph that has no plan. Its kernel calls still count against the coverage."""
    external = (Step("", generated=False) for _ in _EXTERNAL_CALL.finditer(source))
    return GraphPlan({}, (), {}, (*external, *unplanned_steps(source)), {}, backward=False)


def _size_of(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return None if arg.is_nested else arg.shape
    return arg if isinstance(arg, int | float) else None
