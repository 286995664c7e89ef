"""What is found out about every wrong result, within small limits. No verdict changes here."""

import dataclasses
import logging
from collections.abc import Callable

from ...core.errors import describe_error
from ...core.result import CACHE_HITS, STALE_CACHE, Result
from ...kernels.report import KernelFault
from ..compare.comparison import Comparison
from ..compare.verdict import with_operator
from ..ranks.agreement import is_alone
from ..runs.compilation import Compiler
from ..strict import StrictCheck
from ..subject import Subject
from ..twins import with_default_wrapper
from .bug_or_rounding import settled
from .cures import is_due_to_caches
from .reruns import CardSpoilt, reconfigured
from .wrong_operator import with_wrong_operator

log = logging.getLogger(__name__)

_LEAST_SECONDS = 300
_COMPILATIONS_ALLOWED = 2


def explained(check: StrictCheck, failed: Result, comparison: Comparison) -> Result:
    if (finding := comparison.kernels.finding) and finding.work:
        return with_named_operator(check.subject, failed, finding)
    if not is_alone():  # The other ranks would have to run the model again too.
        return failed
    return _carefully(failed, lambda: _with_cause_outside_kernels(check, failed, comparison))


def with_named_operator(subject: Subject, failed: Result, finding: KernelFault) -> Result:
    def narrowed() -> Result:
        options = reconfigured(with_default_wrapper(subject).options, export=False)
        with Compiler(options, {}).active():
            return with_operator(failed, with_wrong_operator(finding).failure.operator)

    return _carefully(failed, narrowed)


def _with_cause_outside_kernels(
    check: StrictCheck, failed: Result, comparison: Comparison
) -> Result:
    if failed.counters.get(CACHE_HITS) and is_due_to_caches(check, failed, kernels_too=False):
        return dataclasses.replace(with_operator(failed, None), cure=STALE_CACHE)
    if comparison.may_be_rounding and comparison.kernels.coverage is not None:
        compiling = failed.counters.get("compile_milliseconds", 0) / 1000
        seconds = max(_LEAST_SECONDS, _COMPILATIONS_ALLOWED * compiling)
        return settled(check, failed, comparison, seconds)
    return failed


def _carefully(failed: Result, narrow: Callable[[], Result]) -> Result:
    try:
        return narrow()
    except (Exception, CardSpoilt) as error:
        log.info("cannot narrow the failure down", exc_info=True)
        note = f"the failure could not be narrowed down: {describe_error(error)}"
        return dataclasses.replace(failed, notes=[*failed.notes, note])
