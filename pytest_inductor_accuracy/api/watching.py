"""Watches a block of the caller's code. Importing this does not import torch."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.configuration import DEFAULT_DIAGNOSE_SECONDS
from ..core.errors import NO_FIT, describe_error
from ..core.plumbing.text import for_terminal
from ..core.result import Status
from ..core.sampling import DEFAULT_EVERY, DEFAULT_FIRST, Sampling

if TYPE_CHECKING:
    from ..watch.stint import Stint

_NOTHING = "not_compiled: nothing was checked, as the block called no kernel of torch.compile"


@dataclasses.dataclass
class Watched:
    """What `watch_compiled` has checked. It is filled in when the block ends.

    Attributes:
        kernel_coverage: The share of kernel calls that were checked, within the calls of graphs
            that were due for a check. None if no kernel was called.
        kernel_resolution: The relative error at which 95% of the checked buffers would have failed.
        notes: What was not watched, and where a first NaN or infinity came from.
        summary: The verdict in words, with each graph and how many of its calls were checked.
    """

    kernel_coverage: float | None = None
    kernel_resolution: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    summary: str = ""


def watch_compiled(
    *, first: int = DEFAULT_FIRST, every: int = DEFAULT_EVERY, diagnose: bool = False
) -> contextlib.AbstractContextManager[Watched]:
    """Check the kernels and the rewrites of all that `torch.compile` runs within a `with` block.

    The block runs once, to its end, and gives the same bits as without this. Only what is compiled
    under watch can be checked, so call `torch.compiler.reset()` first if the model has run before.
    A finding goes at once into a new folder in `accuracy-results/`. A NaN or an infinity that is
    not the compiler's fault gives a warning, and so does a graph that could not be watched.

    Args:
        first: Each graph is checked on this many calls at each new shape.
        every: After those, it is checked on each call whose number this divides.
        diagnose: Whether to cut a finding down to a few lines of plain torch, once the block has
            ended. That resets Dynamo.

    Raises:
        AssertionError: At the end of the block, if a kernel or a rewrite was wrong, or if nothing
            was checked. If the block itself raises, a finding is added to that error as a note.
        RuntimeError: At the end of the block, if the watching itself failed.
        TypeError, ValueError: At once, if an argument is wrong.
    """
    return _watching(Sampling(first, every), DEFAULT_DIAGNOSE_SECONDS if diagnose else None)


@contextlib.contextmanager
def _watching(sampling: Sampling, diagnose_seconds: float | None) -> Iterator[Watched]:
    __tracebackhide__ = True
    watched, misfit = Watched(), None
    try:
        from ..watch.stint import Stint
    except (ImportError, AttributeError) as error:
        misfit = error
    if misfit:
        yield watched
        raise RuntimeError(f"{NO_FIT}: {describe_error(misfit)}") from misfit
    stint = Stint(
        sampling, _new_folder, stores_only_findings=True, diagnose_seconds=diagnose_seconds
    )
    stint.begin()
    try:
        yield watched
    except BaseException as error:
        with contextlib.suppress(Exception):
            _end(stint, watched, narrows=isinstance(error, Exception))
        if stint.score.finding or stint.score.non_finite:
            _add_note(error, f"watch_compiled: {watched.summary}")
        raise
    status = _end(stint, watched)
    if status is not Status.PASS:
        raise (RuntimeError if status is Status.INFRA_ERROR else AssertionError)(watched.summary)
    if stint.score.non_finite or stint.score.missed_kernels:
        warnings.warn(watched.summary, stacklevel=3)


def _new_folder() -> Path:
    from ..results.folder import ResultsFolder
    from ..results.run_plan import RunPlan

    results = ResultsFolder(None, Path.cwd(), False, RunPlan([]))
    results.finish([])
    return results.path


def _end(stint: "Stint", watched: Watched, narrows: bool = True) -> Status:
    from ..watch.closing import describe_verdict, report_on

    stint.end(narrows)
    if (result := stint.result()) is None:
        watched.summary = _NOTHING
        return Status.NOT_COMPILED
    watched.kernel_coverage = result.kernel_coverage
    watched.kernel_resolution = result.kernel_resolution
    watched.notes = list(map(str, result.notes))
    watched.summary = for_terminal(describe_verdict(result, stint.folder))
    if stint.folder:
        with contextlib.suppress(OSError):  # The finding matters more than its report.
            report_on(stint.folder)
    return result.status


def _add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        print(note, file=sys.stderr)
