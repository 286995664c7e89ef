"""What --changed and --budget catch of faults in random lines of Inductor.

pytest -n 2 --suite huggingface,timm,operators --scale small --shape static --wrapper default \\
    --footprints --results-dir=whole
python -m benchmarks.selection --baseline whole --log runs.jsonl --harness DIR

Runs that are in the log are not made again. docs/reference/selection.md has the method.
"""

import argparse
import json
import multiprocessing.util
import random
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.line_faults import LineFault, Planter, draw_faults, with_switches
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy.choosing.chooser import CellChooser, Wishes, seconds_of
from pytest_inductor_accuracy.choosing.diff_file import read_diff
from pytest_inductor_accuracy.choosing.past_runs import PastRuns, read_past_runs
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.results.baseline import read_baseline

CHANGED, BUDGET = "--changed, with 2%", "--budget of 10%"
RANDOM, PRUNED, WHOLE = "a random 10%", "PyTorch's pruned lists", "the whole set"
_PRUNED_LISTS = {"huggingface": "huggingface_models_list.txt", "timm": "timm_models_list.txt"}
# Each fault is first tried alone on this many of the cells that --changed chooses for it.
_TRIED_ALONE = 3

_planter: Planter


def _start_worker(sources: Mapping[str, str], cell: Cell) -> None:
    global _planter
    _planter = Planter(sources)
    multiprocessing.util.Finalize(None, _planter.close, exitpriority=0)
    if (status := _planter.status_of(cell, (), 600)) != Status.PASS:
        raise RuntimeError(f"{cell.id} ends in {status} with every fault switched off")


def _status_of(cell: Cell, faults: Collection[int], timeout: float) -> str:
    return _planter.status_of(cell, faults, timeout)


@dataclass
class Planted:
    fault: LineFault
    # The cells that pass without it and run its line. No other can catch it.
    reaching: set[str]
    selections: Mapping[str, Sequence[str]]
    caught_by: dict[str, str]

    def is_caught_by(self, selection: str) -> bool:
        return not self.caught_by.keys().isdisjoint(self.selections[selection])

    def needs(self, cell: str) -> bool:
        return cell in self.reaching and any(
            cell in cells and not self.is_caught_by(name) for name, cells in self.selections.items()
        )


