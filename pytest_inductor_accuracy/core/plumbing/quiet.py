"""Ignores the warnings of one thread.

`warnings.catch_warnings` would not do amid someone's job. It affects every thread, and makes Python
forget which warnings it has shown already.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_thread = threading.local()


class _MatchingWhileUnheard(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return bool(getattr(_thread, "is_unheard", False))


class _AnyWarning(Warning, metaclass=_MatchingWhileUnheard):
    pass


_FILTER = ("ignore", None, _AnyWarning, None, 0)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    filters: Any = warnings.filters
    before, _thread.is_unheard = getattr(_thread, "is_unheard", False), True
    filters.insert(0, _FILTER)
    try:
        yield
    finally:
        _thread.is_unheard = before
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(_FILTER)
