"""What has been found in one stretch of watching."""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ...core.errors import Misfit, describe_error
from ...core.sampling import Sampling
from ..graph_plan import GraphPlan
from ..losses import Losses, Uncheckable
from ..report import RESOLVED_SHARE, KernelFault
from ..watching.tally import Tally
from .call_counter import CallCounter
from .non_finite import Worst

_MOST_NOTES = 50


@dataclass(frozen=True, order=True)
class GraphName:
    # Tells apart the graphs of one function.
    number: int
    function: str
    is_backward: bool
    # The number of the graph of Dynamo's that it was made from, if any.
    source: int | None = None

    def __str__(self) -> str:
        return f"the backward graph of {self.function}" if self.is_backward else self.function


@dataclass(frozen=True)
class OwnError:
    """An error of ours. The job went on, but its verdict cannot be a pass."""

    sentence: str
    traceback: str


class LiveLosses(Losses):
    """Any error that is no known limit fails the verdict here. The job's log is left alone."""

    def add(self, what: str, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            error = Uncheckable("the device has no memory to spare")
        elif isinstance(error, NotImplementedError):
            error = Uncheckable(describe_error(error))
        super().add(what, error)

    def _log(self, note: str, is_known: bool) -> None:
        pass


@dataclass(eq=False)
class Score:
    """Its size depends on the number of graphs, and not on that of their calls."""

    sampling: Sampling
    # It is called whenever there is more to store.
    on_change: Callable[[], None]
    # Whether a finding is to keep its captured graph, with the inputs and weights of a call.
    keeps_graphs: bool = False
    counters: dict[GraphName, CallCounter] = field(default_factory=dict)
    # The kernel calls within the calls of graphs that were due.
    checked_kernels: int = 0
    missed_kernels: int = 0
    # How many results had each resolution, rounded up.
    resolutions: Counter[float] = field(default_factory=Counter)
    # The numbers of Dynamo's graphs whose rewrites were checked.
    rewritten: set[int] = field(default_factory=set)
    finding: KernelFault | None = None
    own_error: OwnError | None = None
    # Where each graph's first NaN and first infinity came from. The earliest stands first.
    non_finite: dict[tuple[GraphName, Worst], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Of the graphs and the subgraphs that have been checked.
    plans_run: dict[GraphPlan, None] = field(default_factory=dict)
    devices: set[torch.device] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)
    _storing: threading.RLock = field(default_factory=threading.RLock)

    @property
    def coverage(self) -> float | None:
        calls = self.checked_kernels + self.missed_kernels
        return self.checked_kernels / calls if calls else None

    @property
    def resolution(self) -> float | None:
        """The one that `RESOLVED_SHARE` of the results have, or a finer one."""
        remaining = RESOLVED_SHARE * self.resolutions.total()
        for resolution, count in sorted(self.resolutions.items()):
            if (remaining := remaining - count) <= 0:
                return resolution
        return None

    def add_call(self, tally: Tally) -> None:
        for (_, was_checked), count in tally.calls.items():
            self.checked_kernels += count * was_checked
            self.missed_kernels += count * (not was_checked)
        self.resolutions.update(float(f"{1.005 * each:.2e}") for each in tally.resolutions)
        self.plans_run |= tally.plans_run

    def add_losses(self, losses: Losses) -> None:
        self.note(losses.notes)
        if losses.met_an_error:
            self.own_error = self.own_error or OwnError(losses.first_error, losses.first_traceback)

    def add_error(self, error: Exception) -> None:
        sentence = str(error) if isinstance(error, Misfit) else describe_error(error)
        details = "".join(traceback.format_exception(error))
        self.own_error = self.own_error or OwnError(sentence, details)

    def note(self, notes: Iterable[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))[:_MOST_NOTES]

    def changed(self) -> None:
        with self._storing:
            try:
                self.on_change()
            except Exception as error:
                self.add_error(error)

    def start_afresh(self) -> None:
        vars(self).update(vars(Score(self.sampling, self.on_change, self.keeps_graphs)))

    def absorb(self, inner: "Score") -> None:
        """For a stretch that lay within this one."""
        for name, counter in inner.counters.items():
            if (own := self.counters.setdefault(name, counter)) is not counter:
                own.calls += counter.calls
                own.checked += counter.checked
        self.checked_kernels += inner.checked_kernels
        self.missed_kernels += inner.missed_kernels
        self.resolutions += inner.resolutions
        self.rewritten |= inner.rewritten
        self.finding = self.finding or inner.finding
        self.own_error = self.own_error or inner.own_error
        self.non_finite = self.non_finite | inner.non_finite | self.non_finite
        self.note(inner.notes)
        self.plans_run |= inner.plans_run
        self.devices |= inner.devices
        self.dtypes |= inner.dtypes
