"""Cuts a failure down to a short script. The search can go on in a new process after a crash."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from ..check.check_options import CheckOptions
from ..check.narrowing.allowance import Allowance
from ..check.narrowing.search_for_snippet import Smallest, find_smallest
from ..check.narrowing.snippet import Snippet
from ..check.narrowing.symptoms import Examiner, Symptom
from ..core.failure import FailureKind
from ..core.plumbing.files import read_json, write_json
from ..core.plumbing.handoff import TRIALS
from ..core.result import Result, Status
from .script import CannotWrite
from .short_script import write_short_script


class Shrinker:
    """It makes the same trials in the same order each time, and stores how each one ended."""

    def __init__(
        self, options: CheckOptions, failure: Result, work: Path, allowance: Allowance
    ) -> None:
        self._options, self._work, self._allowance = options, work, allowance
        self._examiner = Examiner(options, failure)
        self._seeks_a_crash = failure.status is Status.CRASH
        self._outcomes = read_json(work / TRIALS) or []
        self._made = 0

    def shrink(
        self, candidates: Iterable[Snippet], on_progress: Callable[[Smallest], None]
    ) -> Smallest | None:
        """Each smaller snippet that can be written as a script replaces the last one."""

        def keep(smallest: Smallest) -> None:
            with contextlib.suppress(CannotWrite):
                write_short_script(self._work, smallest, self._options)
            on_progress(smallest)

        return find_smallest(candidates, self._examine, True, keep)

    def _examine(self, snippet: Snippet, before: Symptom | None) -> Symptom | None:
        if self._made == len(self._outcomes):
            self._allowance.spend()
            death = Symptom(FailureKind.SIGNAL, len(snippet.calls) - 1).to_dict()
            write_json(self._work / TRIALS, [*self._outcomes, self._seeks_a_crash and death])
            symptom = self._examiner.examine(snippet, before)
            self._outcomes.append(symptom and symptom.to_dict())
            write_json(self._work / TRIALS, self._outcomes)
        outcome, self._made = self._outcomes[self._made], self._made + 1
        return Symptom.from_dict(outcome) if outcome else None
