"""The boundary between this package's code and the model's or the compiler's.

An error is theirs only if it came out of a function that is marked with `hands_over`. Anywhere else
in this package it is ours, however deep in torch it was raised. So a call that nobody has marked
can never put the blame on the compiler.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from .errors import causes_of
from .plumbing.files import PACKAGE_FOLDER

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OUR_FILES = f"{PACKAGE_FOLDER}{os.sep}"
# By file and line, since Dynamo gives new code objects to the functions that it compiles.
_HANDING_OVER: set[tuple[str, int | None]] = set()
# For each block of `raising_own_errors` that is under way, the errors of ours within it.
_own_errors: list[list[Exception]] = []


def hands_over(function: _Function) -> _Function:
    """Mark a function that only calls their code, or that is itself a part of the model."""
    pending: list[Any] = [function.__code__]
    for code in pending:
        _HANDING_OVER.update((code.co_filename, line) for _, _, line in code.co_lines())
        pending += (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return function


def is_our_own(error: BaseException) -> bool:
    """The compiler wraps what it catches, so the errors behind this one count too."""
    return any(map(_left_unmarked_code, causes_of(error)))


def _left_unmarked_code(error: BaseException) -> bool:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    ours = [place for place in places if place[0].startswith(_OUR_FILES)]
    return bool(ours) and ours[-1] not in _HANDING_OVER


@contextlib.contextmanager
def called_back() -> Iterator[None]:
    """Put this around code of ours that theirs calls, since they may catch its errors."""
    try:
        yield
    except Exception as error:
        if _own_errors and is_our_own(error):
            _own_errors[-1].append(error)
        raise


@contextlib.contextmanager
def raising_own_errors() -> Iterator[None]:
    """End with the first error of ours that `called_back` saw, whatever became of it."""
    errors: list[Exception] = []
    _own_errors.append(errors)
    try:
        yield
    except Exception:
        if not errors:
            raise
    finally:
        _own_errors.pop()
    if errors:
        raise errors[0]
