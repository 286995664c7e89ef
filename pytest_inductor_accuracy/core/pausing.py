"""Keeps the watching of a job out of a check that has hooks of its own in the compiler."""

import contextlib
from collections.abc import Callable, Iterator

# Each stops a watcher that has started, for the length of its block.
pauses: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
_under_way: list[None] = []


@contextlib.contextmanager
def watching_paused() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for pause in () if _under_way else pauses:
            undo.enter_context(pause())
        _under_way.append(None)
        undo.callback(_under_way.pop)
        yield


def is_paused() -> bool:
    return bool(_under_way)
