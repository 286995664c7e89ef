"""Reduces a failure to its signature, which has no sizes, paths or generated names.

Two failures with the same signature are taken to have the same cause.
"""

import re

from .failure import FailureKind
from .particulars import with_kind_of_tensor, without_particulars
from .plumbing.text import one_line
from .result import Result, Status
from .stored_text import current_signature, signature_of_reason

_FRAME = re.compile(r'^ *File "(?:[^"]*[/\\])?([^"/\\]+)", line \d+, in (\S+)', re.MULTILINE)
# An error without a message says too little, so the place where it was raised is added.
_BARE_ERROR = re.compile(r"(\w+: )*(\w+|(KeyError|AssertionError): \S*)")


def error_signature(result: Result) -> str:
    """A result that is no verdict has no `failure`, and so goes by its reason."""
    return _signature(result) + place_of_bare_error(result)


def place_of_bare_error(result: Result) -> str:
    """What `error_signature` adds to an error without a message. Empty for any other."""
    if _BARE_ERROR.fullmatch(_signature(result)) and (frames := _FRAME.findall(result.detail)):
        return " (raised in {1} of {0})".format(*frames[-1])
    return ""


def failure_cause(result: Result) -> str:
    """The text that an expected row stores to recognise this failure. It may be empty."""
    # A timeout or an OOM has no cause, because the point where it happens depends on the machine.
    if result.failure is None or result.status in (Status.TIMEOUT, Status.OOM):
        return ""
    # A row separates its causes with ||, so a cause must not contain that.
    return f"{result.status}: {re.sub(r'[|]{2,}', '|', one_line(error_signature(result))).strip()}"


def fail_alike(first: Result, second: Result) -> bool:
    """Whether a search may take one for the other. Any wrong value will do, but not any error."""
    raised = first.status is Status.FAIL_TO_RUN
    same_error = not raised or error_signature(first) == error_signature(second)
    return first.status is second.status and same_error


def _signature(result: Result) -> str:
    if (failure := result.failure) is None:
        return without_particulars(result.reason)
    if failure.kind is FailureKind.UNTYPED:
        return signature_of_reason(result)
    tensor = with_kind_of_tensor(failure.tensor or "")
    run = "the second run" if result.status is Status.EAGER_TWO_RUNS_DIFFER else "the compiled run"
    fields = {"tensor": tensor, "kernel": failure.kernel, "run": run, **failure.facts}
    # Another library's error may read like an old one of ours, which a row would have rewritten.
    return current_signature(without_particulars(failure.kind.signature.format_map(fields)))
