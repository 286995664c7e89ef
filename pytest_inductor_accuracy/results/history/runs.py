"""Tells which results folders make up each run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.plumbing.grouping import group_by
from ..folder import find_folders, moved_aside, require_folders
from ..run_plan import read_plan
from ..saved import RESULTS


@dataclass(frozen=True)
class Run:
    """`path` is the folder that it is named after."""

    path: Path
    folders: list[Path]


def find_runs(given: Sequence[Path]) -> list[Run]:
    """Each of several paths is one run. A single path is a folder of runs."""
    paths = list({path.resolve(): path for path in given}.values())
    within = _runs_within(paths[0]) if len(paths) == 1 else []
    return _join_shards(within or [Run(path, require_folders(path)) for path in paths])


def by_name(path: Path) -> list[list[str | int]]:
    """A key for sorting. Folders with the same name sort by their full paths."""
    whole = path.resolve()
    return [_natural(path.name or whole.name), _natural(str(whole))]


def _natural(text: str) -> list[str | int]:
    """Puts night-9 before night-10."""
    parts = re.split(r"([0-9]+)", text.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _runs_within(path: Path) -> list[Run]:
    if (path / RESULTS).is_file():
        # A job that always has the same --results-dir leaves its earlier runs inside that.
        return [Run(folder, [folder]) for folder in (*moved_aside(path), path)]
    # A link such as "latest" must not count as one more run.
    children = sorted(path.glob("*"), key=lambda child: not child.is_symlink())
    runs = {
        child.resolve(): Run(child, find_folders(child)) for child in children if child.is_dir()
    }
    return [run for run in runs.values() if run.folders]


def _join_shards(runs: Sequence[Run]) -> list[Run]:
    """The results folders of one parent are a single run if each is another shard of one job."""
    joined = []
    for parent, siblings in group_by(runs, lambda run: run.path.resolve().parent).items():
        plans = list(filter(None, (read_plan(run.path) for run in siblings)))
        jobs = {(plan.selection, plan.shards) for plan in plans}
        if len(jobs) == 1 and len({plan.shard for plan in plans}) == len(siblings) > 1:
            joined.append(Run(parent, [run.path for run in siblings]))
        else:
            joined += siblings
    return joined
