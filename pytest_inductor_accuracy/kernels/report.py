"""What the kernel check found."""

from dataclasses import dataclass, field

import torch

from ..core.failure import Failure
from .describing import KernelWork, Replay
from .rewrites import Capture

# `kernel_resolution` holds for this share of the buffers.
RESOLVED_SHARE = 0.95


@dataclass(frozen=True)
class KernelFault:
    """The first wrong kernel or rewrite."""

    failure: Failure
    sentence: str
    evidence: str
    # The generated module, which has the kernel's source and its call.
    source: str
    # Only from a check that was asked to keep it.
    replay: Replay | None = None
    # For a wrong result: the kernel's, eager's and the reference's.
    values: tuple[torch.Tensor, ...] = ()
    # The device, if the result was held to our own version of Inductor's generator.
    drew_on: torch.device | None = None
    # For a wrong result, what it takes to try each of its operators alone.
    work: KernelWork | None = None
    # In a watched job that is to be diagnosed, the graph that Dynamo captured, with a call of it.
    captured: Capture | None = None

    @property
    def kernel(self) -> str | None:
        """None if a wrong rewrite could not be placed."""
        return self.failure.kernel


@dataclass(frozen=True)
class KernelReport:
    """The first fields are those of `Result`. A figure is None if nothing was to be checked."""

    finding: KernelFault | None = None
    resolution: float | None = None
    coverage: float | None = None
    # The same share among only the kernels that Inductor generated.
    generated_coverage: float | None = None
    # Whether every graph was compared with what Dynamo captured.
    rewrites_checked: bool = False
    # Whether something was left out for a reason that might be a fault of the check itself.
    is_doubtful: bool = False
    # Whether the kernels are not called from Python, so that only `twins.py` can check them.
    needs_twin: bool = False
    is_a_twins: bool = False
    # Whether a kernel rightly put equal keys in another order than eager does.
    reordered_ties: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_nothing(cls, why: str) -> "KernelReport":
        """For a run whose kernels should have been checked, and were not."""
        return cls(None, None, 0.0, 0.0, notes=[f"the kernels were not checked, because {why}"])