class Hunt:
    """Most slips do no harm. So those that nothing has caught yet are tried on a cell together."""

    def __init__(
        self,
        planted: Sequence[Planted],
        cells: Mapping[str, Cell],
        seconds: Mapping[str, float],
        pool: Executor,
        log: Path,
    ) -> None:
        self._planted, self._cells, self._seconds = planted, cells, seconds
        self._pool, self._log, self._lock = pool, log, threading.Lock()
        self._passed: set[tuple[int, str]] = set()
        numbers = {str(each.fault): number for number, each in enumerate(planted)}
        for line in log.read_text().splitlines() if log.exists() else ():
            cell, faults, status = json.loads(line)
            self._note(cell, [numbers[fault] for fault in faults], status)

    def try_alone(self, number: int) -> None:
        for cell in self._planted[number].selections[CHANGED][:_TRIED_ALONE]:
            if self._is_open(number, cell):
                self._try(cell, [number])

    def try_all(self, cell: str) -> None:
        numbers = [number for number in range(len(self._planted)) if self._is_open(number, cell)]
        harmful = [number for number in numbers if self._planted[number].caught_by]
        for group in (*([number] for number in harmful), sorted({*numbers} - {*harmful})):
            self._try(cell, group)

    def _is_open(self, number: int, cell: str) -> bool:
        return (number, cell) not in self._passed and self._planted[number].needs(cell)

    def _try(self, cell: str, numbers: Sequence[int]) -> None:
        """A failure counts for a fault only if it happens with that fault alone."""
        if not numbers:
            return
        timeout = 60 + 5 * self._seconds[cell]
        status = self._pool.submit(_status_of, self._cells[cell], numbers, timeout).result()
        with self._lock, self._log.open("a") as log:
            print(
                json.dumps([cell, [str(self._planted[n].fault) for n in numbers], status]), file=log
            )
            self._note(cell, numbers, status)
        if status != Status.PASS and len(numbers) > 1:
            self._try(cell, numbers[: len(numbers) // 2])
            self._try(cell, numbers[len(numbers) // 2 :])

    def _note(self, cell: str, numbers: Sequence[int], status: str) -> None:
        if status == Status.PASS:
            self._passed.update((number, cell) for number in numbers)
        elif len(numbers) == 1:
            self._planted[numbers[0]].caught_by[cell] = status


def blind_selections(
    cells: Mapping[str, Cell], past: PastRuns, options: argparse.Namespace
) -> dict[str, list[str]]:
    seconds = seconds_of(cells.values(), past.seconds)
    left = tenth = sum(seconds.values()) / 10
    shuffled, drawn = random.Random(options.seed).sample(list(cells), len(cells)), []
    for cell in shuffled:
        if seconds[cell] <= left:
            drawn.append(cell)
            left -= seconds[cell]
    selections = {
        BUDGET: list(CellChooser(list(cells.values()), Wishes(past, budget=tenth)).chosen),
        RANDOM: drawn,
    }
    if options.harness:
        listed = {
            (suite, line.replace(",", " ").split()[0])
            for suite, name in _PRUNED_LISTS.items()
            for line in (options.harness / name).read_text().strip().splitlines()
        }
        selections[PRUNED] = [id for id, c in cells.items() if (c.suite, c.model) in listed]
    return selections | {WHOLE: shuffled}


def plant(
    cells: Mapping[str, Cell], passing: Collection[str], past: PastRuns, options: argparse.Namespace
) -> tuple[list[Planted], Mapping[str, str]]:
    (version,) = {footprint.sources for footprint in past.footprints.values()}
    sources = past.sources(version)
    ran = {cell: past.footprints[cell].lines for cell in passing}
    at_start = [past.lines_at_start(n) for n in {f.at_start for f in past.footprints.values()}]

    def union(sets: Iterable[bytes], path: str) -> int:
        bits = 0
        for lines in sets:
            bits |= sources.in_file(lines, path)
        return bits

    # A fault in what runs on import would need a fork server of its own.
    paths = [path for path in sources.texts if path.startswith("_inductor/")]
    live = {p: bits for p in paths if (bits := union(ran.values(), p) & ~union(at_start, p))}
    blind, planted = blind_selections(cells, past, options), []
    budget = sum(seconds_of(cells.values(), past.seconds).values()) / 50
    for fault in draw_faults(sources.texts, live, options.faults, options.seed):
        with tempfile.TemporaryDirectory() as folder:
            (diff := Path(folder, "fault.diff")).write_text(fault.diff(sources.texts[fault.path]))
            chosen = CellChooser(list(cells.values()), Wishes(past, read_diff(diff), budget)).chosen
        mask = (1 << fault.lines.stop) - (1 << fault.lines.start)
        reaching = {c for c, lines in ran.items() if sources.in_file(lines, fault.path) & mask}
        planted.append(Planted(fault, reaching, {CHANGED: list(chosen), **blind}, {}))
    return planted, with_switches([each.fault for each in planted], sources.texts)


def print_tables(planted: Sequence[Planted], seconds: Mapping[str, float]) -> None:
    names, whole = list(planted[0].selections), sum(seconds.values())
    print_header("fault", "cells that run it", "first status", *names)
    for each in planted:
        marks = ("caught" if each.is_caught_by(name) else "" for name in names)
        status = next(iter(each.caught_by.values()), "")
        print_row(str(each.fault).replace("|", "\\|"), len(each.reaching), status, *marks)
    print(f"\nThe whole set has {len(seconds)} cells, and takes {whole / 60:.0f} min.\n")
    print_header("selection", "cells", "share of the time", f"caught of {len(planted)}")
    for name in names:
        chosen = [cell for each in planted for cell in each.selections[name]]
        share = sum(map(seconds.__getitem__, chosen)) / len(planted) / whole
        caught = sum(each.is_caught_by(name) for each in planted)
        print_row(name, round(len(chosen) / len(planted)), f"{share:.1%}", caught)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--baseline", type=Path, required=True, help="a run with --footprints")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--harness", type=Path, help="the folder of upstream's lists of models")
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    baseline = read_baseline(options.baseline)
    past, records = read_past_runs(baseline), dict(sorted(baseline.records.items()))
    past.failed_lately.clear()  # As if the baseline's own failures had been recorded as expected.
    cells = {id: record.cell for id, record in records.items() if record.result.status.recordable}
    passing = [cell for cell in cells if records[cell].result.status is Status.PASS]
    seconds = seconds_of(cells.values(), past.seconds)
    planted, sources = plant(cells, passing, past, options)
    shortest = cells[min(passing, key=seconds.__getitem__)]
    # A selection's cells come before the rest, so that the rest is run with few faults left.
    order = [cell for name in planted[0].selections for p in planted for cell in p.selections[name]]
    with (
        ProcessPoolExecutor(options.jobs, None, _start_worker, (sources, shortest)) as pool,
        ThreadPoolExecutor(options.jobs) as threads,
    ):
        pool.submit(int).result()  # It forks its workers now, while there is no other thread.
        hunt = Hunt(planted, cells, seconds, pool, options.log)
        list(threads.map(hunt.try_alone, range(len(planted))))
        list(threads.map(hunt.try_all, dict.fromkeys(order)))
    print_tables(planted, seconds)


if __name__ == "__main__":
    main()
