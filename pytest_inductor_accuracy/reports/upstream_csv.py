"""Results in the form that upstream's check_accuracy.py and check_graph_breaks.py read."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pytest_inductor_accuracy.expectations import own_layout
from pytest_inductor_accuracy.expectations.table import as_spreadsheet_text
from pytest_inductor_accuracy.record import Record
from pytest_inductor_accuracy.result import Status

_COUNTERS = (
    *("calls_captured", "unique_graphs", "fallbacks_to_eager", "graph_breaks"),
    *("unique_graph_breaks", "autograd_captures", "autograd_compiles", "cudagraph_skips"),
)


def write_upstream_csvs(folder: Path, records: Sequence[Record]) -> None:
    """A file for each suite and configuration, since those scripts allow a model one row."""
    files: dict[Path, list[Record]] = defaultdict(list)
    for record in records:
        if record.result.status is not Status.SKIPPED:  # Upstream writes no row for these.
            files[own_layout.locate(folder, record.cell).path].append(record)
    for path, members in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(
                ["dev", "name", "batch_size", "accuracy", *_COUNTERS, "compilation_latency"]
            )
            writer.writerows(sorted(_row(record) for record in members))


def _row(record: Record) -> list[str]:
    result, counters = record.result, record.result.counters
    return [
        record.cell.config.device,
        as_spreadsheet_text(record.cell.model),
        str(result.batch_size or 0),
        result.status.value,
        *(str(counters.get(name, 0)) for name in _COUNTERS),
        str(counters.get("compile_milliseconds", 0) / 1000),
    ]
