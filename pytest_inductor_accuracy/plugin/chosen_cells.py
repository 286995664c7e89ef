"""Applies --changed and --budget to a run's cells."""

import dataclasses
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ..choosing.choice_account import account_for
from ..choosing.chooser import CellChooser, Wishes
from ..choosing.diff_file import not_installed, read_diff
from ..choosing.past_runs import PastRuns, read_past_runs
from ..core.cell import Cell
from ..core.errors import InputError
from ..results.baseline import Baseline
from ..results.run_plan import Choice, read_plan
from .settings import Settings

_KEY_LENGTH = 12


class ChosenCells:
    """Only the controlling process reads files. Each process that collects makes the choice."""

    def __init__(self, wishes: Wishes, lacking: Sequence[str] = ()) -> None:
        self.wishes = wishes
        self._lacking = lacking
        self.choice: Choice | None = None

    @classmethod
    def from_files(
        cls, settings: Settings, baseline: Baseline | None, resumed: Path | None
    ) -> "ChosenCells":
        if settings.changed and not baseline:
            raise InputError("--changed needs --baseline, with results of a run with --footprints")
        diffs = read_diff(settings.changed) if settings.changed else None
        past = read_past_runs(baseline) if baseline else PastRuns()
        if settings.changed and not past.footprints:
            raise InputError(
                f"--changed: {settings.baseline} has no footprints; make it with --footprints"
            )
        wishes = Wishes(past, diffs, settings.budget)
        plan = read_plan(resumed) if resumed else None
        if plan and plan.choice and plan.choice.options == _key_of(wishes):
            wishes.earlier = plan.choice
        return cls(wishes, not_installed(diffs or ()))

    @classmethod
    def unpack(cls, packed: bytes) -> "ChosenCells":
        return cls(pickle.loads(packed))

    def pack(self) -> bytes:
        """For a worker. Unlike MessagePack, pickle takes a file name that is not UTF-8."""
        return pickle.dumps(self.wishes)

    def choose(self, cells: Sequence[Cell]) -> Choice:
        """A resumed run keeps its choice, even if the baseline has gained results meanwhile."""
        choice, ids = self.wishes.earlier, {cell.id for cell in cells}
        if not (choice and ids == {*choice.chosen, *choice.left_out}):
            choice = account_for(CellChooser(cells, self.wishes))
        self.accept(choice := dataclasses.replace(choice, options=_key_of(self.wishes)))
        return choice

    def accept(self, choice: Choice) -> None:
        title = "files whose change is NOT in the installed torch, and so is not checked"
        lacking = {title: list(self._lacking)} if self._lacking else {}
        self.choice = dataclasses.replace(choice, lists=choice.lists | lacking)

    def footprints_to_hand_on(self, shard: int, shards: int) -> Iterator[tuple[str, bytes]]:
        """Those of the cells that are left out, so that the next night needs only this one."""
        left_out = list(self.choice.left_out) if self.choice else []
        return self.wishes.past.files_of(left_out[shard - 1 :: shards])


def _key_of(wishes: Wishes) -> str:
    content = msgspec.msgpack.encode([wishes.diffs, wishes.budget])
    return hashlib.sha256(content).hexdigest()[:_KEY_LENGTH]
