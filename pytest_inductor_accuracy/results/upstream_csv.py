"""The upstream harness's result files: written for its scripts to check, and read as a baseline."""

import contextlib
import csv
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, Configuration
from pytest_inductor_accuracy.core.devices import device_type
from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.suites import SUITES
from pytest_inductor_accuracy.expectations.expectation import parse_statuses
from pytest_inductor_accuracy.expectations.layouts import own as own_layout
from pytest_inductor_accuracy.expectations.table import NoHeader, Table, as_spreadsheet_text

_COUNTERS = (
    *("calls_captured", "unique_graphs", "fallbacks_to_eager", "graph_breaks"),
    *("unique_graph_breaks", "autograd_captures", "autograd_compiles", "cudagraph_skips"),
)
# Where one word holds another, the longer comes first.
_NAME_WORDS: dict[str, dict[str, object]] = {
    "aot_inductor": {"wrapper": "aoti"},
    **{name: {"backend": name} for name in ("aot_eager", "eager", "inductor")},
    **{suite: {"suite": suite} for suite in SUITES},
    **{value: {axis: value} for axis in ("mode", "dtype", "shape") for value in AXES[axis]},
    "cpp_wrapper": {"wrapper": "cpp"},
    "freezing": {"freezing": True},
    "max_autotune": {"max_autotune": True},
}


def write_upstream_csvs(folder: Path, records: Sequence[Record]) -> None:
    """A file for each suite and configuration, since those scripts allow a model one row."""
    files: dict[Path, list[Record]] = defaultdict(list)
    for record in records:
        if record.result.status is not Status.SKIPPED:  # Upstream writes no row for these.
            files[own_layout.locate(folder, record.cell).path].append(record)
    for path, members in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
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


@dataclass(frozen=True)
class UpstreamRow:
    label: str
    model: str
    # None if nothing was compared.
    status: str | None
    # What the row and its file's name say of the cell.
    facts: Mapping[str, object]

    def describes(self, cell: Cell) -> bool:
        known = {"suite": cell.suite, **dataclasses.asdict(cell.config)}
        return all(known[name] == value for name, value in self.facts.items())


def read_upstream_csvs(path: Path) -> list[UpstreamRow]:
    """From a file, or the files in a folder. A model's last row counts, as reruns append."""
    rows = {}
    files = [path] if path.is_file() else sorted(path.rglob("*.[cC][sS][vV]"))
    for file in files:
        try:
            table = Table.read(file, lambda columns: {"name", "accuracy"} <= set(columns))
        except NoHeader:
            if file == path:
                raise
            continue  # Such as the timings that the harness writes beside them.
        place = file.name if file == path else file.relative_to(path).as_posix()
        for line in table.rows:
            model, device = table.get(line, "name"), table.get(line, "dev").lower()
            if not model:
                raise table.error(line.number, "the row lacks a name")
            try:
                statuses = parse_statuses(table.get(line, "accuracy"))
            except InputError as error:
                raise table.error(line.number, str(error)) from None
            claims = not {Status.PASS, Status.FAIL_ACCURACY} <= statuses
            status = "|".join(sorted(statuses)) if claims else None
            label = f"{place}: {model}" + (f" on {device}" if device else "")
            rows[label] = UpstreamRow(label, model, status, _facts(file, device.partition(":")[0]))
    return list(rows.values())


def _facts(file: Path, device: str) -> dict[str, object]:
    facts: dict[str, object] = {"device": device} if device else {}
    with contextlib.suppress(InputError):  # As this plugin names them.
        return facts | dataclasses.asdict(Configuration.parse(file.stem))
    name = f"_{file.stem.lower().replace('-', '_')}_"
    for word, fact in _NAME_WORDS.items():
        if f"_{word}_" in name:
            name = name.replace(f"_{word}_", "_")
            facts = {**fact, **facts}
    if "_amp_" in name:
        facts["dtype"] = device_type(device).upstream_amp
    return facts
