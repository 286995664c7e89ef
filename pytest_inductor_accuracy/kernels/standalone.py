"""The kernel check as a context manager around any code that calls torch.compile."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..compiler.compiler_state import borrowed_compiler, fresh_compiler
from ..compiler.patches import self_test
from ..compiler.seeding import borrowed_generators
from ..core.boundary import raising_own_errors
from ..tensors.eager_internals import without_autocast
from . import planted_faults
from .kernel_check import KernelCheck
from .report import KernelReport


@contextlib.contextmanager
def check_kernels(multiplier: float | None = None) -> Iterator[KernelCheck]:
    """Checks all that Inductor runs in the block. Afterwards, read the `report` of what it yields.

    Dynamo is reset before and after, so compiled functions compile again. If nothing is wrong,
    the check proves itself on the same devices, and raises Misfit if it cannot.
    """
    patched = repr(self_test(checks_kernels=True))
    with _installed(KernelCheck(multiplier), {}) as check:
        yield check
        with borrowed_generators():
            report = check.finish_run()
    if report.needs_twin:
        check.report = KernelReport.of_nothing("they are called from C++ or from a CUDA graph")
    if report.is_doubtful:
        _prove.cache_clear()
    for device in () if report.finding else check.devices or [torch.get_default_device()]:
        _prove(device, patched)


@contextlib.contextmanager
def _installed(check: KernelCheck, settings: dict[str, Any]) -> Iterator[KernelCheck]:
    with (
        borrowed_compiler(),
        raising_own_errors(),
        fresh_compiler(settings, None),
        check.installed(cached=False),
    ):
        yield check


@functools.cache
def _prove(device: torch.device, patched: str) -> None:
    """`patched` voids an earlier proof if a function that we patch has been replaced since."""

    def run() -> KernelReport:
        check.start_run()
        compiled(*planted_faults.tiny_inputs(True, device)).sum().backward()
        return check.finish_run()

    with (
        borrowed_generators(),
        torch.inference_mode(False),
        without_autocast(),
        _installed(KernelCheck(), planted_faults.plain_settings()) as check,
    ):
        compiled = torch.compile(planted_faults.tiny_model)
        planted_faults.require_all_checked(run())
        planted_faults.require_faults_caught(check, run, training=True)
