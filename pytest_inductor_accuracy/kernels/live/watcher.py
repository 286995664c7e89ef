"""Hooks into the compiler of a running job, and has some of the calls of its graphs checked."""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...compiler import running_job
from ...compiler.patches import Patch, self_test
from ...core import pausing
from ...core.boundary import hands_over
from ...core.plumbing.files import temporary_folder
from ...tensors.calls import invoke
from ...tensors.eager_internals import after_backward_pass, in_backward_pass, in_transform
from ..evaluation import Arithmetic, evaluate_graph
from ..graph_plan import GraphPlan
from ..losses import Uncheckable
from ..narrow_saving import narrowing_kept_outputs
from ..planning.hooks import Hooks, may_be_recorded
from .call_counter import CallCounter
from .checked_call import CheckedCall
from .live_graph import HiddenGraph, LiveGraph
from .score import GraphName, LiveLosses, Score
from .source_graph import SourceGraph
from .unchecked_call import UncheckedCalls

_EARLIER = "it was compiled before the watching began; call torch.compiler.reset() first"
_CPP_WRAPPER = "it has a C++ wrapper or an FX wrapper, so its kernels are not called from Python"
_NO_PLAN = "it has no plan of its kernels, as when it is loaded from the job's own cache artifacts"
_UNNAMED = "a graph"
# On the context of a compilation: the `SourceGraph` that it is about.
_SOURCE = "accuracy_source"


class _ThisThread(threading.local):
    # While this is set, graphs are evaluated in it, and run no kernel.
    substitute: Arithmetic | None = None
    # Whether they then keep in float32 what only their backward graph needs.
    narrows = False


