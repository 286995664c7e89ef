"""All that a child process needs to know to run one cell."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_inductor_accuracy.matrix import Cell

DEFAULT_SEED = 1337


@dataclass(frozen=True)
class Job:
    cell: Cell
    seed: int = DEFAULT_SEED
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    torchbench_dir: str | None = None
    # Where a user's own model is defined, and the name that pytest imported that file by.
    file: str | None = None
    module: str | None = None
    # Whether it may reuse runs and graphs that another process made.
    reuse: bool = False
    # Set by the machine that runs the job.
    threads: int = 1
    card: int = 0
    # The folder of runs that cells share.
    shared_runs: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Job":
        return cls(**{**fields, "cell": Cell.from_dict(fields["cell"])})
