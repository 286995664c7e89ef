"""What running a cell found."""

import dataclasses
import enum
import functools
from collections import Counter
from dataclasses import dataclass, field

from pytest_inductor_accuracy.core.plumbing.credentials import hide
from pytest_inductor_accuracy.core.plumbing.plain_data import PlainData
from pytest_inductor_accuracy.core.plumbing.text import clip
from pytest_inductor_accuracy.core.variation import Exploration, Variation

# A pass that uses more than this share of its limit is pointed out.
CLOSE_MARGIN = 0.8
# So is one in which a smaller share of the kernel calls was checked.
GOOD_COVERAGE = 0.95
# A reason starts with one of these if only the kernel check failed.
KERNEL, REWRITE = "kernel", "a rewrite"
# A reason starts with this if the error was raised by this package.
OWN_FAULT = "the check itself failed"
# In the reason for a failure that exploring found, this stands before the variation's words.
TRIGGER = "; trigger: "
# A note starts with one of these if a pass says less than it seems to. The reports list those.
CAUTIONS = ("weak: ", "mostly eager: ", "recompiled: ", "unproven: ")
WEAK, MOSTLY_EAGER, RECOMPILED, UNPROVEN = CAUTIONS
# A note starts with this if a failure did not come again when it was being confirmed.
FLAKY = "flaky: "
# These words are in a reason if only `--bitwise` failed.
OTHER_BITS = " has other bits "

# A model's error may hold a whole tensor or data file. These limits are in characters.
LINE_LIMIT = 1000
DETAIL_LIMIT = 64_000
_MOST_NOTES = 200
# The sizes of the faults that benchmarks/detection.py injects.
_POOR_RESOLUTION_IN_FLOAT32 = 0.01
_POOR_RESOLUTION_IN_HALF = 0.25


class Status(str, enum.Enum):
    PASS = "pass"
    FAIL_ACCURACY = "fail_accuracy"
    FAIL_TO_RUN = "fail_to_run"
    NOT_COMPILED = "not_compiled"
    UNCHECKED = "unchecked"
    MODEL_FAIL_TO_LOAD = "model_fail_to_load"
    EAGER_1ST_RUN_FAIL = "eager_1st_run_fail"
    EAGER_2ND_RUN_FAIL = "eager_2nd_run_fail"
    EAGER_TWO_RUNS_DIFFER = "eager_two_runs_differ"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "OOM"
    INFRA_ERROR = "infra_error"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value

    @property
    def recordable(self) -> bool:
        """Whether it is a verdict: it speaks of the model or the compiler, not of this machine."""
        return self not in (Status.INFRA_ERROR, Status.SKIPPED)

    @property
    def blames_compiler(self) -> bool:
        """Whether eager and the reference ran, or may have, and the compiled run went wrong."""
        compiled = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.NOT_COMPILED)
        return self in (*compiled, Status.CRASH, Status.TIMEOUT, Status.OOM)


@dataclass
class Diagnosis(PlainData):
    """What `--diagnose` found in its time. docs/triage.md describes each field."""

    stage: str | None = None
    layer: str | None = None
    # Empty for the whole model.
    submodule: str | None = None
    script: str | None = None
    script_fails: bool | None = None
    kernel_script: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GraphBreak(PlainData):
    """One reason for which Dynamo ended a graph at one source line."""

    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}" if self.file else ""
        return f"graph break{place}: {self.reason}"


