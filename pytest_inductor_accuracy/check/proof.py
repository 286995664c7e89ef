"""Proves that the check works on the installed torch, which it reaches into by private names.

A tiny model goes through the whole check. Then a wrong value and a stray write are planted in its
kernel, and each must be caught.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from pytest_inductor_accuracy.check.capture import what_was_compiled
from pytest_inductor_accuracy.check.compare.comparison import KernelReport
from pytest_inductor_accuracy.check.kernels import memory
from pytest_inductor_accuracy.check.options import CheckOptions
from pytest_inductor_accuracy.check.phases import CheckEnded, Evidence, blaming
from pytest_inductor_accuracy.check.pipeline import check_workload, open_subject
from pytest_inductor_accuracy.check.runs.compiler import WATCHABLE, Compiler
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.check.strict import StrictCheck, prepare_strict
from pytest_inductor_accuracy.core.boundary import hands_over
from pytest_inductor_accuracy.core.claim import Claim
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import BrokenEnvironment
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.workload import Loaded, Workload
from pytest_inductor_accuracy.tensors import compiler_state, internals
from pytest_inductor_accuracy.tensors.patches import Need, Patch, misfit

_SIDE = 16
# With these settings, the tiny model would not get one generated and one external kernel.
_KERNEL_CHOICES = {"max_autotune", "max_autotune_gemm", "fallback_by_default"}
_FAULTS: dict[str, Callable[[torch.Tensor], object]] = {
    "a wrong value": lambda result: result.mul_(1.02),
    "a stray write": memory.write_past_the_end,
}


class _CompilerFailed(Exception):
    """The compiler fails on the tiny model. If it does so by itself, the check may still work."""


class _StrayWrite(_CompilerFailed):
    """Only the kernel check can see this failure."""


class Proofs:
    """Remembers what has been proven in this process. A child has a subclass that uses the disk."""

    def __init__(self) -> None:
        self._proven: set[str] = set()

    def has(self, key: str) -> bool:
        return key in self._proven

    def keep(self, key: str) -> None:
        self._proven.add(key)

    def require(self, claim: Claim, card: int = 0) -> str | None:
        """Raises BrokenEnvironment if the check does not work.

        If the compiler keeps the proof from being made, it returns why. Cells must then still run,
        so that their failures are seen.
        """
        needs = [Need.EVERY_CELL, *[Need.KERNEL_CHECK] * claim.checks_kernels]
        # If one of these functions is replaced in this process, the earlier proof is void.
        key = repr([claim, [patch.identity() for patch in Patch if patch.value.need in needs]])
        if self.has(key):
            return None
        if (obstacle := _prove(claim, card)) is None:
            self.keep(key)
        return obstacle

    def uphold(self, result: Result, options: CheckOptions, evidence: Evidence) -> Result:
        """A pass stands only on a proof, and on a new one if this run gave cause for doubt."""
        kernels = evidence.kernels
        if result.status not in (Status.PASS, Status.UNCHECKED) or kernels.coverage is None:
            return result
        # A backend of the user's own may build on Inductor.
        claim = dataclasses.replace(
            Claim.of(options.config, options.kernel_check), uses_inductor=True
        )
        try:
            if obstacle := self.require(claim, options.card):
                reason = f"the kernel check could not be tried on a tiny kernel: {obstacle}"
                return dataclasses.replace(result, status=Status.UNCHECKED, reason=reason)
            if kernels.is_doubtful:
                _prove(claim, options.card)
        except BrokenEnvironment as error:
            return Result(Status.INFRA_ERROR, str(error), notes=result.notes)
        return result


_IN_THIS_PROCESS = Proofs()


def check_with_proof(
    workload: Workload, options: CheckOptions, multiplier: float | None
) -> tuple[Result, Evidence]:
    """`check_workload`, for a caller whose process has had no proof made for it."""
    evidence = Evidence()
    try:
        with blaming(Status.INFRA_ERROR):
            _IN_THIS_PROCESS.require(Claim.of(options.config, options.kernel_check), options.card)
            result = check_workload(workload, options, multiplier, evidence)
            return _IN_THIS_PROCESS.uphold(result, options, evidence), evidence
    except CheckEnded as ended:
        return ended.result, Evidence(ended.error)


def _prove(claim: Claim, card: int) -> str | None:
    backend = "inductor" if claim.uses_inductor else "eager"
    plain = {**WATCHABLE, **dict.fromkeys(internals.custom_passes())}
    plain |= dict.fromkeys(_KERNEL_CHOICES & set(internals.inductor_config_keys()), False)
    mode = "training" if claim.training else "inference"
    options = CheckOptions(
        Configuration(device=claim.device, backend=backend, mode=mode),
        inductor_config=plain,
        card=card,
        kernel_check=claim.checks_kernels,
        is_users_own=False,
    )
    try:
        with (
            blaming(Status.INFRA_ERROR),
            _unrecorded(),
            open_subject(lambda: _tiny_model(claim.training), options) as subject,
        ):
            failure = _try(prepare_strict(subject, SharedRuns()))
    except CheckEnded as ended:
        raise BrokenEnvironment(ended.result.reason) from ended.error
    if failure is None:
        return None
    # What our hooks leave in the compiler's data can make its own code fail.
    may_be_ours = claim.checks_kernels and not isinstance(failure, _StrayWrite)
    if may_be_ours and _prove(dataclasses.replace(claim, checks_kernels=False), card) is None:
        raise misfit(f"a tiny model fails only with the kernel check: {failure}")
    return str(failure)


def _try(check: StrictCheck) -> _CompilerFailed | None:
    if check.subject.device.has_fp64 and (check.reference != "fp64" or check.notes):
        raise misfit(f"a tiny model has no fp64 reference: {'; '.join(check.notes)}")
    compiler = check.compiler()
    try:
        with compiler.active():
            _run_sound(check, compiler)
            if compiler.audit and check.subject.config.uses_inductor:
                torch.compiler.reset()  # The graph now comes from Inductor's cache.
                _run_sound(check, compiler)
                for backward in {False, check.subject.config.training}:
                    _run_faulty(check, compiler, backward)
    except _CompilerFailed as failure:
        return failure
    return None


def _run_sound(check: StrictCheck, compiler: Compiler) -> None:
    try:
        with blaming(Status.FAIL_TO_RUN):
            run = check.run_compiled(compiler)
    except CheckEnded as ended:
        if ended.result.status is Status.INFRA_ERROR:
            raise
        raise _CompilerFailed(ended.result.reason) from None
    if mismatches := check.compare(run).mismatches:
        raise _CompilerFailed(mismatches[0].sentence)
    if not compiler_state.is_compiler_on():
        raise _CompilerFailed("torch.compile is switched off")
    counted = what_was_compiled(compiler, check.subject)
    if counted.status is not Status.PASS or not compiler.census.operators_run:
        raise misfit("the graph of a tiny model was not counted")
    if compiler.audit and check.subject.config.uses_inductor:
        # End to end cannot tell whether a write out of bounds is real, as it can for a value.
        if (finding := compiler.audit.finding) and not finding.values:
            raise _StrayWrite(finding.sentence)
        _require_all_checked(run.kernels)


def _require_all_checked(report: KernelReport) -> None:
    if report.finding:
        raise misfit(
            f"the kernel check faults a tiny model that is right: {report.finding.sentence}"
        )
    if report.coverage != 1 or report.is_doubtful or not report.rewrites_checked:
        why = "; ".join(report.notes) or "Inductor did not call our hooks as expected"
        raise misfit(f"the kernel check misses a part of a tiny model: {why}")


def _run_faulty(check: StrictCheck, compiler: Compiler, backward: bool) -> None:
    assert compiler.audit
    graphs = [graph for graph in compiler.audit.graphs if graph.plan.backward == backward]
    kernels = [(g, step.kernel) for g in graphs for step in g.plan.steps if step.generated]
    if not kernels:
        raise misfit("the kernel check finds no generated kernel in a graph of a tiny model")
    graph, name = kernels[-1]
    for fault, spoil in _FAULTS.items():
        with mock.patch.object(graph.module, name, _Faulty(getattr(graph.module, name), spoil)):
            finding = check.run_compiled(compiler).kernels.finding
        if finding is None or finding.kernel != name:
            raise misfit(f"the kernel check did not catch {fault} that was planted in {name}")


class _Faulty:
    """Stands in for a kernel, of C++ or of Triton, and spoils its result."""

    def __init__(self, kernel: Any, spoil: Callable[[torch.Tensor], object]) -> None:
        self._kernel = kernel
        self._spoil = spoil

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        getattr(self._kernel, "run", self._kernel)(*args, **kwargs)
        results = list(filter(memory.is_guarded, args))
        if not results:
            raise misfit("the kernel check puts no guard zones around a kernel's result")
        self._spoil(results[0])

    run = __call__


@hands_over
def _generated_and_external(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.mm(-x, y)


def _tiny_model(training: bool) -> Loaded:
    x, y = (torch.rand(_SIDE, _SIDE, dtype=torch.float32) for _ in range(2))
    return Loaded(Workload(_generated_and_external, (x.requires_grad_(training), y)))


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """Or the tiny model's code and trace would stand among those of the user's model."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(compiler_state.TRACE_LOGGER, "handlers", []))
        if Patch.SAVE_CODE.exists:
            patches.enter_context(Patch.SAVE_CODE.replaced_by(None))
        yield
