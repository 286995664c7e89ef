"""plan.json: what a run set out to check, so that a lost cell or shard is noticed."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from ..core.errors import InputError
from ..core.plumbing.files import write_json
from ..core.plumbing.plain_data import PlainData
from ..core.record import FORMAT_VERSION, Moment

PLAN = "plan.json"
MOST_SHARDS = 10_000


@dataclass(frozen=True)
class Choice(PlainData):
    """What --changed or --budget chose for a whole job, before it was cut into shards."""

    # The most telling cell comes first.
    chosen: list[str]
    # For each other cell, in how many runs in a row it has been left out.
    left_out: dict[str, int]
    # For the reports: sentences, and lists under their titles.
    summary: list[str] = field(default_factory=list)
    lists: dict[str, list[str]] = field(default_factory=dict)
    # Why the run cannot pass, if it cannot.
    problem: str = ""
    # A hash of the diff and the budget.
    options: str = ""


@dataclass(frozen=True)
class RunPlan(PlainData):
    """The ids of the cells that a run means to check, and which shard of its job the run is."""

    cells: list[str]
    shard: int = 1
    shards: Annotated[int, msgspec.Meta(ge=1, le=MOST_SHARDS)] = 1
    # A hash of the options that select cells. It tells which shards belong to the same job.
    selection: str = ""
    # Further shards of that job, which --resume ran into the same folder.
    other_shards: list[int] = field(default_factory=list)
    # It dates a run that was lost before its first result.
    started: Moment | None = None
    choice: Choice | None = None

    @property
    def left_out(self) -> dict[str, int]:
        """Without the cells that a resumed run has added since."""
        planned = set(self.cells)
        left_out = self.choice.left_out if self.choice else {}
        return {cell: runs for cell, runs in left_out.items() if cell not in planned}

    def write(self, folder: Path) -> None:
        write_json(folder / PLAN, {"format_version": FORMAT_VERSION, **self.to_dict()})

    def continued_by(self, later: "RunPlan") -> "RunPlan":
        """Merge in a resumed run's plan. Cells that it no longer selects still need a result."""
        same_job = (self.selection, self.shards) == (later.selection, later.shards)
        shards = {*self.other_shards, *([later.shard] if same_job else [])}
        return dataclasses.replace(
            self,
            cells=list(dict.fromkeys([*self.cells, *later.cells])),
            other_shards=sorted(shards - {self.shard}),
            choice=later.choice or self.choice,
        )


def read_plan(folder: Path) -> RunPlan | None:
    try:
        return RunPlan.from_dict(json.loads((folder / PLAN).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{folder / PLAN}: not a plan that can be read: {error}") from None


def find_lost(plans: Iterable[RunPlan], finished: Collection[str]) -> list[str]:
    jobs: dict[tuple[str, int], set[int]] = defaultdict(set)
    planned: set[str] = set()
    for plan in plans:
        jobs[plan.selection, plan.shards].update([plan.shard, *plan.other_shards])
        planned.update(plan.cells)
    shards = [
        f"all of shard {shard}/{count}"
        for (_, count), present in sorted(jobs.items())
        for shard in range(1, count + 1)
        if shard not in present
    ]
    return [*shards, *sorted(cell for cell in planned if cell not in finished)]
