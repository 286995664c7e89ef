"""What running a cell found."""

import dataclasses
import enum
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from .failure import Failure
from .notes import Caution, Note, reworded
from .operator_samples import SampleAccount
from .plumbing.credentials import hide
from .plumbing.plain_data import PlainData
from .plumbing.text import clip
from .variation import Exploration, Variation

# A result has this among its counters if it is of a package that the check did not build.
PREBUILT = "prebuilt_package"
# Among a result's counters: how many graphs the compiler took from a cache.
CACHE_HITS = "cached_graphs"
CURE = "gone with"
# The cure of a failure that a stale entry in a cache has caused.
STALE_CACHE = "empty caches: an entry in the compiler's caches is stale"

# A model's error may hold a whole tensor or data file. These limits are in characters.
LINE_LIMIT = 1000
DETAIL_LIMIT = 64_000
_MOST_NOTES = 200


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
    def is_failure(self) -> bool:
        return self.recordable and self is not Status.PASS

    @property
    def blames_compiler(self) -> bool:
        """Whether eager and the reference ran, or may have, and the compiled run went wrong."""
        compiled = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.NOT_COMPILED)
        return self in (*compiled, Status.CRASH, Status.TIMEOUT, Status.OOM)


@dataclass
class Diagnosis(PlainData):
    """What `--diagnose` found in its time. docs/reference/results.md describes each field."""

    stage: str | None = None
    layer: str | None = None
    # Empty for the whole model.
    submodule: str | None = None
    script: str | None = None
    script_fails: bool | None = None
    kernel_script: str | None = None
    notes: list[str] = field(default_factory=list)
    # Those of the smallest graph that fails, if they are few.
    operator: str | None = None
    cure: str | None = None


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
    """What one run of a cell found. docs/reference/results.md describes each field."""

    status: Status
    reason: str = ""
    detail: str = ""
    failure: Failure | None = None
    notes: list[Note] = field(default_factory=list)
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
    # What the failure goes away with: Python that changes a setting, or `STALE_CACHE`.
    cure: str | None = None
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
    samples: SampleAccount | None = None

    def __post_init__(self) -> None:
        # Such a result would have no cause, and so any row of its status would excuse it.
        if self.reason and self.status.is_failure and self.failure is None:
            raise ValueError(f"a {self.status} must say as data what failed")

    @property
    def passes_end_to_end(self) -> bool:
        """For a `fail_accuracy`, whether only a kernel or a rewrite is wrong."""
        return self.failure is not None and self.failure.kind is self.failure.kernel_fault

    @property
    def error_text(self) -> str:
        """The first line of what the model or the compiler raised, if that is the failure."""
        return self.failure.facts.get("error", "") if self.failure else ""

    @property
    def leads(self) -> list[tuple[str, str]]:
        """What stands before the evidence: the wrong operator and the cure, each with a label."""
        facts = [("operator", self.failure and self.failure.operator), (CURE, self.cure)]
        return [(name, value) for name, value in facts if value]

    @property
    def cautions(self) -> list[Caution]:
        return [note for note in self.notes if isinstance(note, Caution)]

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
        reason, trigger = clip(self.reason, LINE_LIMIT // 2), clip(str(variation), LINE_LIMIT // 3)
        return dataclasses.replace(self, reason=f"{reason}; trigger: {trigger}", trigger=variation)

    def failing(self, status: Status, failure: Failure | None, reason: str) -> "Result":
        return dataclasses.replace(self, status=status, failure=failure, reason=reason)

    def with_what_was_diagnosed(self) -> "Result":
        """An operator that the check has named stays, so that its cells stay in one cause."""
        if not (self.diagnosis and self.failure):
            return self
        cure, operator = self.cure or self.diagnosis.cure, self.failure.operator
        operator = None if cure == STALE_CACHE else operator or self.diagnosis.operator
        failure = dataclasses.replace(self.failure, operator=operator)
        return dataclasses.replace(self, failure=failure, cure=cure)

    def without_credentials(self, known: frozenset[str]) -> "Result":
        """A result without any is returned as it is, which is quick."""
        notes = [*self.notes, *(self.diagnosis.notes if self.diagnosis else [])]
        facts = [self.failure.tensor, *self.failure.facts.values()] if self.failure else []
        others = map(str, [*notes, *self.graph_break_reasons, *facts])
        texts = "\n".join([self.reason, self.detail, *others])
        if hide(texts, known) == texts:
            return self
        return self._edited(functools.partial(hide, known=known), hide(self.detail, known))

    def clipped(self) -> "Result":
        more = len(self.notes) - _MOST_NOTES
        notes = self.notes[:_MOST_NOTES] + [f"and {more} more notes"] * (more > 0)
        breaks = self.graph_break_reasons[:_MOST_NOTES]
        fewer = dataclasses.replace(self, notes=notes, graph_break_reasons=breaks)
        return fewer._edited(lambda line: clip(line, LINE_LIMIT), clip(self.detail, DETAIL_LIMIT))

    def _edited(self, edit: Callable[[str], str], detail: str) -> "Result":
        """Passes each line of text that may come from a model through `edit`."""
        replace, failure, diagnosis = dataclasses.replace, self.failure, self.diagnosis
        if failure:
            facts = {name: edit(fact) for name, fact in failure.facts.items()}
            failure = replace(failure, tensor=failure.tensor and edit(failure.tensor), facts=facts)
        breaks = [replace(each, reason=edit(each.reason)) for each in self.graph_break_reasons]
        return replace(
            self,
            reason=edit(self.reason),
            detail=detail,
            failure=failure,
            notes=[reworded(note, edit) for note in self.notes],
            diagnosis=diagnosis and replace(diagnosis, notes=list(map(edit, diagnosis.notes))),
            graph_break_reasons=breaks,
        )


def as_percent(coverage: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(100 * coverage)}%"
