"""Keeps CPython from mapping and unmapping memory all through a compilation.

From 3.11 on, CPython keeps its frames in blocks of 16 KiB. It maps a new block for a call that does
not fit, and unmaps it on return. Tracing recurses deeply, and so crosses the end of a block tens of
thousands of times, with a page fault each time.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# In pointers. A block's size is a power of two, so a frame just over 1 MiB gets a block of 2 MiB.
_OVERSIZED_FRAME = 1 << 17


def call_with_roomy_stack(function: Callable[[], T]) -> T:
    """Call from an oversized frame. The rest of its block holds all the frames below it."""

    def call() -> T:
        return function()

    call.__code__ = call.__code__.replace(co_stacksize=_OVERSIZED_FRAME)
    return call()
