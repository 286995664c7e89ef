"""The strict protocol: two eager runs, the reference, then the compiled run."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_inductor_accuracy.check import sizes
from pytest_inductor_accuracy.check.comparison import Baseline
from pytest_inductor_accuracy.check.compiler import Compiler
from pytest_inductor_accuracy.check.copying import Copier
from pytest_inductor_accuracy.check.faults import Announce, CellEnded, headline, stage
from pytest_inductor_accuracy.check.jitter import jitterable_weights, jittered
from pytest_inductor_accuracy.check.observation import (
    Call,
    Kind,
    Observation,
    observe,
    same_leaf,
    share_equal_leaves,
)
from pytest_inductor_accuracy.check.reference import RandomDtypes, run_reference
from pytest_inductor_accuracy.check.seeding import seed_everything
from pytest_inductor_accuracy.check.sharing import SharedRuns
from pytest_inductor_accuracy.check.subject import Calls, Instance, Subject
from pytest_inductor_accuracy.check.verdict import Verdict
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import Result, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _EagerRuns:
    calls: Calls
    first: Observation
    second: Observation
    random_dtypes: list[torch.dtype]
    notes: list[str]


class StrictCheck:
    """Creating it makes every run but the compiled one."""

    def __init__(self, subject: Subject, announce: Announce) -> None:
        self.subject = subject
        self.shared = SharedRuns(subject)
        announce("eager run")
        runs = self.shared.eager(functools.partial(self._run_eager_twice, announce))
        eager, subject.calls = runs.first, runs.calls
        subject.notes += runs.notes
        with stage(announce, "fp64 run", Status.EAGER_1ST_RUN_FAIL), _uncompiled():
            reference = self.shared.reference(
                eager,
                runs.random_dtypes,
                functools.partial(run_reference, subject, runs.random_dtypes),
                keep=lambda made: made.note is None,
            )
        self.reference = reference.name
        if reference.note:
            subject.notes.append(f"the reference is {reference.name}: {reference.note}")
        if subject.config.training and not _has_gradients(eager):
            subject.notes.append("no gradient was compared: nothing requires one")
        self.baseline = Baseline(
            eager,
            reference.observation,
            functools.partial(_run_jittered, subject, announce),
            subject.precision.compute,
            subject.loaded.multiplier,
        )
        if reason := self.baseline.why_nothing_to_compare():
            raise CellEnded(Result(Status.EAGER_1ST_RUN_FAIL, reason))
        if reason := self.baseline.add_second_run(runs.second):
            raise CellEnded(Result(Status.EAGER_TWO_RUNS_DIFFER, reason))

    def compiler(self, job: Job | None = None) -> Compiler:
        dynamic = self.subject.config.shape == "dynamic"
        dimensions = sizes.dynamic_dimensions(self.subject.calls) if dynamic else {}
        return Compiler(job or self.subject.job, dimensions)

    def run_compiled(self, compiler: Compiler) -> Observation:
        instance = self.subject.instance()
        compiled, started = compiler.compile(instance.model, instance.calls), 0

        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal started
            started += 1
            return compiled(*args, **kwargs)

        try:
            return observe(self.subject, instance, counted)
        except Exception:
            if started > 1:
                self.subject.notes.append(f"the first call ran; it was call {started} that raised")
            raise

    def judge(self, run: Observation) -> Verdict:
        # An AOTInductor package keeps its buffers to itself; they show in later calls' outputs.
        return self.baseline.judge(run, state_visible=self.subject.config.wrapper != "aoti")

    def _run_eager_twice(self, announce: Announce) -> _EagerRuns:
        subject = self.subject
        notes: list[str] = []
        with stage(announce, "eager run", Status.EAGER_1ST_RUN_FAIL), _uncompiled():
            first = self._plan_calls_and_run(notes)
        random_dtypes = RandomDtypes()
        drew = self._drew_random_numbers()
        with stage(announce, "second eager run", Status.EAGER_2ND_RUN_FAIL), _uncompiled():
            if subject.loaded.read_only_weights and not drew and self._repeats_exactly(first[0]):
                second = first
            else:
                instance = subject.instance()
                with random_dtypes if drew else contextlib.nullcontext():
                    second = share_equal_leaves(first, observe(subject, instance))
        return _EagerRuns(subject.calls, first, second, random_dtypes.dtypes, notes)

    def _repeats_exactly(self, first: Call) -> bool:
        """A recipe that gives its first call's bits again is spared the other calls."""
        instance = self.subject.instance()
        (again,) = observe(self.subject, Instance(instance.model, instance.calls[:1]))
        return first.leaves.keys() == again.leaves.keys() and all(
            same_leaf(leaf, again.leaves[name]) for name, leaf in first.leaves.items()
        )

    def _plan_calls_and_run(self, notes: list[str]) -> Observation:
        """There are at least two calls, and for a dynamic cell two sizes if the model allows."""
        subject = self.subject
        given = subject.calls
        if subject.config.shape == "dynamic":
            try:
                further = sizes.further_calls(given)
                subject.calls = [*given, *further]
                if further:
                    return observe(subject, subject.instance())
            except CellEnded:
                raise
            except Exception as error:
                notes.append(
                    f"only one size was tried; give another in more_inputs ({headline(error)})"
                )
        subject.calls = given if len(given) > 1 else [given[0], Copier().copy(given[0])]
        return observe(subject, subject.instance())

    def _drew_random_numbers(self) -> bool:
        after_run = self.subject.device.random_state()
        seed_everything(self.subject.job.seed)
        return after_run != self.subject.device.random_state()


def _run_jittered(subject: Subject, announce: Announce, run: int, steps: int) -> Observation | None:
    if not jitterable_weights(subject.model):
        return None
    announce("measuring noise")
    instance = subject.instance()
    try:
        with _uncompiled(), jittered(instance.model, subject.precision.compute, run, steps):
            return observe(subject, instance)
    except Exception:
        log.warning("the jittered run failed, so the noise stays as it is", exc_info=True)
        return None


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Also for a model that calls torch.compile itself."""
    with torch.compiler.set_stance("force_eager"):
        yield


def _has_gradients(observation: Observation) -> bool:
    return any(leaf.kind is Kind.GRADIENT for leaf in observation[0].leaves.values())
