"""Builds Inductor's C++ faster than its stock build does. See docs/explanation/fast-build.md."""

from collections.abc import Callable

from ...core.errors import Misfit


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

    try:
        # These import private parts of torch, which another release may lack.
        from . import cpp_wrapper, kernel_units

        kernel_units.build_kernels_in_units(on_use, fall_back)
        cpp_wrapper.build_wrappers_at_o1(on_use, fall_back)
    except (ImportError, Misfit) as error:
        fall_back(f"the fast one does not fit this torch: {error.__cause__ or error}")
    return notes
