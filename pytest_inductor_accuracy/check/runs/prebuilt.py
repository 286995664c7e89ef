"""AOTInductor packages that a workload's `compile` brings, so that the check did not build them.

Such a package is held to its model end to end. Its kernels and its buffers cannot be seen.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from ...compiler import packages
from ...core.configuration import AS_GIVEN
from ...core.errors import UnfitPackage
from ...core.notes import Caution, CautionKind, Note
from ...kernels.report import KernelReport
from ..subject import Subject
from .call_planning import forms_of

_UNCHECKED = "the kernels of the AOTInductor package were not checked, as it was built beforehand"


class Prebuilt:
    """Notes whether a run calls a package."""

    def __init__(self) -> None:
        self.ran = False

    @contextlib.contextmanager
    def watching_eager(self, subject: Subject) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if subject.workload.compile:
                hooks.enter_context(packages.before_each_package(self._note))
            yield

    @contextlib.contextmanager
    def watching(self, subject: Subject) -> Iterator[None]:
        """For a compiled run. A package that eager calls too would only be compared with itself."""

        def admit() -> None:
            if not self.ran and (reason := _why_unfit(subject)):
                raise UnfitPackage(reason)
            self._note()

        with contextlib.ExitStack() as hooks:
            if subject.workload.compile and not subject.calls_a_package:
                hooks.enter_context(packages.checking_inputs())
                hooks.enter_context(packages.before_each_package(admit))
            yield

    def _note(self) -> None:
        self.ran = True


def with_unchecked_package(report: KernelReport, subject: Subject) -> KernelReport:
    """`report` is on any graphs beside the package. Their share of the kernels is unknown."""
    return dataclasses.replace(
        report,
        coverage=None,
        resolution=None,
        generated_coverage=0.0 if subject.options.kernel_check else None,
        needs_twin=False,
        notes=[*report.notes, _UNCHECKED],
    )


def notes_on_package(subject: Subject) -> Iterator[Note]:
    config = subject.config
    asked = {
        "the wrapper": config.wrapper != "default",
        "the backend": config.backend != "inductor",
        "max-autotune": config.max_autotune,
        "freezing": config.freezing,
        "cudagraphs": config.cudagraphs,
        "emulation": config.emulate,
        "Inductor's settings": subject.options.inductor_config,
    }
    if names := [name for name, is_asked in asked.items() if is_asked]:
        yield Caution(CautionKind.UNPROVEN, f"{' and '.join(names)} had no effect on the package")
    if config.explore:
        yield Caution(CautionKind.UNPROVEN, "no variation was tried, as a package may crash on one")


def _why_unfit(subject: Subject) -> str | None:
    config, workload = subject.config, subject.workload
    if config.training:
        return "an AOTInductor package has no backward pass, so choose the mode inference"
    if set(config.bitwise) - {"eager"}:
        return "--bitwise compiles again, which an AOTInductor package does not allow"
    given = [forms_of(inputs) for inputs in (workload.inputs, *workload.more_inputs)]
    if all(forms_of(inputs) in given for inputs in subject.calls):
        return None
    advice = (
        "give two sizes above 1 in inputs and more_inputs, or choose the shape static"
        if forms_of(subject.calls[0]) in given
        else f"give them in its dtype, layout and device, and choose the dtype {AS_GIVEN}"
    )
    return f"an AOTInductor package may crash on inputs that the check has made, so {advice}"
