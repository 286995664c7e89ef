"""The phases of a check, such as the eager run, and how an exception in one ends the check."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.failure import Phase
from ..core.result import Result, Status
from ..kernels.report import KernelReport
from .blame import result_of_exception

# Told each phase as it starts, so that a crash or a timeout can be placed.
Announce = Callable[[Phase], None]


class CheckEnded(Exception):
    """Carries the result of a check that cannot go on."""

    def __init__(self, result: Result, error: BaseException | None = None) -> None:
        self.result = result
        self.error = error


@dataclass
class Evidence:
    """What a result cannot carry, for a caller in the same process."""

    # What the model or the compiler raised, if that ended the check.
    error: BaseException | None = None
    # The first wrong value: the compiled run's, eager's and the reference's.
    values: Sequence[Any] = ()
    # What the kernel check found on the given calls.
    kernels: KernelReport = field(default_factory=KernelReport)
    # Whether the compiled run called an AOTInductor package that the check did not build.
    kernels_were_prebuilt: bool = False


def announce_nothing(name: Phase) -> None:
    pass


@contextlib.contextmanager
def phase(announce: Announce, name: Phase, blame: Status) -> Iterator[None]:
    announce(name)
    with blaming(blame):
        yield


@contextlib.contextmanager
def blaming(status: Status) -> Iterator[None]:
    """Turns an exception into `CheckEnded`, by default with this status. Ctrl-C passes through."""
    try:
        yield
    except (CheckEnded, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit() and pytest.skip() in a model are not Exceptions.
        raise CheckEnded(result_of_exception(error, status), error) from None
