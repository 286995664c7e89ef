"""The hook through which a caller can supply runs that an earlier check has made."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...kernels.report import KernelReport
from ..subject import Subject
from .observation import Observation

T = TypeVar("T")


class SharedRuns:
    """Makes every run anew. `child/disk_runs.py` has the subclass that keeps runs for other cells.

    `eager` and `reference` return what `make` returns, or what it returned for the same subject
    before.
    """

    def __init__(self) -> None:
        # Which of "eager" and "reference" did not have to be made.
        self.reused: list[str] = []

    def eager(self, subject: Subject, make: Callable[[], T]) -> T:
        return make()

    def reference(
        self,
        subject: Subject,
        eager: Any,
        conditions: Any,
        make: Callable[[], T],
        worth_keeping: Callable[[T], bool],
    ) -> T:
        """`eager` is what the eager run gave, and `conditions` all else that the run depends on."""
        return make()

    def keep_for_twins(self, subject: Subject, run: Observation, report: KernelReport) -> None:
        """A twin differs only in its wrapper, or in cudagraphs."""

    def from_twin(self, subject: Subject, run: Observation) -> KernelReport | None:
        """What was kept for a twin whose compiled run had the same bits as this one."""
        return None
