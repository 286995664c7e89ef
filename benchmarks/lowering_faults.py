"""What the operators, and the built-in models, catch of faults in Inductor's lowerings.

python -m benchmarks.lowering_faults --survey sites.jsonl

The survey runs each cell once, to learn which lowerings and printers it reaches. Cells that are
already in its file are not run again.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import lowering_sites
from benchmarks.detection import MODELS
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.check.pipeline import check_loaded
from pytest_inductor_accuracy.child.cells import options_for, shared_runs_for
from pytest_inductor_accuracy.compiler.fast_build import use_fast_build
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.suites import MODEL_SUITES
from pytest_inductor_accuracy.suites.loaders import load
from pytest_inductor_accuracy.suites.operators import preloading

# A fault counts as missed once this many of the cells that reach it have passed.
_MOST_CELLS = 6


@dataclass(frozen=True)
class Reach:
    status: Status
    sites: Sequence[str]
    # None if it comes from the survey's file, or if its process died.
    result: Result | None = None


def check_with(cell: Cell, faulty_site: str | None) -> Reach:
    use_fast_build(lambda: None)
    job, reached = Job(cell, threads=2), set[str]()
    fault = lowering_sites.planted(faulty_site) if faulty_site else contextlib.nullcontext()
    with lowering_sites.noting_sites(reached.add), fault:
        result = check_loaded(lambda: load(job), options_for(job), shared_runs_for(job))
    return Reach(result.status, sorted(reached), result)


def check_apart(cell: Cell, faulty_site: str | None = None) -> Reach:
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload([lowering_sites.__name__, preloading.__name__, "__main__"])
    try:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(check_with, cell, faulty_site).result()
    except BrokenExecutor:
        return Reach(Status.CRASH, [])


def small_cells(models: Sequence[str], modes: Sequence[str]) -> list[Cell]:
    suite_of = {name: suite for suite in MODEL_SUITES for name in catalog.model_names(suite)}
    return [Cell(suite_of[n], n, Configuration(m, scale="small")) for n in models for m in modes]


def survey(cells: Sequence[Cell], file: Path, jobs: int) -> dict[Cell, Reach]:
    """Only the cells that pass, since no other could show a fault."""
    lines = file.read_text().splitlines() if file.exists() else []
    known = {name: Reach(Status(status), sites) for name, status, sites in map(json.loads, lines)}
    missing = [cell for cell in cells if cell.id not in known]
    with ThreadPoolExecutor(jobs) as threads, file.open("a") as notes:
        for cell, reach in zip(missing, threads.map(check_apart, missing), strict=True):
            known[cell.id] = reach
            print(json.dumps([cell.id, reach.status, reach.sites]), file=notes, flush=True)
    return {cell: known[cell.id] for cell in cells if known[cell.id].status is Status.PASS}


def first_catch(site: str, reaches: Mapping[Cell, Reach]) -> str:
    """In words, or empty for a miss. The simplest cells come first."""
    reaching = [cell for cell, reach in reaches.items() if site in reach.sites]
    for cell in sorted(reaching, key=lambda cell: len(reaches[cell].sites))[:_MOST_CELLS]:
        if (status := check_apart(cell, site).status).blames_compiler:
            return f"{cell.model}, {cell.config.mode}: {status}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--survey", type=Path, required=True)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--faults-for-models", type=int, default=20, help="the first so many")
    parser.add_argument("--model", nargs="*", default=MODELS, help="built-in models")
    parser.add_argument("--operator", nargs="+", default=catalog.model_names("operators"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    cells = [
        *(Cell("operators", n, Configuration(m)) for n in options.operator for m in AXES["mode"]),
        *small_cells(options.model, AXES["mode"]),
    ]
    reaches = survey(cells, options.survey, options.jobs)
    of_operators = {cell: reach for cell, reach in reaches.items() if cell.has_samples}
    of_models = {cell: reach for cell, reach in reaches.items() if not cell.has_samples}
    live = sorted({site for reach in reaches.values() for site in reach.sites})
    drawn = random.Random(options.seed).sample(live, min(options.faults, len(live)))
    for_models = drawn[: options.faults_for_models]
    with ThreadPoolExecutor(options.jobs) as threads:
        by_operators = list(threads.map(first_catch, drawn, [of_operators] * len(drawn)))
        by_models = list(threads.map(first_catch, for_models, [of_models] * len(for_models)))
    print_header("site", "caught by the operator", "caught by the model")
    for index, site in enumerate(drawn):
        by_model = by_models[index] or "missed" if index < len(by_models) else "not tried"
        print_row(site, by_operators[index] or "missed", by_model)
    print(f"\nInductor has {len(lowering_sites.all_sites())} sites.\n")
    print_header("cells", "sites reached", "faults caught")
    for name, group, catches in (
        ("operators", of_operators, by_operators),
        ("models", of_models, by_models),
    ):
        reached = {site for reach in group.values() for site in reach.sites}
        print_row(name, len(reached), f"{sum(map(bool, catches))} of {len(catches)}")


if __name__ == "__main__":
    main()
