"""Builds Inductor's C++ in less time than its stock build takes. docs/cost.md describes how."""

from collections.abc import Callable

from pytest_inductor_accuracy.tensors.fast_build.kernel_units import build_kernels_in_units
from pytest_inductor_accuracy.tensors.fast_build.wrapper import build_wrappers_at_o1


def use_fast_build(on_use: Callable[[], None]) -> list[str]:
    """Patch Inductor for the rest of this process's life.

    `on_use` is called before anything is built or loaded that the stock build would not make.
    Where a patch does not fit this torch or compiler, the stock build takes over, and the returned
    list gains a note that says so.
    """
    notes: list[str] = []

    def fall_back(why: str) -> None:
        if (note := f"used the slower stock build, as {why}") not in notes:
            notes.append(note)

    for patch in (build_kernels_in_units, build_wrappers_at_o1):
        try:
            patch(on_use, fall_back)
        except AttributeError as error:
            fall_back(f"this torch has no {error.name}")
    return notes
