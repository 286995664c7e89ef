"""Shows on a tiny model that the kernel check works on the installed torch.

All of the model must be checked. A wrong value and a stray write are then planted in its kernel,
and each must be caught. Whatever does not hold raises Misfit.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ..compiler import internals
from ..compiler.patching import misfit
from ..core.boundary import hands_over
from .kernel_check import WATCHABLE, KernelCheck
from .report import KernelReport
from .watching import memory

_SIDE = 16
# With these settings, the tiny model would not get one generated and one external kernel.
_KERNEL_CHOICES = {"max_autotune", "max_autotune_gemm", "fallback_by_default"}
_FAULTS: dict[str, Callable[[torch.Tensor], object]] = {
    "a wrong value": lambda result: result.mul_(1.02),
    "a stray write": memory.write_past_the_end,
}


@hands_over
def tiny_model(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.mm(-x, y)


def tiny_inputs(training: bool, device: torch.device | None = None) -> tuple[torch.Tensor, ...]:
    x, y = (torch.rand(_SIDE, _SIDE, dtype=torch.float32, device=device) for _ in range(2))
    return x.requires_grad_(training), y


def plain_settings() -> dict[str, Any]:
    """Inductor's settings for the tiny model. They switch the user's own passes off."""
    choices = _KERNEL_CHOICES & set(internals.inductor_config_keys())
    return WATCHABLE | dict.fromkeys(internals.custom_passes()) | dict.fromkeys(choices, False)


def require_all_checked(report: KernelReport) -> None:
    if report.finding:
        raise misfit(
            f"the kernel check rejects a tiny model that is right: {report.finding.sentence}"
        )
    if report.coverage != 1 or report.is_doubtful or not report.rewrites_checked:
        why = "; ".join(report.notes) or "Inductor did not call our hooks as expected"
        raise misfit(f"the kernel check misses a part of a tiny model: {why}")


def require_faults_caught(check: KernelCheck, run: Callable[[], object], training: bool) -> None:
    """`run` makes one whole run of the tiny model, which is compiled already."""
    for backward in {False, training}:
        graphs = [graph for graph in check.graphs if graph.plan.backward == backward]
        kernels = [(g, step.kernel) for g in graphs for step in g.plan.steps if step.generated]
        if not kernels:
            raise misfit("the kernel check finds no generated kernel in a graph of a tiny model")
        graph, name = kernels[-1]
        for fault, spoil in _FAULTS.items():
            with mock.patch.object(graph.module, name, _Faulty(getattr(graph.module, name), spoil)):
                run()
            if check.finding is None or check.finding.kernel != name:
                raise misfit(f"the kernel check did not catch {fault} that was planted in {name}")


class _Faulty:
    """Stands in for a kernel, of C++ or of Triton, and spoils its result."""

    def __init__(self, kernel: Any, spoil: Callable[[torch.Tensor], object]) -> None:
        self._kernel = kernel
        self._spoil = spoil

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        getattr(self._kernel, "run", self._kernel)(*args, **kwargs)
        results = list(filter(memory.is_guarded, args))
        if not results:
            raise misfit("the kernel check puts no guard zones around a kernel's result")
        self._spoil(results[0])

    run = __call__
