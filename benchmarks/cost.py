"""Wall time, CPU time and peak memory of the same cells, checked in several ways.

python -m benchmarks.cost --preset quick --harness ~/pytorch/benchmarks/dynamo
python -m benchmarks.cost --preset small --earlier ~/another-checkout-of-this-project
python -m benchmarks.cost --model BertForMaskedLM --dtype float32 --only baseline upstream

It needs Linux, and an otherwise idle machine. docs/reference/cost.md says how to set up DIR.
"""

import argparse
import csv
import dataclasses
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import detection
from benchmarks.metering import Command, Cost, measure
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, AXIS_DEFAULTS, Configuration, multiply
from pytest_inductor_accuracy.core.suites import MODEL_SUITES
from pytest_inductor_accuracy.results.saved import read_records

_DEIT = "deit_tiny_patch16_224.fb_in1k"
MODELS = ("BertForMaskedLM", "DistilBertForMaskedLM", "mobilenetv2_100", _DEIT)
# The ways in which this plugin is run, and how each changes the cells from the upstream protocol's.
OURS: dict[str, dict[str, Any]] = {
    "upstream": {},
    "stock-build": {},
    "strict": {"protocol": "strict"},
    "small": {"scale": "small"},
    "strict-small": {"protocol": "strict", "scale": "small"},
    "emulated": {"protocol": "strict", "scale": "small", "emulate": "cuda"},
    "one-core": {},
    "n8": {},
}
WAYS = ("baseline", "bare", *OURS)
RERUN_WARM = ("baseline", "upstream")
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "model": ["ElectraForCausalLM", "DistilBertForMaskedLM", "ghostnet_100", _DEIT],
        "dtype": ["amp_bf16"],
        "only": ["baseline", "upstream"],
    },
    "small": {
        "model": [
            *("ElectraForCausalLM", "DistilBertForMaskedLM", "mobilenetv2_100", _DEIT),
            *("resnet18", "squeezenet1_1"),
        ],
        "dtype": ["float32"],
        "wrapper": ["default"],
        "only": ["strict-small"],
    },
    "emulation": {
        "model": list(detection.MODELS),
        "mode": AXES["mode"],
        "dtype": ["amp_bf16"],
        "shape": ["static"],
        "wrapper": ["default"],
        "only": ["strict-small", "emulated"],
    },
}

