"""What each protocol catches of faults injected into real models, and its false alarms.

python -m benchmarks.detection                  # all tables
python -m benchmarks.detection --only kernels   # faults in Inductor's own kernels and graphs
python -m benchmarks.detection --only kernels --emulate cuda    # in its Triton kernels
python -m benchmarks.detection --only constructs --held-aside   # the same in unusual models
python -m benchmarks.detection --only constructs --model early_exit --mode training
python -m benchmarks.detection --only faults --dtype float32 --model resnet50
"""

import argparse
import math
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import faults, kernel_detection
from benchmarks.constructs import held_aside, models
from benchmarks.constructs.construct import Construct
from benchmarks.faults import Fault, injector
from benchmarks.kernel_detection import Outcome, Unfinished
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.check.pipeline import prepare
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.child.cells import open_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, EMULATIONS, Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.suites import MODEL_SUITES
from pytest_inductor_accuracy.results.saved import read_records

MODELS = (
    *("resnet50", "squeezenet1_1", "alexnet"),
    *("tf_efficientnet_b0", "convnext_base", "nfnet_l0", "deit_tiny_patch16_224.fb_in1k"),
    *("BertForQuestionAnswering", "T5Small", "DistillGPT2", "ElectraForCausalLM"),
    "Qwen/Qwen3-0.6B",
)
LAYER_ERRORS = {"float32": 0.01, "amp_bf16": 0.25}
PROTOCOLS = ("strict", "upstream")
SEEDS = (1337, 1, 2)
# How many layers of each model get each fault.
FAULTS = {
    "inference": {faults.LAYER_OFF: 8, faults.WRONG_ELEMENT: 2, faults.WRONG_TAIL: 2},
    "training": {faults.ZEROED_GRADIENT: 3, faults.LOST_UPDATE: 3},
}


@dataclass(frozen=True)
class Trial:
    cell: Cell
    fault: Fault
    caught: bool
    margin: float | None


def inject_faults(cell: Cell) -> list[Trial]:
    """The eager and fp64 runs are made once, and every faulty run is compared with them."""
    trials = []
    with open_cell(Job(cell)) as subject:
        check = prepare(subject, SharedRuns())
        compiler = check.compiler()
        with compiler.active():
            if mismatches := check.compare(check.run_compiled(compiler)).mismatches:
                raise RuntimeError(f"{cell.id} fails with no fault: {mismatches[0].sentence}")
            for fault in list(choose_faults(cell)):
                with injector.injecting(fault):
                    run = check.run_compiled(compiler)
                found = check.compare(run)
                trials.append(Trial(cell, fault, bool(found.mismatches), found.margin))
    return trials


def choose_faults(cell: Cell) -> Iterator[Fault]:
    """The same layers for every protocol and dtype."""
    special = {faults.LOST_UPDATE: injector.batch_norms, faults.LAYER_OFF: injector.scalable_layers}
    for kind, count in FAULTS[cell.config.mode].items():
        layers = special.get(kind, injector.weighted_layers)
        chosen = random.Random(f"{cell.model} {kind}").sample(
            sorted(layers), min(count, len(layers))
        )
        yield from (Fault(kind, layer, LAYER_ERRORS[cell.config.dtype]) for layer in chosen)


def cells_of(options: argparse.Namespace, **config: Any) -> list[Cell]:
    sizes = {"shape": "dynamic", "scale": options.scale, "batch_size": options.batch_size}
    return [
        Cell(
            next(suite for suite in MODEL_SUITES if model in catalog.model_names(suite)),
            model,
            Configuration(mode=mode, **sizes, **config),
        )
        for model in options.model
        for mode in options.mode
    ]


def process_pool(jobs: int) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    ours = faults, kernel_detection, models
    context.set_forkserver_preload(
        [*(module.__name__ for module in ours), "timm", "transformers.modeling_utils"]
    )
    return ProcessPoolExecutor(jobs, context, max_tasks_per_child=1)


def measure_kernels(
    cells: Sequence[tuple[Job, Construct | None]], jobs: int
) -> list[Outcome | Unfinished]:
    """Each cell has a pool of its own, since a process that dies breaks its whole pool."""

    def measure(cell: tuple[Job, Construct | None]) -> Outcome | Unfinished:
        try:
            with process_pool(1) as pool:
                return pool.submit(kernel_detection.measure, *cell).result()
        except BrokenExecutor:
            return Unfinished(cell[0].cell, "its process died")

    with ThreadPoolExecutor(jobs) as threads:
        return list(threads.map(measure, cells))


def report_kernel_faults(options: argparse.Namespace) -> None:
    cells = [
        (Job(cell), None) for cell in cells_of(options, dtype="amp_bf16", emulate=options.emulate)
    ]
    kernel_detection.print_table(measure_kernels(cells, options.jobs))


def report_constructs(options: argparse.Namespace) -> None:
    sets = {"The constructs": models.CONSTRUCTS, "The constructs held aside": held_aside.CONSTRUCTS}
    for title, constructs in sets.items():
        cells = [
            (job, construct)
            for construct in constructs
            for job in construct.jobs()
            if construct.name in options.constructs and job.cell.config.mode in options.mode
        ]
        if cells:
            outcomes = measure_kernels(cells, options.jobs)
            print(f"{title}\n")
            kernel_detection.print_cells(outcomes)
            print()
            kernel_detection.print_table(outcomes)
            print()


