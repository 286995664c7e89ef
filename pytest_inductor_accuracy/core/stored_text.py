"""Reads results that were stored without the field `failure`, and the causes made from them.

All that they say is in sentences. These patterns are of those sentences, and never of today's.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from .failure import Failure, FailureKind
from .particulars import with_kind_of_tensor, without_particulars
from .result import Result, Status

_WRONG_VALUES = re.compile(r" (is off by|has an element at|differs in|is out of bounds)\b.*")
_WRONG_KERNEL = re.compile(r"^(kernel \S+|a rewrite) .*")
_WRONG_TENSOR = re.compile(
    r"^(\S+) (?:disagrees on NaN .*|.* (\S+) times its limit,?) (on \w+ \d+)$", re.MULTILINE
)
_BITS = {"when": "rerun", "from": "warm", "than": "eager", "in": "batch"}
_BITS |= {"by": "values", "with": "NaNs", "being": "form"}
_BAD = r"the workload's \1 cannot be used"
# For each signature that is now written otherwise: what it was, and what it is.
_REWORDED: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^(a function needs more graphs than \S+) \(N\) allows; .*": r"\1",
    r"^(training gave no gradient and no updated weight to compare): .*": r"\1",
    r"(differs between two eager runs), beyond rounding$": r"\1",
    r"(is an error of the compiler in the \w+ run), and not the one that eager raises$": r"\1",
    r"(is yielded N times in the \w+ run, but N in eager), which shows$": r"\1",
    r"has other bits (when|from|than|in) [^,]*, (by|with|being) .*": (
        lambda old: f"fails --bitwise {_BITS[old[1]]} in its {_BITS[old[2]]}"
    ),
    r"^the (model|program) (?:cannot be (?:copied, and|converted to)|holds an optimizer) .*": _BAD,
    r"^each run needs its own (inputs), and copying raised .*": _BAD,
    r"^(?:TypeError: )?(compile|program) must (?:return what to call|yield what is to be).*": _BAD,
    r"^TypeError: (model|loss|compile|program) must be a (?:module or a )?function, not .*": _BAD,
    r"^TypeError: (loss) does not go with program, .*": _BAD,
    r"^TypeError: (?:each of more_)?(inputs) must be a tuple of arguments or a dict .*": _BAD,
    r"^TypeError: .+ must return a Workload, not .*": "the workload's builder cannot be used",
}


@functools.lru_cache(maxsize=4096)
def current_signature(stored: str) -> str:
    for old, new in _REWORDED.items():
        stored = re.sub(old, new, stored)
    return stored


def signature_of_reason(result: Result) -> str:
    status = result.status
    text = result.reason.rpartition("; trigger: ")[0] if result.trigger else result.reason
    if status in (Status.FAIL_ACCURACY, Status.EAGER_TWO_RUNS_DIFFER):
        text = with_kind_of_tensor(re.sub(r",? on (call|yield) \d+", "", text))
    text = without_particulars(text)
    if status is Status.FAIL_ACCURACY:
        text = _WRONG_VALUES.sub(" has wrong values", text)
        text = _WRONG_KERNEL.sub(r"\1 gives wrong values", text)
    return current_signature(text)


def missing_fields(line: Mapping[str, Any]) -> dict[str, Any]:
    """What such a line of results.jsonl says only in words."""
    has_failed = line.get("reason") and Status(line["status"]).is_failure
    failure = Failure(FailureKind.UNTYPED) if has_failed else None
    changed = re.findall(r"(\w+) went from", line.get("surprise", ""))
    worst = (
        f"{name} {step}"
        for name, margin, step in _WRONG_TENSOR.findall(line.get("detail", ""))
        if (margin or "inf") == f"{float(line.get('margin') or 0):.3g}"
    )
    return {"failure": failure, "changed_counts": changed, "worst_tensor": next(worst, None)}
