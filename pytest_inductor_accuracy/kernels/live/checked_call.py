"""Makes one call of a graph with its kernels checked, and adds what it finds to the score."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compiler.running_job import is_capturing
from ...tensors.eager_internals import apart_from_the_job, plain_eager
from ...tensors.precision import ORDINARY_FLOATS
from .. import room
from ..graph_plan import MAIN_FUNCTION
from ..outcomes import Outcomes
from ..watching import memory
from ..watching.tally import Tally
from ..wrapper import Bystander, Observer
from .live_graph import LiveGraph
from .live_watch import LiveWatch, PartitionObserver, Shield
from .non_finite import Birth, Worst, worst_in
from .score import LiveLosses, Score

_MOST_KINDS = 4096
# By whether a NaN came in. Once one is known, these say nothing new.
_UNSEEN_BIRTHS = {
    True: Birth("a NaN was among the inputs", "it was made before that call"),
    False: Birth("a NaN came out", "no kernel that could be checked made it"),
}
_REPLAYED = "{} is replayed as a CUDA graph, so only its calls before the recording were checked"


class CheckedCall:
    """Only one may be under way for a graph at a time."""

    def __init__(self, graph: LiveGraph, score: Score, number: int) -> None:
        self._graph, self._score, self._number = graph, score, number
        self._thread = threading.get_ident()
        self._losses = LiveLosses()
        if len(graph.passed_kinds) > _MOST_KINDS:
            graph.passed_kinds.clear()
        self._tally = Tally(None, None, None, number, by_kind=graph.passed_kinds)
        self._outcomes = graph.source.outcomes if graph.source else Outcomes()
        self._is_recorded = graph.may_be_recorded or bool(graph.partitions)
        # By function, for its latest call.
        self._shields: dict[str, Shield] = {}
        self._partitions_run: set[str] = set()
        self._came_in = Worst.FINITE
        self._is_reported = False
        # Of its results, once it has run.
        self.worst = Worst.FINITE

    def run(self, call: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        """What `call` raises is the job's. Nothing else is raised."""
        updated = []
        with contextlib.ExitStack() as undo:
            with self._guarded():
                undo.enter_context(room.sparing_the_job())
                undo.enter_context(self._graph.observable.observed(self._start))
                self._note_arguments(args)
                updated = [args[at] for at in self._graph.updated]
            outputs = call(args)
        with self._guarded():
            self._finish([*self._graph.visible(outputs), *updated])
        self._shields.clear()
        self._score.changed()
        return outputs

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._score.add_error(error)

    def _note_arguments(self, args: list[Any]) -> None:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._score.devices.update(tensor.device for tensor in tensors)
        dtypes = {operation.dtype for operation in self._graph.plan.operations.values()}
        self._score.dtypes.update(each for each in ORDINARY_FLOATS if each in dtypes)
        with apart_from_the_job(), plain_eager():
            self._came_in = worst_in(tensors)

    def _start(self, function: str, args: list[Any]) -> Observer:
        if threading.get_ident() != self._thread or is_capturing():
            return Bystander()
        if plan := self._graph.partitions.get(function):
            self._partitions_run.add(function)
            caller = self._shields.get(plan.function)
            return PartitionObserver(caller) if caller else Bystander()
        with self._guarded(), apart_from_the_job(), plain_eager():
            graph = self._graph.by_function[function]
            self._outcomes.run += not graph.plan.is_subgraph
            given = (self._tally, self._losses, self._outcomes)
            watch = LiveWatch(graph, args, *given, has_guards=not self._is_recorded)
            shield = Shield(watch, self._is_recorded, self._report_at_once, self._score.add_error)
            self._shields[function] = shield
            return shield
        return Bystander()

    def _report_at_once(self) -> None:
        """The saved inputs are still the wrapper's own, and the next kernel may crash."""
        finding = self._tally.finding
        if finding is None or self._is_reported:
            return
        self._is_reported = True
        sentence = f"{finding.sentence} of {self._graph.name.function}"
        source = self._graph.source if self._score.keeps_graphs else None
        captured = source.latest_capture if source else None
        finding = dataclasses.replace(finding, sentence=sentence, captured=captured)
        if self._score.finding is None:
            self._score.finding = finding
            self._score.changed()
        # The job gets that memory back.
        self._tally.finding = dataclasses.replace(finding, replay=None, values=())
        self._score.finding = dataclasses.replace(self._score.finding, replay=None, values=())

    def _finish(self, results: list[Any]) -> None:
        score, graph = self._score, self._graph
        main = self._shields.get(MAIN_FUNCTION)
        is_whole = main is not None and self._partitions_run >= set(graph.plan.partitions)
        if not is_whole and self._is_recorded:
            score.note([_REPLAYED.format(graph.name)])
            return
        if main is None:
            raise RuntimeError(f"the wrapper of {graph.name} did not report its kernels")
        score.counters[graph.name].checked += 1
        score.add_call(self._tally)
        score.add_losses(self._losses)
        if not score.finding:
            with apart_from_the_job(), plain_eager():
                self._trace_non_finite(main.watch, results)

    def _trace_non_finite(self, main: LiveWatch, results: list[Any]) -> None:
        graph, known = self._graph, self._score.non_finite
        within = (s.watch.births.values() for s in self._shields.values() if s.watch is not main)
        in_subgraphs = [birth for each in within for birth in each]
        for position, result in enumerate(results):
            if not (worst := worst_in([result])):
                continue
            self.worst = max(self.worst, worst)
            birth = main.births.get(memory.address_of(result)) or next(iter(in_subgraphs), None)
            if birth is None and worst is Worst.INFINITY:
                graph.masks.update([] if self._came_in else [position])
            elif birth or not any(each is Worst.NAN for _, each in known):
                birth = birth or _UNSEEN_BIRTHS[self._came_in is Worst.NAN]
                text = f"{birth.subject}, on call {self._number} of {graph.name}; {birth.sequel}"
                known.setdefault((graph.name, worst), text)