def choose_models(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Divides the names after --model into constructs and built-in models."""
    usual, held = ([each.name for each in it.CONSTRUCTS] for it in (models, held_aside))
    named = options.model or [*MODELS, *usual]
    options.constructs = [name for name in named if name in usual + held]
    options.model = [name for name in named if name not in options.constructs]
    if options.only == "constructs" and named != [*MODELS, *usual] and options.model:
        parser.error(f"{options.model[0]} is not a construct. Choose from {', '.join(usual)}.")
    if options.only not in (None, "constructs") and not options.model:
        parser.error("those models need --only constructs")
    options.constructs += held if options.held_aside else []


def report_faults(options: argparse.Namespace) -> None:
    cells = [
        cell
        for dtype in options.dtype
        for protocol in options.protocol
        for cell in cells_of(options, dtype=dtype, backend=faults.BACKEND, protocol=protocol)
    ]
    trials: list[Trial] = []
    with process_pool(options.jobs) as pool:
        for cell, done in zip(cells, pool.map(inject_faults, cells), strict=True):
            trials += done
            print(f"{cell.id}: {sum(t.caught for t in done)} of {len(done)}", file=sys.stderr)
            for trial in done:
                if not trial.caught and trial.margin is not None:
                    missed = f"{trial.fault.kind} in {trial.fault.layer}"
                    print(f"  missed {missed}, at {trial.margin:.0%} of the limit", file=sys.stderr)
    columns = [(dtype, protocol) for dtype in options.dtype for protocol in options.protocol]
    print_header("fault", *(f"{dtype}, {protocol}" for dtype, protocol in columns))
    for kind in (*dict.fromkeys(trial.fault.kind for trial in trials), *options.mode, "all"):
        print_row(kind, *(score(trials, kind, *column) for column in columns))


def score(trials: Sequence[Trial], kind: str, dtype: str, protocol: str) -> str:
    caught = [
        trial.caught
        for trial in trials
        if kind in (trial.fault.kind, trial.cell.config.mode, "all")
        and (trial.cell.config.dtype, trial.cell.config.protocol) == (dtype, protocol)
    ]
    return f"{sum(caught)} of {len(caught)} ({sum(caught) / len(caught):.0%})"


def report_false_alarms(options: argparse.Namespace) -> None:
    records = [record for seed in options.seed for record in run_inductor(options, seed)]
    print_header(
        *("dtype", "mode", "runs", "false alarms", "other failures"),
        *("closest to the limit", "median resolution", "worst"),
    )
    for dtype in options.dtype:
        for mode in options.mode:
            group = [
                r.result
                for r in records
                if (r.cell.config.dtype, r.cell.config.mode) == (dtype, mode)
            ]
            counts = Counter(result.status for result in group)
            alarms = counts[Status.FAIL_ACCURACY]
            others = len(group) - alarms - counts[Status.PASS]
            closest = max(result.margin or 0 for result in group)
            blurs = [result.resolution for result in group if result.resolution] or [math.nan]
            figures = f"{closest:.0%}", f"{statistics.median(blurs):.2g}", f"{max(blurs):.2g}"
            print_row(dtype, mode, len(group), alarms, others, *figures)
    for record in records:
        if record.result.status is not Status.PASS:
            print(f"{record.result.status}: {record.result.reason}\n    {record.repro}")


def run_inductor(options: argparse.Namespace, seed: int) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", f"-n{options.jobs}"]
        command += [
            f"--{axis}={','.join(getattr(options, axis))}" for axis in ("model", "dtype", "mode")
        ]
        command += ["--shape=static", "--wrapper=default", f"--scale={options.scale}"]
        command += [f"--seed={seed}", f"--results-dir={folder}"]
        command += [f"--batch-size={options.batch_size}"] if options.batch_size else []
        subprocess.run(command, stdout=sys.stderr, check=False)
        return list(read_records(Path(folder)).values())


REPORTS = {
    "kernels": report_kernel_faults,
    "constructs": report_constructs,
    "faults": report_faults,
    "false-alarms": report_false_alarms,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=list(REPORTS))
    parser.add_argument("--model", nargs="+", help="built-in models, or constructs")
    parser.add_argument("--held-aside", action="store_true", help="add the constructs held aside")
    parser.add_argument(
        "--dtype", nargs="+", default=list(LAYER_ERRORS), choices=list(LAYER_ERRORS)
    )
    parser.add_argument("--mode", nargs="+", default=AXES["mode"], choices=AXES["mode"])
    parser.add_argument("--protocol", nargs="+", default=PROTOCOLS, choices=PROTOCOLS)
    parser.add_argument("--seed", nargs="+", default=SEEDS, type=int, help="for the false alarms")
    parser.add_argument("--scale", default="small", choices=("small", "full"))
    parser.add_argument("--emulate", choices=EMULATIONS, help="for --only kernels")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    if options.emulate and options.only != "kernels":
        parser.error("--emulate needs --only kernels")
    choose_models(parser, options)
    for name in [options.only] if options.only else REPORTS:
        if options.model or name == "constructs":
            REPORTS[name](options)
            print()


if __name__ == "__main__":
    main()
