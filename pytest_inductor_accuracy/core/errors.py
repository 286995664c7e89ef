"""Errors that cross module boundaries, and helpers that word them."""

import difflib
import inspect
import re
import traceback
from collections.abc import Iterable, Iterator

from .failure import Failure, FailureKind
from .plumbing.credentials import hide

NO_FIT = "this plugin does not fit the installed torch"

_LONGEST_DESCRIPTION = 400


class InputError(ValueError):
    """An option or a file is wrong. The message names it; pytest shows it as a usage error."""


class CannotRunHere(Exception):
    """The cell is known not to run on this installation, and is skipped."""


class UnfitPackage(CannotRunHere):
    """The configuration asks for what an AOTInductor package, built beforehand, may not take."""


class BadWorkload(TypeError):
    """A workload does not keep to its interface. That is no fault of the compiler."""

    def __init__(self, message: str, part: str = "model") -> None:
        """`part` is the field of `Workload` at fault, or "builder"."""
        super().__init__(message)
        self.part = part


class BrokenEnvironment(Exception):
    """Something that the cell needs is missing or broken; no model or compiler is at fault."""


class Misfit(BrokenEnvironment):
    """This package does not work with the installed torch. That is no fault of the compiler."""


class CannotEmulate(BrokenEnvironment):
    """The emulation of CUDA lacks something. That is no fault of the compiler."""

    def __init__(self, what: str) -> None:
        super().__init__(f"CUDA cannot be emulated here: {what}")


class FaultyLaunch(Exception):
    """An emulated kernel did what has no defined result on a GPU, such as a stray read."""

    def __init__(self, kind: FailureKind, kernel: str, argument: str, summary: str) -> None:
        """`summary` is words that follow the kernel's name."""
        self.failure = Failure(kind, argument or None, kernel=kernel, kernel_fault=kind)
        self.summary = summary

    def __str__(self) -> str:
        return f"kernel {self.failure.kernel} {self.summary}"


class FixtureTrouble(BrokenEnvironment):
    """pytest, in the cell's own process, could not find the model or end its fixtures."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=3)
    nearest += [name for name in by_lower if word.lower() in name and name not in nearest]
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(by_lower[name] for name in nearest[:3])}?"


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """The error, the one that it wraps or was raised from, and so on.

    An earlier error that some caller is still handling is no cause, though Python chains it.
    """
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    callers -= {frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        yield cause
        seen.add(id(cause))
        context = None if cause.__suppress_context__ else cause.__context__
        if context and context.__traceback__ and context.__traceback__.tb_frame in callers:
            context = None
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or context


def describe_error(error: BaseException) -> str:
    """One line: the type, the start of the message, and a C++ compiler's first complaint."""
    message = hide(str(error))
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if complaint := re.search(r":\d+:\d+: (?:fatal )?(error: .*)", message):
        text += f": {complaint[1]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")[:_LONGEST_DESCRIPTION]
