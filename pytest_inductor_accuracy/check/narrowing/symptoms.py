"""Holds a snippet to the strict check, and says whether it fails as the cell did."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ...compiler import internals
from ...core.configuration import AS_GIVEN, Configuration
from ...core.failure import NUMERIC, FailureKind
from ...core.plumbing.plain_data import PlainData
from ...core.result import Result, Status
from ...core.workload import Loaded, Workload
from ...tensors.eager_internals import tree_leaves
from ..check_options import CheckOptions
from ..compare.comparison import Comparison, Mismatch
from ..phases import CheckEnded
from ..ranks.agreement import alone
from ..runs.observation import leaves_of
from ..runs.sharing import SharedRuns
from ..strict import StrictCheck, prepare_strict
from ..subject import build_subject
from .reruns import Rerun, try_compiled
from .snippet import Snippet

# A smaller snippet must fail this clearly, if the larger one did. Or a search would end in noise.
_CLEAR_MARGIN = 3.0
# In a script, eager may be this many times as far from fp64 as it was here.
_ROOM_FOR_ROUNDING = 4


@dataclass(frozen=True)
class Symptom(PlainData):
    """How a snippet fails."""

    kind: FailureKind
    # The call, from 0, and the path of the wrong value. None if no caller would see one.
    call: int = 0
    tensor: str | None = None
    # What that shares memory with, in one run only.
    other: str | None = None
    # Up to `_CLEAR_MARGIN`.
    margin: float = _CLEAR_MARGIN
    # The largest distance of a finite element from fp64.
    compiled_error: float = 0.0
    eager_error: float = 0.0
    # A distance from eager that this failure exceeds, and rounding does not.
    tolerance: float = 0.0

    @property
    def is_hidden(self) -> bool:
        """Whether only the kernel check sees it."""
        return self.tensor is None and self.kind not in (FailureKind.ERROR, FailureKind.SIGNAL)


class Examiner:
    """Call `examine` inside the `open_subject` of a check with these options."""

    def __init__(self, options: CheckOptions, failure: Result) -> None:
        self._options, self._failure = options, failure
        # A setting that a snippet has dropped goes back to torch's default.
        self._paths = set(internals.changed_settings())

    def examine(self, snippet: Snippet, before: Symptom | None) -> Symptom | None:
        """`before` is the symptom of the snippet that this one was cut from."""
        is_hidden = before.is_hidden if before else self._failure.passes_end_to_end
        try:
            check, trial = self._try_out(snippet, is_hidden or self._may_stray)
        except CheckEnded:  # Eager refuses it, or it gives nothing to compare.
            return None
        if self._failure.status is not Status.FAIL_ACCURACY:
            is_alike = self._failure.status is Status.FAIL_TO_RUN and trial.repeats(self._failure)
            return Symptom(FailureKind.ERROR, len(snippet.calls) - 1) if is_alike else None
        if (comparison := trial.comparison) is None:
            return None
        if mismatch := self._alike(comparison.mismatches, None if is_hidden else before):
            symptom = _symptom_of(check, comparison, mismatch)
            return symptom if is_hidden or not before or symptom.margin >= before.margin else None
        finding = comparison.kernels.finding
        return Symptom(finding.failure.kind) if finding and is_hidden else None

    def _try_out(self, snippet: Snippet, kernel_check: bool) -> tuple[StrictCheck, Rerun]:
        """Raises CheckEnded if eager fails."""
        self._paths.update(snippet.settings)
        given = self._options
        options = dataclasses.replace(
            given,
            config=Configuration(
                "training" if snippet.trains else "inference",
                AS_GIVEN,
                device=given.config.device,
                backend=given.config.backend,
                emulate=given.config.emulate,
            ),
            upstream_rules=None,
            graph_cache_key=None,
            kernel_check=kernel_check,
            torch_config={**internals.usual_settings(self._paths), **snippet.settings},
            moves_tensors=False,
            is_users_own=False,
            outer_autocast=snippet.autocast[1] if snippet.autocast else None,
        )
        dynamic = {f"[{snippet.inputs.index(n)}]": list(d) for n, d in snippet.dynamic.items()}
        with alone():
            subject = build_subject(lambda: Loaded(_workload_of(snippet)), options)
            check = prepare_strict(dataclasses.replace(subject, dynamic=dynamic), SharedRuns())
            return check, try_compiled(check)

    @property
    def _may_stray(self) -> bool:
        """If so, the kernel check's guard zones keep a trial from spoiling this process."""
        fault = self._failure.failure and self._failure.failure.kernel_fault
        return fault in (FailureKind.STRAY_WRITE, FailureKind.OVERWRITTEN_BUFFER)

    def _alike(self, mismatches: Iterable[Mismatch], before: Symptom | None) -> Mismatch | None:
        assert self._failure.failure
        kinds = [before.kind if before else self._failure.failure.kind]
        # At first either will do. Memory that a kernel should not have read may hold anything.
        if not before and (kinds[0] in NUMERIC or self._failure.passes_end_to_end):
            kinds += NUMERIC
        by_kind = {each.kind: each for each in reversed(list(mismatches))}
        return next((by_kind[kind] for kind in kinds if kind in by_kind), None)


def _workload_of(snippet: Snippet) -> Workload:
    first, *later = snippet.arguments()
    loss_of: Callable[[Any], Any] = eval(f"lambda y: {snippet.loss}", {"torch": torch})

    def loss(outputs: Any) -> Any:
        return sum(loss_of(y) for y in tree_leaves(outputs) if getattr(y, "requires_grad", False))

    return Workload(snippet.function(), first, later, loss if snippet.trains else None)


def _symptom_of(check: StrictCheck, comparison: Comparison, mismatch: Mismatch) -> Symptom:
    call, tensor = mismatch.key
    margin = min(_CLEAR_MARGIN, mismatch.margin)
    symptom = Symptom(mismatch.kind, call, tensor, mismatch.facts.get("other"), margin)
    target = check.targets.get(mismatch.key)
    if mismatch.kind not in NUMERIC or not (target and target.is_float):
        return symptom
    compiled = leaves_of(comparison.run)[mismatch.key].numbers
    assert compiled is not None

    def distance(first: torch.Tensor, second: torch.Tensor | float) -> float:
        return float((first.double() - second).abs().nan_to_num(0, 0, 0).max())

    eager_error, apart = distance(target.eager, target.reference), distance(compiled, target.eager)
    one_step = torch.finfo(target.eager.dtype).eps * distance(target.eager, 0.0)
    rounding = _ROOM_FOR_ROUNDING * max(eager_error, one_step)
    if mismatch.kind is FailureKind.NAN_OR_INFINITY:
        tolerance = rounding
    else:
        tolerance = min(math.sqrt(rounding * apart), 0.8 * apart)
    return dataclasses.replace(
        symptom,
        compiled_error=distance(compiled, target.reference),
        eager_error=eager_error,
        tolerance=float(f"{tolerance:.2g}"),
    )
