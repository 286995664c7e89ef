"""How long it takes to choose among thousands of cells, and how large their footprints are.

python -m benchmarks.selection_cost --baseline whole --diff change.diff

The baseline is that of `benchmarks.selection`. Its results are copied to six configurations.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy.choosing.past_runs import PastRuns, read_past_runs
from pytest_inductor_accuracy.core.configuration import AXES
from pytest_inductor_accuracy.core.plumbing.files import files_under
from pytest_inductor_accuracy.footprints.footprint import FOOTPRINTS
from pytest_inductor_accuracy.results.baseline import read_baseline
from pytest_inductor_accuracy.results.folder import new_file
from pytest_inductor_accuracy.results.saved import RESULTS

_CELLS = ("--suite=huggingface,timm,operators", "--scale=small", "--shape=all", "--wrapper=all")


def multiply_baseline(given: Path, folder: Path) -> int:
    baseline = read_baseline(given)
    past, lines = read_past_runs(baseline), []
    copies = PastRuns(shared=past.shared)
    for shape, wrapper in ((s, w) for s in AXES["shape"] for w in AXES["wrapper"]):
        for cell_id, footprint in past.footprints.items():
            record = baseline.records[cell_id]
            config = dataclasses.replace(record.cell.config, shape=shape, wrapper=wrapper)
            cell = dataclasses.replace(record.cell, config=config)
            lines.append(dataclasses.replace(record, cell=cell).to_json() + "\n")
            copies.footprints[cell.id] = msgspec.structs.replace(footprint, cell=cell.id)
    (folder / RESULTS).write_text("".join(lines))
    for name, content in copies.files_of(copies.footprints):
        new_file(folder, name).write_bytes(content)
    return len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--diff", type=Path, required=True)
    options = parser.parse_args()
    changed = f"--changed={options.diff}"
    with tempfile.TemporaryDirectory() as folder:
        count = multiply_baseline(options.baseline, Path(folder))
        size = sum(file.stat().st_size for file in files_under(Path(folder, FOOTPRINTS)))
        print(f"{count} footprints take {size / 1e6:.0f} MB.\n")
        print_header("options", "seconds for all of pytest --collect-only")
        for choice in ([], ["--budget=30m"], ["--budget=5h"], [changed], [changed, "--budget=30m"]):
            command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *_CELLS, *choice]
            started = time.monotonic()
            subprocess.run([*command, f"--baseline={folder}"], check=True, capture_output=True)
            print_row(" ".join(choice), f"{time.monotonic() - started:.1f}")


if __name__ == "__main__":
    main()
