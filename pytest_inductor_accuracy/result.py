"""What running a cell found."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A pass that uses more than this share of its limit is pointed out.
CLOSE_MARGIN = 0.8


class Status(enum.StrEnum):
    PASS = "pass"
    FAIL_ACCURACY = "fail_accuracy"
    FAIL_TO_RUN = "fail_to_run"
    NOT_COMPILED = "not_compiled"
    MODEL_FAIL_TO_LOAD = "model_fail_to_load"
    EAGER_1ST_RUN_FAIL = "eager_1st_run_fail"
    EAGER_2ND_RUN_FAIL = "eager_2nd_run_fail"
    EAGER_TWO_RUNS_DIFFER = "eager_two_runs_differ"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "OOM"
    INFRA_ERROR = "infra_error"
    SKIPPED = "skipped"

    @property
    def recordable(self) -> bool:
        """Whether it says something about the model or the compiler, rather than this machine."""
        return self not in (Status.INFRA_ERROR, Status.SKIPPED)


@dataclass
class Result:
    """A cell's verdict. docs/running.md describes each field."""

    status: Status
    reason: str = ""
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    margin: float | None = None
    counters: dict[str, int] = field(default_factory=dict)
    symbolic: bool | None = None
    reference: str | None = None
    source: str | None = None
    batch_size: int | None = None
    seconds: float = 0.0
    peak_memory: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Built-in types only, for JSON and for xdist's channel."""
        fields = dataclasses.asdict(self)
        fields["status"] = self.status.value
        for name in ("resolution", "margin"):
            if fields[name] is not None and not math.isfinite(fields[name]):
                fields[name] = str(fields[name])
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Result":
        known = {f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields}
        known["status"] = Status(known["status"])
        for name in ("resolution", "margin"):
            if known.get(name) is not None:
                known[name] = float(known[name])
        return cls(**known)


def is_poor_resolution(resolution: float, dtype: str) -> bool:
    """Whether an error as large as those of the detection benchmark could pass unseen."""
    return resolution > (0.01 if dtype == "float32" else 0.25)
