"""Proves that the check works on the installed torch, which it reaches into by private names.

A tiny model goes through the whole check, and then has faults planted in its kernel.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

import torch

from ..compiler import compiler_state
from ..compiler.patches import Patch, self_test
from ..compiler.patching import misfit
from ..core.claim import Claim
from ..core.configuration import Configuration
from ..core.errors import BrokenEnvironment
from ..core.failure import Failure, FailureKind
from ..core.result import Result, Status
from ..core.workload import Loaded, Workload
from ..kernels import planted_faults
from .capture import what_was_compiled
from .check_options import CheckOptions
from .phases import CheckEnded, Evidence, blaming
from .pipeline import check_workload, open_subject
from .ranks.agreement import alone
from .runs.compilation import Compiler
from .runs.sharing import SharedRuns
from .strict import StrictCheck, prepare_strict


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
        # If a function that we patch is replaced in this process, the earlier proof is void.
        key = repr([claim, self_test(claim.checks_kernels)])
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
        claim = Claim.of(options.config, options.kernel_check)
        claim = dataclasses.replace(claim, uses_inductor=True)
        try:
            if obstacle := self.require(claim, options.card):
                return without_proof(result, obstacle)
            if kernels.is_doubtful:
                _prove(claim, options.card)
        except BrokenEnvironment as error:
            return Result(Status.INFRA_ERROR, str(error), notes=result.notes)
        return result


_IN_THIS_PROCESS = Proofs()


def without_proof(result: Result, obstacle: str) -> Result:
    """What becomes of a pass if the compiler has kept the proof from being made."""
    reason = f"the kernel check could not be tried on a tiny kernel: {obstacle}"
    return result.failing(Status.UNCHECKED, Failure(FailureKind.NO_PROOF), reason)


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
    mode = "training" if claim.training else "inference"
    options = CheckOptions(
        Configuration(
            device=claim.device, backend=backend, mode=mode, emulate=claim.emulate or None
        ),
        inductor_config=planted_faults.plain_settings(),
        card=card,
        kernel_check=claim.checks_kernels,
        is_users_own=False,
    )

    def load() -> Loaded:
        inputs = planted_faults.tiny_inputs(claim.training)
        return Loaded(Workload(planted_faults.tiny_model, inputs))

    try:
        with (
            blaming(Status.INFRA_ERROR),
            alone(),
            _unrecorded(),
            open_subject(load, options) as subject,
        ):
            failure = _try(prepare_strict(subject, SharedRuns()))
    except CheckEnded as ended:
        raise BrokenEnvironment(ended.result.reason) from ended.error
    if failure is None:
        return None
    if claim.emulate and _prove(dataclasses.replace(claim, emulate=""), card) is None:
        raise misfit(f"a tiny model fails only when CUDA is emulated: {failure}")
    # What our hooks leave in the compiler's data can make its own code fail.
    may_be_ours = claim.checks_kernels and not isinstance(failure, _StrayWrite)
    if may_be_ours and _prove(dataclasses.replace(claim, checks_kernels=False), card) is None:
        raise misfit(f"a tiny model fails only with the kernel check: {failure}")
    return str(failure)


def _try(check: StrictCheck) -> _CompilerFailed | None:
    if check.subject.device.has_fp64 and (check.reference != "fp64" or check.notes):
        raise misfit(f"a tiny model has no fp64 reference: {'; '.join(map(str, check.notes))}")
    compiler = check.compiler()
    try:
        with compiler.active():
            _run_sound(check, compiler)
            if compiler.kernel_check and check.subject.config.uses_inductor:
                torch.compiler.reset()  # The graph now comes from Inductor's cache.
                _run_sound(check, compiler)
                run, training = lambda: check.run_compiled(compiler), check.subject.config.training
                planted_faults.require_faults_caught(compiler.kernel_check, run, training)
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
    if check.subject.config.emulate and not counted.counters["triton_launches"]:
        raise misfit("a tiny model gets no Triton kernel when CUDA is emulated")
    if compiler.kernel_check and check.subject.config.uses_inductor:
        # End to end cannot tell whether a write out of bounds is real, as it can for a value.
        if (finding := compiler.kernel_check.finding) and not finding.values:
            raise _StrayWrite(finding.sentence)
        planted_faults.require_all_checked(run.kernels)


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """Keeps the tiny model out of the saved code and the trace of the user's model."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(compiler_state.TRACE_LOGGER, "handlers", []))
        if Patch.SAVE_CODE.exists:
            patches.enter_context(Patch.SAVE_CODE.replaced_by(None))
        yield