@dataclass
class Result(PlainData):
    """What one run of a cell found. docs/running.md describes each field.

    The check makes it in the child. `Machine` adds the time, the memory and the sources, or makes
    the whole result if the child died. `Runner` adds the reruns and the diagnosis.
    """

    status: Status
    reason: str = ""
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    margin: float | None = None
    # The tensor that `margin` is of, with its call.
    worst_tensor: str | None = None
    error: float | None = None
    noise: float | None = None
    kernel_resolution: float | None = None
    kernel_coverage: float | None = None
    kernel: str | None = None
    # The generated code that has the wrong kernel. `Runner` moves it to a file, and names that.
    kernel_source: str = ""
    kernel_file: str | None = None
    counters: dict[str, int] = field(default_factory=dict)
    graph_break_reasons: list[GraphBreak] = field(default_factory=list)
    compiled_share: float | None = None
    compute_dtype: str | None = None
    symbolic: bool | None = None
    reference: str | None = None
    reused: list[str] = field(default_factory=list)
    fast_build: bool = False
    source: str | None = None
    batch_size: int | None = None
    seconds: float = 0.0
    peak_memory: int = 0
    reruns: list[Status] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    sources: dict[str, str] = field(default_factory=dict)
    exploration: Exploration | None = None
    # The variation that shows the failure, if the given calls do not.
    trigger: Variation | None = None

    @property
    def passes_end_to_end(self) -> bool:
        """For a `fail_accuracy`, whether only a kernel or a rewrite is wrong."""
        return self.status is Status.FAIL_ACCURACY and self.reason.startswith((KERNEL, REWRITE))

    @property
    def cautions(self) -> list[str]:
        return [note for note in self.notes if note.startswith(CAUTIONS)]

    @property
    def statuses_seen(self) -> list[Status]:
        """The verdicts of the first run and of its reruns, with a pass first."""
        return [s for s in Status if s.recordable and s in (self.status, *self.reruns)]

    @property
    def steadiness(self) -> str:
        """What `--confirm` found; empty without it."""
        if not self.reruns:
            return ""
        counts = Counter((self.status, *self.reruns))
        seen = ", ".join(
            f"{status} in {n} of {counts.total()} runs" for status, n in counts.items()
        )
        return f"{'flaky' if len(self.statuses_seen) > 1 else 'steady'}: {seen}"

    def triggered_by(self, variation: Variation) -> "Result":
        reason = (
            clip(self.reason, LINE_LIMIT // 2) + TRIGGER + clip(str(variation), LINE_LIMIT // 3)
        )
        return dataclasses.replace(self, reason=reason, trigger=variation)

    def without_credentials(self, known: frozenset[str]) -> "Result":
        """It gives itself back if it has none, which is quick."""
        notes = self.diagnosis.notes if self.diagnosis else []
        breaks = (each.reason for each in self.graph_break_reasons)
        texts = "\n".join([self.reason, self.detail, *self.notes, *notes, *breaks])
        if hide(texts, known) == texts:
            return self
        hidden = functools.partial(hide, known=known)
        return dataclasses.replace(
            self,
            reason=hidden(self.reason),
            detail=hidden(self.detail),
            notes=list(map(hidden, self.notes)),
            diagnosis=self.diagnosis
            and dataclasses.replace(self.diagnosis, notes=list(map(hidden, notes))),
            graph_break_reasons=[
                dataclasses.replace(each, reason=hidden(each.reason))
                for each in self.graph_break_reasons
            ],
        )

    def clipped(self) -> "Result":
        notes = [clip(note, LINE_LIMIT) for note in self.notes[:_MOST_NOTES]]
        if len(self.notes) > _MOST_NOTES:
            notes.append(f"and {len(self.notes) - _MOST_NOTES} more notes")
        reason, detail = clip(self.reason, LINE_LIMIT), clip(self.detail, DETAIL_LIMIT)
        breaks = self.graph_break_reasons[:_MOST_NOTES]
        return dataclasses.replace(
            self, reason=reason, detail=detail, notes=notes, graph_break_reasons=breaks
        )


def is_poor_resolution(resolution: float, dtype: str) -> bool:
    """Whether an error as large as those of the detection benchmark could pass unseen."""
    poor = _POOR_RESOLUTION_IN_FLOAT32 if dtype == "float32" else _POOR_RESOLUTION_IN_HALF
    return resolution > poor


def as_percent(coverage: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(100 * coverage)}%"
