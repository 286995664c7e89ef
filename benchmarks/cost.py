"""Wall time, CPU time and peak memory of the same cells, checked in several ways.

python -m benchmarks.cost --harness ~/pytorch/benchmarks/dynamo
python -m benchmarks.cost --model BertForMaskedLM --dtype float32 --only baseline upstream

It needs Linux, and a machine that is otherwise idle.
"""

import argparse
import contextlib
import csv
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, AXIS_DEFAULTS, Configuration, multiply

MODELS = (
    *("BertForMaskedLM", "DistilBertForMaskedLM"),
    *("mobilenetv2_100", "deit_tiny_patch16_224.fb_in1k"),
)
# Ours, by pytest's options.
OURS = {
    "upstream": ["--protocol=upstream"],
    "strict": [],
    "small": ["--protocol=upstream", "--scale=small"],
    "one-core": ["--protocol=upstream"],
    "n8": ["--protocol=upstream"],
}
WAYS = ("baseline", "bare", *OURS)
RERUN_WARM = ("baseline", "upstream")

_SAMPLE_SECONDS = 0.5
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

Command = tuple[list[str], dict[str, str]]


@dataclass
class Cost:
    wall: float
    cpu: float
    memory: int


def commands(
    way: str, cells: Sequence[Cell], options: argparse.Namespace, folder: Path
) -> Iterator[Command]:
    """Each leaves its statuses in CSV files under `folder`, where it runs."""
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
        command = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", *OURS[way]]
        for axis in ("model", "dtype", "shape", "wrapper"):
            command.append(f"--{axis}={','.join(getattr(options, axis))}")
        yield [*command, "--suite=huggingface,timm"], {}


def harness(folder: Path, cell: Cell, output: Path) -> Command:
    config = cell.config
    script = folder.resolve() / ("timm_models.py" if cell.suite == "timm" else "huggingface.py")
    flags = ["--accuracy", "--inference", "--inductor", "--device=cpu", f"--only={cell.model}"]
    flags += ["--amp" if config.dtype == "amp_bf16" else "--float32"]
    flags += ["--dynamic-shapes", "--dynamic-batch-only"] * (config.shape == "dynamic")
    variables = {"TORCHINDUCTOR_CPP_WRAPPER": str(int(config.wrapper == "cpp"))}
    return [sys.executable, "-c", _HARNESS, str(script), *flags, f"--output={output}"], variables


def measure(run: Sequence[Command], folder: Path, caches: Path, cores: list[int]) -> Cost:
    """CPU time is what those cores spent, since killed and detached processes report none."""
    psutil.Process().cpu_affinity(cores)
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TMPDIR": str(caches),  # Precompiled headers go here.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    started, busy, peak = time.monotonic(), busy_seconds(cores), 0
    for command, variables in run:
        process = subprocess.Popen(
            command, cwd=folder, env=environment | variables, stdout=sys.stderr
        )
        while process.poll() is None:
            peak = max(peak, memory_of_descendants())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
    return Cost(time.monotonic() - started, busy_seconds(cores) - busy, peak)


def busy_seconds(cores: list[int]) -> float:
    times = psutil.cpu_times(percpu=True)
    return sum(times[core].user + times[core].nice + times[core].system for core in cores)


def memory_of_descendants() -> int:
    """A page that forked processes share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def statuses(folder: Path) -> str:
    counts: Counter[str] = Counter()
    for path in folder.rglob("*.csv"):
        with path.open(newline="", encoding="utf-8") as file:
            counts.update(row["accuracy"] for row in csv.DictReader(file) if "accuracy" in row)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"


def main() -> None:
    options = parse_options()
    axes = {**AXIS_DEFAULTS, **{a: getattr(options, a) for a in ("dtype", "shape", "wrapper")}}
    cells = [
        Cell("timm" if model in catalog.model_names("timm") else "huggingface", model, config)
        for model in options.model
        for config in multiply(axes, Configuration(protocol="upstream"))
    ]
    cores = psutil.Process().cpu_affinity()[: options.cores]
    print_header("way", "caches", "wall, s", "CPU, s", "peak memory, GiB", "statuses")
    for way in options.only:
        with tempfile.TemporaryDirectory() as caches:
            for state in ("cold", "warm") if way in RERUN_WARM and options.warm else ("cold",):
                with tempfile.TemporaryDirectory() as folder:
                    run = list(commands(way, cells, options, Path(folder)))
                    own = cores[:1] if way == "one-core" else cores
                    cost = measure(run, Path(folder), Path(caches), own)
                    figures = f"{cost.wall:.0f}", f"{cost.cpu:.0f}", f"{cost.memory / 2**30:.1f}"
                    print_row(way, state, *figures, statuses(Path(folder)))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--harness", type=Path, help="the folder of upstream's huggingface.py")
    parser.add_argument("--only", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--no-warm", dest="warm", action="store_false", help="skip the reruns")
    parser.add_argument("--model", nargs="+", default=MODELS)
    dtypes = ("float32", "amp_bf16")
    parser.add_argument("--dtype", nargs="+", default=dtypes, choices=dtypes)
    parser.add_argument("--shape", nargs="+", default=AXES["shape"], choices=AXES["shape"])
    wrappers = AXIS_DEFAULTS["wrapper"]
    parser.add_argument("--wrapper", nargs="+", default=wrappers, choices=wrappers)
    parser.add_argument("--cores", type=int, default=len(psutil.Process().cpu_affinity()))
    options = parser.parse_args()
    if options.harness and not (options.harness / "huggingface.py").is_file():
        parser.error(f"--harness: {options.harness} has no huggingface.py")
    return options


if __name__ == "__main__":
    main()