class Watcher:
    """There is one in a process. What it finds goes to the innermost `Score`.

    A graph that has been compiled under it can be watched for the rest of the process's life.
    """

    def __init__(self) -> None:
        self._scores: list[Score] = []
        # By the id of Inductor's object.
        self._graphs: dict[int, LiveGraph | HiddenGraph] = {}
        self._waiting: dict[SourceGraph, None] = {}
        self._numbers = itertools.count()
        self._hooks = Hooks(self, cached=False, with_cuda_graphs=True)
        self._patches = contextlib.ExitStack()
        self._users = 0
        # Each stretch starts with an empty cache, so that it sees what the compiler does now.
        self._stretches = 0
        self._thread = _ThisThread()
        self._one_check_at_a_time = threading.Lock()
        self._unchecked = UncheckedCalls()
        self._cache: Path | None = None
        # The folder within which to make that one, if not the system's.
        self.scratch: Path | None = None
        pausing.pauses.append(self._paused)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Inside this, each graph gets a plan. Raises Misfit if the hooks do not fit."""
        if not self._users:
            self._install()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._patches.close()

    @contextlib.contextmanager
    def scoring(self, score: Score, is_outermost: bool = False) -> Iterator[None]:
        with self.installed():
            self._stretches += 1
            self._scores.insert(0 if is_outermost else len(self._scores), score)
            try:
                yield
            finally:
                self.catch_up()
                position = self._scores.index(score)
                del self._scores[position]
                if position and (score.counters or score.own_error):
                    self._scores[position - 1].absorb(score)
                    self._scores[position - 1].changed()

    def catch_up(self) -> None:
        """Does the work that has been put off."""
        self._harmlessly(self._unchecked.read)
        for source in list(self._waiting):
            self._check_rewrites(source)

    def _install(self) -> None:
        self_test(checks_kernels=True)
        cache = self._cache = self._cache or temporary_folder(self.scratch)
        with contextlib.ExitStack() as patches:
            for patch, hook in self._hooks.by_patch().items():
                patches.enter_context(patch.looked_on_by(hook, self._tell))
            patches.enter_context(
                running_job.graphs_cached_in(lambda: cache / str(self._stretches))
            )
            patches.enter_context(self._seeing_calls())
            self._patches = patches.pop_all()

    @contextlib.contextmanager
    def _seeing_calls(self) -> Iterator[None]:
        """Every call of every graph comes through here, so it is spared the usual hook's work."""
        original, is_on = Patch.CALL_GRAPH.original(), True

        @functools.wraps(original)
        @hands_over
        def call(compiled: Any, inputs: Any) -> Any:
            run = functools.partial(original, compiled)
            return self._call(compiled, run, inputs) if is_on else run(inputs)

        try:
            with Patch.CALL_GRAPH.lent_to(call):
                yield
        finally:
            is_on = False

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self.catch_up()
        self._patches.close()
        scores, self._scores = self._scores, []
        try:
            yield
        finally:
            self._scores = scores
            if self._users:
                self._harmlessly(self._install)

    def _forked(self) -> None:
        self._one_check_at_a_time = threading.Lock()
        self._unchecked = UncheckedCalls()
        self._waiting.clear()
        for score in self._scores:
            score.start_afresh()

    def _tell(self, error: Exception) -> None:
        for score in self._scores[-1:]:
            score.add_error(error)
            score.changed()

    def _harmlessly(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._tell(error)

    # The next four methods make it a `hooks.Listener`.

    def cannot_check(self, what: str, error: Exception) -> None:
        losses = LiveLosses()
        losses.add(what, error)
        for score in self._scores[-1:]:
            score.add_losses(losses)
            score.changed()

    def graph_captured(self, graph: torch.fx.GraphModule, compile_graph: Callable[[], Any]) -> Any:
        name = GraphName(next(self._numbers), running_job.name_of_traced_function(), False)
        source = SourceGraph(name, graph, self._evaluating)
        setattr(running_job.current_compilation(), _SOURCE, source)
        compiled = compile_graph()
        if not source.modules:  # Another backend has it.
            return compiled

        @functools.wraps(compiled)
        def noting_calls(*args: Any) -> Any:
            if not self._scores or self._scores[-1].finding:
                return invoke(compiled, args)
            if self._waiting:
                self._harmlessly(self._check_due_rewrites)
            self._harmlessly(source.call_comes, compiled, args, self._scores[-1])
            if not source.is_waiting:
                return invoke(compiled, args)
            self._waiting[source] = None
            outputs = invoke(compiled, args)
            self._harmlessly(source.call_has_given, outputs)
            self._harmlessly(self._check_due_rewrites)
            return outputs

        return noting_calls

    def graph_hidden(self, compiled: Any) -> None:
        self._hide(compiled, _CPP_WRAPPER)

    def graph_loaded(self, compiled: Any, module: ModuleType, plan: GraphPlan | None) -> None:
        if plan is None:
            self._hide(compiled, _NO_PLAN)
            return
        source = _source_being_compiled()
        if source:
            source.modules |= dict.fromkeys(plan.with_subgraphs(), module)
        name = self._name(source, plan.backward)
        on_host = set(compiled.device_types) <= {"cpu"}
        graph = LiveGraph(name, module, plan, source, may_be_recorded(compiled), on_host)
        self._register(compiled, graph)

    def _hide(self, compiled: Any, why: str) -> None:
        if source := _source_being_compiled():
            source.has_hidden_part = True
        name = self._name(source, in_backward_pass())
        self._register(compiled, HiddenGraph(name, why, running_job.kernels_in(compiled)))

    def _name(self, source: SourceGraph | None, is_backward: bool) -> GraphName:
        if source is None:
            return GraphName(next(self._numbers), _UNNAMED, is_backward)
        return GraphName(next(self._numbers), source.name.function, is_backward, source.name.number)

    def _register(self, compiled: Any, graph: LiveGraph | HiddenGraph) -> None:
        self._graphs[id(compiled)] = graph
        weakref.finalize(compiled, self._graphs.pop, id(compiled), None).atexit = False

    def _call(self, compiled: Any, run: Callable[[Any], Any], inputs: Any) -> Any:
        graph = self._graphs.get(id(compiled))
        if (substitute := self._thread.substitute) is not None:
            if not isinstance(graph, LiveGraph):
                raise Uncheckable("a part of it could not be watched")
            with torch.no_grad():
                if self._thread.narrows:
                    keep = narrowing_kept_outputs(graph.plan, inputs)
                    return evaluate_graph(graph.plan, inputs, substitute, keep)
                return evaluate_graph(graph.plan, inputs, substitute)
        if not self._scores or (score := self._scores[-1]).finding:
            return run(inputs)
        try:
            if graph is None:
                name = self._name(None, in_backward_pass())
                graph = HiddenGraph(name, _EARLIER, running_job.kernels_in(compiled))
                self._register(compiled, graph)
            is_capturing = running_job.is_capturing()
            is_due = self._count(graph, score, inputs, is_capturing)
        except Exception as error:
            self._tell(error)
            return run(inputs)
        if isinstance(graph, HiddenGraph) or is_capturing:
            return run(inputs)
        if not (is_due and self._one_check_at_a_time.acquire(blocking=False)):
            score.counters[graph.name].is_wanted |= is_due
            return self._unchecked.run(graph, score, run, inputs)
        try:
            self._harmlessly(self._unchecked.read)
            return CheckedCall(graph, score, score.counters[graph.name].calls).run(run, inputs)
        finally:
            self._one_check_at_a_time.release()

    def _count(
        self, graph: LiveGraph | HiddenGraph, score: Score, inputs: Any, is_capturing: bool
    ) -> bool:
        """Whether this call is due to be checked."""
        if (counter := score.counters.get(graph.name)) is None:
            counter = score.counters[graph.name] = CallCounter(score.sampling, inputs)
            if isinstance(graph, LiveGraph) and graph.source and graph.source.is_checked:
                score.rewritten.add(graph.source.name.number)
        is_due = counter.count(inputs, not (is_capturing or torch.compiler.is_compiling()))
        if isinstance(graph, HiddenGraph):
            if is_due:
                score.missed_kernels += max(1, graph.kernels)
                score.note([f"{graph.name} was not watched: {graph.why}"])
                score.changed()
        elif graph.source and not graph.plan.backward:
            graph.source.is_seen = True
        elif source := graph.source:
            source.backward_runs()
            if source.is_waiting and in_backward_pass() and not is_capturing:
                after_backward_pass(functools.partial(self._check_rewrites, source))
        return is_due

    def _check_due_rewrites(self) -> None:
        for source in () if in_backward_pass() else list(self._waiting):
            if source.is_due:
                self._check_rewrites(source)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check_rewrites(self, source: SourceGraph) -> None:
        if not (in_transform() or running_job.is_capturing()):
            self._waiting.pop(source, None)
            self._harmlessly(source.check_rewrites)

    @contextlib.contextmanager
    def _evaluating(self, arithmetic: Arithmetic, narrows: bool = False) -> Iterator[None]:
        self._thread.substitute, self._thread.narrows = arithmetic, narrows
        try:
            yield
        finally:
            self._thread.substitute = None


def _source_being_compiled() -> SourceGraph | None:
    return getattr(running_job.current_compilation(), _SOURCE, None)


@functools.cache
def the_watcher() -> Watcher:
    return Watcher()
