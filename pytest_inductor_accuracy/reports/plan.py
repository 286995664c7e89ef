"""plan.json: what a run set out to check, so that a lost cell or shard is noticed."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.files import read_json, write_json
from pytest_inductor_accuracy.record import FORMAT_VERSION

PLAN = "plan.json"


@dataclass(frozen=True)
class Plan:
    cells: list[str]
    shard: int = 1
    shards: int = 1
    # The same for all the shards of one job.
    selection: str = ""

    def write(self, folder: Path) -> None:
        write_json(folder / PLAN, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})


def read_plan(folder: Path) -> Plan:
    try:
        fields = read_json(folder / PLAN) or {"cells": []}
        plan = Plan(
            **{f.name: fields[f.name] for f in dataclasses.fields(Plan) if f.name in fields}
        )
        return Plan(
            list(map(str, plan.cells)), int(plan.shard), int(plan.shards), str(plan.selection)
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{folder / PLAN}: not a plan that can be read: {error}") from None


def find_lost(plans: Iterable[Plan], finished: Collection[str]) -> list[str]:
    jobs: dict[tuple[str, int], set[int]] = defaultdict(set)
    planned: set[str] = set()
    for plan in plans:
        jobs[plan.selection, plan.shards].add(plan.shard)
        planned.update(plan.cells)
    shards = [
        f"all of shard {shard}/{count}"
        for (_, count), present in sorted(jobs.items())
        for shard in range(1, count + 1)
        if shard not in present
    ]
    return [*shards, *sorted(cell for cell in planned if cell not in finished)]
