"""What a baseline knows of each cell, as data that can be sent to xdist's workers."""

import functools
import zlib
from collections.abc import Collection, Iterator
from datetime import timedelta
from pathlib import Path

import msgspec

from ..core.errors import InputError
from ..core.record import FORMAT_VERSION
from ..footprints.compiler_sources import CompilerSources
from ..footprints.footprint import FOOTPRINTS, SHARED, SUFFIX, Footprint, footprint_path
from ..results.baseline import Baseline
from ..results.run_plan import RunPlan, read_plan

# A cell has failed lately if it did so within this time before the baseline's newest result.
LATELY = timedelta(days=7)


class PastRuns(msgspec.Struct, dict=True):
    """All by cell id, but for `shared`. Of several runs, the newest that knows a cell counts."""

    seconds: dict[str, float] = {}
    failed_lately: set[str] = set()
    # In how many runs in a row a cell was left out.
    waited: dict[str, int] = {}
    footprints: dict[str, Footprint] = {}
    # The files that the footprints refer to, by name, with those of the newest run first.
    shared: dict[str, bytes] = {}

    def __post_init__(self) -> None:
        self.sources = functools.cache(lambda name: CompilerSources.unpack(self.shared[name]))
        self.lines_at_start = functools.cache(lambda name: zlib.decompress(self.shared[name]))

    def files_of(self, cells: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """These cells' footprints, by their paths in a results folder."""
        footprints = [self.footprints[cell] for cell in cells if cell in self.footprints]
        for name in {name for each in footprints for name in (each.sources, each.at_start)}:
            yield f"{SHARED}/{name}", self.shared[name]
        for footprint in footprints:
            yield footprint_path(footprint.cell), footprint.pack()


def read_past_runs(baseline: Baseline) -> PastRuns:
    past, seen_files = PastRuns(), set[str]()
    for folder in reversed(baseline.folders):
        plan = read_plan(folder) or RunPlan([])
        past.waited = dict.fromkeys(plan.cells, 0) | plan.left_out | past.waited
        # The others were handed on from an earlier run, and may be of an older torch.
        own = {folder / footprint_path(cell) for cell in plan.cells}
        files = (folder / FOOTPRINTS).glob(f"*{SUFFIX}")
        for file in sorted(files, key=lambda file: (file not in own, file.name)):
            if file.name not in seen_files:
                seen_files.add(file.name)
                _add_footprint(past, file, folder)
    # A footprint's time is with no cached graph, as after a change to torch.
    past.seconds = known_seconds(baseline) | {c: f.seconds for c, f in past.footprints.items()}
    newest = max((r.started for r in baseline.records.values() if r.started), default=None)
    past.failed_lately = {
        cell
        for cell, when in baseline.last_failures.items()
        if not (when and newest) or newest - when <= LATELY
    }
    return past


def known_seconds(baseline: Baseline) -> dict[str, float]:
    return {
        cell: record.result.seconds
        for cell, record in baseline.records.items()
        if record.result.status.recordable and record.result.seconds
    }


def _add_footprint(past: PastRuns, file: Path, folder: Path) -> None:
    """A damaged file is an error. Ignoring it would select other cells than the other shards do."""
    read = file
    try:
        footprint = Footprint.unpack(file.read_bytes())
        if footprint.format_version > FORMAT_VERSION:
            raise ValueError("written by a newer pytest-inductor-accuracy")
        for name, path in zip(
            (footprint.sources, footprint.at_start), footprint.shared_paths, strict=True
        ):
            if name not in past.shared:
                read = folder / path
                past.shared[name] = read.read_bytes()
                zlib.decompress(past.shared[name])
        read = file
        if len(footprint.lines) != len(past.lines_at_start(footprint.at_start)):
            raise ValueError("it does not fit its sources")
    except (OSError, ValueError, msgspec.DecodeError, zlib.error) as error:
        raise InputError(f"--baseline: {read}: not a footprint that can be read: {error}") from None
    past.footprints[footprint.cell] = footprint
