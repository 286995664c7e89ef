"""`--bitwise`: further compiled runs, whose results must be equal bit for bit."""

import dataclasses
import uuid
from collections.abc import Iterator

from ..compiler import compiler_state, internals
from ..core.failure import Phase
from ..core.notes import Caution, CautionKind, Note
from ..core.result import Result, Status
from .compare.bits import first_different_bits
from .compare.comparison import Mismatch
from .compare.verdict import with_mismatches
from .phases import CheckEnded, phase
from .runs.call_planning import batch_size, with_batch
from .runs.eager import run_once
from .runs.observation import Leaf, LeafKind, Observation, Snapshot, leaves_of
from .strict import CompiledRun, StrictCheck
from .subject import Subject

# A smaller batch is grown to this, so that there are at least two smaller ones to compare with.
_LEAST_BATCH = 4


def compare_bits(check: StrictCheck, passed: Result) -> Result:
    """A failure keeps the counts of the pass, which rows may store."""
    runs = _BitwiseRuns(check)
    try:
        mismatch = next(filter(None, runs.comparisons()), None)
    except CheckEnded as ended:
        raised = ended.result
        notes = [*passed.notes, "the usual run passed; it was a run for --bitwise that raised"]
        noted = dataclasses.replace(passed, detail=raised.detail, notes=notes)
        return noted.failing(raised.status, raised.failure, raised.reason)
    result = dataclasses.replace(passed, notes=[*passed.notes, *runs.notes])
    if mismatch is None:
        return result
    mismatch = dataclasses.replace(mismatch, step_name=check.subject.step_name)
    return with_mismatches(result, [mismatch])


class _BitwiseRuns:
    """The cell's usual run cannot be reused here, since its kernels were watched or cached."""

    def __init__(self, check: StrictCheck) -> None:
        self._check = check
        self._subject = check.subject
        self.notes: list[Note] = []

    def comparisons(self) -> Iterator[Mismatch | None]:
        """Lazy, so that no further run is made after the first mismatch."""
        kinds = self._subject.config.bitwise
        if kinds != ("batch",):
            with compiler_state.empty_caches():
                key = uuid.uuid4().hex
                first = self._run(self._subject, key)
                warm = self._warm_run(key) if "warm" in kinds else None
            if "rerun" in kinds:
                with compiler_state.empty_caches():
                    again = self._run(self._subject)
                yield first_different_bits(
                    first.observation, again.observation, "rerun", "when compiled again"
                )
            if warm is not None:
                yield first_different_bits(first.observation, warm, "warm", "from a warm cache")
            if "eager" in kinds:
                yield first_different_bits(
                    *self._check.beside_eager(first), "eager", "than in eager"
                )
        if "batch" in kinds:
            with self._subject.device.batch_invariant_libraries():
                mismatch = self._across_batches()
            yield mismatch

    def _note_no_effect(self, text: str) -> None:
        self.notes.append(Caution(CautionKind.UNPROVEN, text))

    def _warm_run(self, key: str) -> Observation:
        compiler_state.forget_loaded_code()
        run = self._run(self._subject, key)
        if not compiler_state.inductors_count("fxgraph_cache_hit"):
            self._note_no_effect("the warm run found no graph in Inductor's cache")
        return run.observation

    def _across_batches(self) -> Mismatch | None:
        subject, given = self._subject, self._subject.calls[0]
        if not (batch := batch_size(given)):
            self._note_no_effect("no input has a batch dimension to vary")
            return None
        largest = max(batch, _LEAST_BATCH)
        inputs = with_batch(given, largest)
        whole = subject.with_calls([inputs])
        eager = run_once(whole)
        compiled = self._run(whole, by_row=True).observation if eager else []
        compared = False
        for size in (largest >> halvings for halvings in range(1, largest.bit_length())):
            part = subject.with_calls([with_batch(inputs, size)])
            in_eager = _same_rows(eager, run_once(part), largest, size)
            if not leaves_of(in_eager[0]):
                continue
            compared, where = True, f"in a batch of {size} than in one of {largest}"
            runs = _same_rows(compiled, self._run(part, by_row=True).observation, largest, size)
            if mismatch := first_different_bits(*runs, "batch", where):
                if first_different_bits(*in_eager, "batch", where):
                    self.notes.append("eager's bits also depend on the size of the batch")
                return mismatch
        if not compared:
            self._note_no_effect("no output has a row for each sample at two batch sizes")
        return None

    def _run(self, subject: Subject, key: str | None = None, by_row: bool = False) -> CompiledRun:
        """`by_row` asks Inductor to treat a row alike in any batch, if this torch can."""
        settings = dict(subject.options.inductor_config)
        if by_row and "batch_invariant" in internals.inductor_config_keys():
            settings.setdefault("batch_invariant", True)
        options = dataclasses.replace(
            subject.options, kernel_check=False, graph_cache_key=key, inductor_config=settings
        )
        check = dataclasses.replace(
            self._check, subject=dataclasses.replace(subject, options=options)
        )
        compiler = check.compiler()
        subject.device.release_memory()
        with phase(check.announce, Phase.BITWISE, Status.FAIL_TO_RUN), compiler.active():
            return check.run_compiled(compiler)


def _same_rows(
    whole: Observation, part: Observation, batch: int, rows: int
) -> tuple[Observation, Observation]:
    """Of the outputs that have a row for each sample, the rows that both runs have."""
    firsts: Observation = []
    seconds: Observation = []
    for large, small in zip(whole, part, strict=False):
        names = [
            name
            for name, leaf in large.leaves.items()
            if leaf.kind is LeafKind.OUTPUT
            and leaf.shape[:1] == (batch,)
            and name in small.leaves
            and small.leaves[name].shape == (rows, *leaf.shape[1:])
        ]
        for run, snapshot in ((firsts, large), (seconds, small)):
            leaves = {name: _first_rows(snapshot.leaves[name], rows) for name in names}
            run.append(Snapshot(leaves, frozenset()))
    return firsts, seconds


def _first_rows(leaf: Leaf, rows: int) -> Leaf:
    numbers = leaf.value[:rows].flatten()
    return Leaf(leaf.kind, str(numbers.dtype), numbers, (rows, *leaf.shape[1:]))