_RESULTS = "results"
# The way `bare` compares nothing, and says "ran".
_RAN_TO_THE_END = ("pass", "fail_accuracy", "ran")
# Runs one of the harness's scripts, offline: timm's weights stay random, and no other model's
# config is fetched.
_HARNESS = """
import os, runpy, sys
del sys.argv[0]
if "timm" in os.path.basename(sys.argv[0]):
    import timm.models._builder
    timm.models._builder.load_pretrained = lambda *args, **kwargs: None
else:
    import transformers
    transformers.AutoConfig.from_pretrained = lambda *args, **kwargs: None
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""

_SHARING_CORES = {"OMP_WAIT_POLICY": "passive", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def commands(
    way: str, cells: Sequence[Cell], options: argparse.Namespace, folder: Path
) -> Iterator[Command]:
    """Each leaves its statuses in `folder`, where it runs."""
    alone = [sys.executable, "-m", "benchmarks.unassisted"]
    if way == "bare":
        yield [*alone, "--bare", *(cell.id for cell in cells)], _SHARING_CORES
    elif way == "baseline":
        for cell in cells:
            if options.harness:
                yield harness(options.harness, cell, folder / "result.csv")
            else:
                yield [*alone, cell.id], {}
    else:
        workers = {"one-core": 0, "n8": 8}.get(way, options.cores if options.cores > 1 else 0)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            f"-n{workers}",
            f"--results-dir={_RESULTS}",
        ]
        command += ["--stock-build"] * (way == "stock-build")
        for cell in cells:
            command.append(
                Cell(cell.suite, cell.model, dataclasses.replace(cell.config, **OURS[way])).id
            )
        yield command, {}


def harness(folder: Path, cell: Cell, output: Path) -> Command:
    config = cell.config
    script = folder.resolve() / ("timm_models.py" if cell.suite == "timm" else "huggingface.py")
    flags = ["--accuracy", "--inference", "--inductor", "--device=cpu", f"--only={cell.model}"]
    flags += ["--amp" if config.dtype == "amp_bf16" else "--float32"]
    flags += ["--dynamic-shapes", "--dynamic-batch-only"] * (config.shape == "dynamic")
    variables = {"TORCHINDUCTOR_CPP_WRAPPER": str(int(config.wrapper == "cpp"))}
    return [sys.executable, "-c", _HARNESS, str(script), *flags, f"--output={output}"], variables


def statuses(folder: Path) -> Counter[str]:
    """From this plugin's results, whose CSV files repeat them, or else from the harness's CSVs."""
    counts = Counter[str](r.result.status.value for r in read_records(folder / _RESULTS).values())
    for path in folder.glob("*.csv"):
        with path.open(newline="", encoding="utf-8") as file:
            counts.update(row["accuracy"] for row in csv.DictReader(file) if "accuracy" in row)
    return counts


class Table:
    """Prints a row for each run, relative to the first run that had the same state of caches.

    There is no ratio unless both compiled and ran every cell, as a cell that ends early is cheap.
    """

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self._first: dict[str, Cost | None] = {}
        figures = "wall, s", "CPU, s", "peak memory, GiB", "speed-up", "share of CPU"
        print_header("way", "caches", *figures, "statuses")

    def add(self, way: str, state: str, cost: Cost, found: Counter[str]) -> None:
        is_whole = sum(found[status] for status in _RAN_TO_THE_END) == self._cells
        first = self._first.setdefault(state, cost if is_whole else None)
        figures = f"{cost.wall:.0f}", f"{cost.cpu:.0f}", f"{cost.memory / 2**30:.1f}"
        ratios = "none", "none"
        if first and is_whole:
            ratios = f"{first.wall / cost.wall:.2f}", f"{cost.cpu / first.cpu:.2f}"
        found = found + Counter({"without a status": self._cells - found.total()})
        print_row(way, state, *figures, *ratios, ", ".join(f"{n} {s}" for s, n in found.items()))


def run_way(
    way: str,
    checkout: Path | None,
    cells: Sequence[Cell],
    options: argparse.Namespace,
    table: Table,
) -> dict[str, int]:
    """Add the way's rows to the table. Return each cell's peak memory when cold, if known."""
    cores = options.usable_cores[: 1 if way == "one-core" else options.cores]
    elsewhere = {"PYTHONPATH": os.pathsep.join([str(checkout), *sys.path[1:]])} if checkout else {}
    peaks = {}
    with tempfile.TemporaryDirectory() as caches:
        for state in ("cold", "warm") if way in RERUN_WARM and options.warm else ("cold",):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                run = [(c, v | elsewhere) for c, v in commands(way, cells, options, folder)]
                cost = measure(run, folder, Path(caches), cores)
                table.add(f"{way}, earlier" if checkout else way, state, cost, statuses(folder))
                if state == "cold" and way in OURS:
                    records = read_records(folder / _RESULTS)
                    peaks = {key: record.result.peak_memory for key, record in records.items()}
    return peaks


def main() -> None:
    options = parse_options()
    axes = {axis: getattr(options, axis, usual) for axis, usual in AXIS_DEFAULTS.items()}
    cells = [
        Cell(options.suite_of[model], model, config)
        for model in options.model
        for config in multiply(axes, Configuration(protocol="upstream"))
    ]
    table = Table(len(cells))
    growth: dict[str, float] = {}
    peaks: dict[str, dict[str, int]] = {}
    for way in options.only:
        compared = options.earlier and way in OURS
        before = run_way(way, options.earlier.resolve(), cells, options, table) if compared else {}
        now = peaks[way] = run_way(way, None, cells, options, table)
        growth |= {key: now[key] / before[key] for key in now if before.get(key)}
    if growth:
        worst = max(growth, key=growth.__getitem__)
        print(
            f"\nA cell's peak memory is at most {growth[worst]:.2f} times the earlier one: {worst}"
        )
    if {"emulated", "strict-small"} <= peaks.keys():
        twins = peaks["strict-small"]
        ratios = {
            key: peak / twins[key.rpartition("-")[0]] for key, peak in peaks["emulated"].items()
        }
        worst = max(ratios, key=ratios.__getitem__)
        print(f"\nAn emulated cell peaks at most at {ratios[worst]:.2f} times its twin's: {worst}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--preset", choices=PRESETS, help="other defaults for the options below")
    parser.add_argument("--harness", type=Path, help="the folder of upstream's huggingface.py")
    parser.add_argument("--earlier", type=Path, help="a checkout of this project to run as well")
    usual_ways = [way for way in WAYS if way != "emulated"]
    parser.add_argument("--only", nargs="+", default=usual_ways, choices=WAYS)
    parser.add_argument("--no-warm", dest="warm", action="store_false", help="skip the reruns")
    parser.add_argument("--model", nargs="+", default=MODELS)
    dtypes = ("float32", "amp_bf16")
    parser.add_argument("--dtype", nargs="+", default=dtypes, choices=dtypes)
    parser.add_argument("--mode", nargs="+", default=AXIS_DEFAULTS["mode"], choices=AXES["mode"])
    parser.add_argument("--shape", nargs="+", default=AXES["shape"], choices=AXES["shape"])
    wrappers = AXIS_DEFAULTS["wrapper"]
    parser.add_argument("--wrapper", nargs="+", default=wrappers, choices=wrappers)
    usable = psutil.Process().cpu_affinity()
    parser.add_argument("--cores", type=int, default=len(usable))
    suite_of = {
        name: suite for suite in reversed(MODEL_SUITES) for name in catalog.model_names(suite)
    }
    parser.set_defaults(usable_cores=usable, suite_of=suite_of)
    parser.set_defaults(**PRESETS.get(parser.parse_args().preset, {}))
    options = parser.parse_args()
    if options.harness and not (options.harness / "huggingface.py").is_file():
        parser.error(f"--harness: {options.harness} has no huggingface.py")
    if options.earlier and not (options.earlier / "pytest_inductor_accuracy").is_dir():
        parser.error(f"--earlier: {options.earlier} is no checkout of this project")
    if "training" in options.mode and {"baseline", "bare"} & set(options.only):
        parser.error("--mode: the ways baseline and bare run only inference")
    for model in options.model:
        if model not in suite_of:
            parser.error(f"--model: no suite lists {model!r}")
        if options.harness and "baseline" in options.only and suite_of[model] == "torchbench":
            parser.error(f"--model: {model} is of TorchBench, which --harness does not cover")
    return options


if __name__ == "__main__":
    main()
