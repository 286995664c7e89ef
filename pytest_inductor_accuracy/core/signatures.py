"""Reduces an error to its signature: its text without sizes, paths and generated names.

Two failures with the same signature are taken to have the same cause.
"""

import functools
import re

from pytest_inductor_accuracy.core.plumbing.text import one_line
from pytest_inductor_accuracy.core.result import KERNEL, REWRITE, TRIGGER, Result, Status

_PARTICULARS = [
    (re.compile(r"(?<![\w/:.])(?:[A-Za-z]:)?(?:[/\\][\w.@+-]+){2,}"), "<path>"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b|\b(?=[a-z]*\d)[a-z0-9]{24,}\b"), "<id>"),
    (re.compile(r"\b(?:cpp|triton)_(?:\w{3}_)?fused\w*"), "<kernel>"),
    (re.compile(r"\b(buf|op|tmp|arg|primals_|in_ptr|out_ptr|[suix])\d+(?:_\d+)?\b"), r"\1N"),
    (re.compile(r"(?<=[a-z])_\d+\b"), ""),  # As in convolution_12.
    (re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)|\binf\b|\bnan\b"), "N"),
    (re.compile(r"([(\[])(?:[su]?N(?:\*[su]?N)*,? ?)+([)\]])"), r"\1N\2"),
]
_TENSOR = re.compile(r"^(output|inputs|model)\S*")
_TENSOR_KINDS = {"output": "an output", "inputs": "an input", "model": "the model's state"}
_FRAME = re.compile(r'^ *File "(?:[^"]*[/\\])?([^"/\\]+)", line \d+, in (\S+)', re.MULTILINE)
# These wordings are merged, because the bound that a wrong tensor breaks first depends on the
# machine and the seed.
_WRONG_VALUES = re.compile(r" (is off by|has an element at|differs in|is out of bounds)\b.*")
_WRONG_KERNEL = re.compile(rf"^({KERNEL} \S+|{REWRITE}) .*")
# An error without a message says too little, so the place where it was raised is added.
_BARE_ERROR = re.compile(r"(\w+: )*(\w+|(KeyError|AssertionError): \S*)")


def error_signature(result: Result) -> str:
    text = _reason_signature(result)
    return text + _place_if_bare(text, result)


def place_of_bare_error(result: Result) -> str:
    """What `error_signature` adds to an error without a message. Empty for any other."""
    return _place_if_bare(_reason_signature(result), result)


def failure_cause(result: Result) -> str:
    """The text that an expected row stores to recognise this failure. It may be empty."""
    # A timeout or an OOM has no cause, because the point where it happens depends on the machine.
    if result.status in (Status.PASS, Status.TIMEOUT, Status.OOM) or not result.reason:
        return ""
    error = error_signature(result)
    if result.status is Status.FAIL_ACCURACY:
        error = _WRONG_VALUES.sub(" has wrong values", error)
        error = _WRONG_KERNEL.sub(r"\1 gives wrong values", error)
    # A row separates its causes with ||, so a cause must not contain that.
    return f"{result.status}: {re.sub(r'[|]{2,}', '|', one_line(error)).strip()}"


@functools.lru_cache(maxsize=4096)
def without_particulars(text: str) -> str:
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    return text


def _reason_signature(result: Result) -> str:
    # Which variation comes upon a fault first depends on the machine and the seed.
    text = result.reason.rpartition(TRIGGER)[0] if result.trigger else result.reason
    if result.status in (Status.FAIL_ACCURACY, Status.EAGER_TWO_RUNS_DIFFER):
        text = _TENSOR.sub(_tensor_kind, re.sub(r",? on (call|yield) \d+", "", text))
    return without_particulars(text)


def _place_if_bare(signature: str, result: Result) -> str:
    if _BARE_ERROR.fullmatch(signature) and (frames := _FRAME.findall(result.detail)):
        return " (raised in {1} of {0})".format(*frames[-1])
    return ""


def _tensor_kind(name: re.Match[str]) -> str:
    gradient = name[0].endswith(".grad") or "gradients" in name[0]
    return "a gradient" if gradient else _TENSOR_KINDS[name[1]]
