"""Decides how cells share a GPU. They can, because most of a cell's time is spent compiling."""

import re

from ..catalog.estimates import estimate_card_memory
from ..core.device_types import device_type
from ..core.job import Job
from ..core.result import Result, Status
from .admission import Ticket

RAN_ALONE = "it failed or ran out of memory while it shared the GPU, so it was rerun alone"

# The settings with which Inductor chooses kernels by timing them.
_TUNING = re.compile(r"max_autotune|coordinate_descent|benchmark_(fusion|combo)")
# NVIDIA's libraries raise these when they find no memory to start with.
_CANNOT_START = re.compile(r"_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)")


def share_for(job: Job, free_memory: int | None) -> float:
    """The fraction of a GPU that the cell needs. With 1, it has the GPU to itself."""
    config = job.cell.config
    settings = {**job.inductor_config, **job.torch_config}
    # Another cell's kernels would distort the autotuner's timings.
    tunes = config.max_autotune or any(on and _TUNING.search(key) for key, on in settings.items())
    if tunes or not free_memory or not device_type(config.device).shares_cards:
        return 1.0
    return min(1.0, estimate_card_memory(job.cell) / free_memory)


def most_at_once(ticket: Ticket) -> int | None:
    """How many such cells fit on the GPUs at once. None for a cell that runs on the CPU."""
    is_on_card = device_type(ticket.device).is_accelerator
    return ticket.cards * int(1 / ticket.share) if is_on_card else None


def may_be_due_to_sharing(result: Result) -> bool:
    """An `infra_error` counts, as a GPU in exclusive mode refuses all processes but one."""
    suspect = result.status in (Status.OOM, Status.INFRA_ERROR)
    return suspect or _CANNOT_START.search(result.error_text) is not None
