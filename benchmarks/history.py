"""Wall time and peak memory of `inductor-accuracy history`, on nights made from one real run.

python -m benchmarks.history accuracy-results/2026-03-04-021700

That run must have passes and failures. It needs Linux, and 2 GB in the temporary folder.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from pytest_inductor_accuracy.core.plumbing.processes import python_command
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.results.folder import require_folders
from pytest_inductor_accuracy.results.saved import RESULTS, read_saved

# One cell in this many breaks for good on some night, and as many fail on one night in five.
_ONE_IN = 10


def write_nights(real: Sequence[Record], folder: Path, nights: int, cells: int) -> None:
    passes = [each.to_dict() for each in real if each.outcome == "passed"]
    failures = [each.to_dict() for each in real if each.result.status.blames_compiler]
    if not passes or not failures:
        sys.exit("that run must have passes and failures")
    draw = random.Random(0)

    def result_of(cell: int, night: int) -> dict[str, Any]:
        is_broken = cell % _ONE_IN == 0 and night > cell // _ONE_IN % nights
        is_unlucky = cell % _ONE_IN == 1 and draw.random() < 0.2
        choices = failures if is_broken or is_unlucky else passes
        names = {"suite": "timm", "model": f"net_{cell}", "config": passes[0]["config"]}
        return choices[cell // _ONE_IN % len(choices)] | names | {"repro": f"pytest -k net_{cell}"}

    for night in range(nights):
        started = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(days=night)
        platform = passes[0]["platform"] | {"torch_commit": f"{draw.getrandbits(160):040x}"}
        own = {"started": started.isoformat(), "platform": platform}
        (folder / str(night)).mkdir()
        with (folder / str(night) / RESULTS).open("w") as file:
            file.writelines(json.dumps(result_of(n, night) | own) + "\n" for n in range(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--nights", type=int, default=100)
    parser.add_argument("--cells", type=int, default=5000)
    options = parser.parse_args()
    real = read_saved(require_folders(options.results)).records
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_nights(real, folder, options.nights, options.cells)
        size = sum(file.stat().st_size for file in folder.rglob(RESULTS))
        started = time.monotonic()
        command = python_command("cli", "history", folder, f"--output={folder}")
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        seconds = time.monotonic() - started
        page = (folder / "history.html").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"{size / 1e9:.1f} GB of results, and a page of {page / 1e6:.1f} MB")
    print(f"{seconds:.0f} s, and {peak} MiB at the peak")


if __name__ == "__main__":
    main()
