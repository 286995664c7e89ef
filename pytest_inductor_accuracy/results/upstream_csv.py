"""Writes results in the upstream harness's CSV format, and reads such files as a baseline."""

import contextlib
import csv
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.cell import Cell
from ..core.configuration import AXES, Configuration
from ..core.device_types import device_type
from ..core.errors import InputError
from ..core.record import Record
from ..core.result import Status
from ..core.suites import SUITES
from ..expectations.expectation import parse_statuses
from ..expectations.layouts import own as own_layout
from ..expectations.table import NoHeader, Table, as_spreadsheet_text

UPSTREAM_FOLDER, XPU_OPS_FOLDER = "upstream-csv", "xpu-ops-csv"

_COUNTERS = (
    *("calls_captured", "unique_graphs", "fallbacks_to_eager", "graph_breaks"),
    *("unique_graph_breaks", "autograd_captures", "autograd_compiles", "cudagraph_skips"),
)
# What each word in a CSV's file name says about its cells. A word that contains another (aot_eager
# and eager) must come first, because words are removed from the name as they match.
_NAME_WORDS: dict[str, dict[str, object]] = {
    "aot_inductor": {"wrapper": "aoti"},
    **{name: {"backend": name} for name in ("aot_eager", "eager", "inductor")},
    **{suite: {"suite": suite} for suite in SUITES},
    **{value: {axis: value} for axis in ("mode", "dtype", "shape") for value in AXES[axis]},
    "cpp_wrapper": {"wrapper": "cpp"},
    "freezing": {"freezing": True},
    "max_autotune": {"max_autotune": True},
}


def write_upstream_csvs(results: Path, records: Sequence[Record]) -> None:
    """One file per suite and configuration, as upstream's scripts expect one row per model."""
    files: dict[Path, list[Record]] = defaultdict(list)
    for record in records:
        if record.result.status is not Status.SKIPPED:  # Upstream writes no row for these.
            files[own_layout.locate(results / UPSTREAM_FOLDER, record.cell).path].append(record)
            if record.cell.built_in and not record.cell.config.emulate:
                files[results / XPU_OPS_FOLDER / _xpu_ops_path(record.cell)].append(record)
    for path, members in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(
                ["dev", "name", "batch_size", "accuracy", *_COUNTERS, "compilation_latency"]
            )
            writer.writerows(sorted(_row(record) for record in members))


def _xpu_ops_path(cell: Cell) -> Path:
    """torch-xpu-ops' scripts parse the file's name, so the other settings go in the folder's."""
    config, suite = cell.config, SUITES[cell.suite].upstream_name or cell.suite
    _, _, shape, wrapper, _, *variants = config.name.split("-")
    name = f"inductor_{suite}_{config.dtype}_{config.mode}_{config.device}_accuracy.csv"
    return Path("-".join([shape, wrapper, *variants]), name)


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
    # None if upstream compared nothing, as with pass_due_to_skip.
    status: str | None
    # The suite and configuration values that the row or its file name gives, such as the dtype.
    facts: Mapping[str, object]

    def describes(self, cell: Cell) -> bool:
        known = {"suite": cell.suite, **vars(cell.config)}
        # Only a file that says so is about emulated cells.
        return all(known[name] == value for name, value in {"emulate": None, **self.facts}.items())


def read_upstream_csvs(path: Path) -> list[UpstreamRow]:
    """Read a file or a folder. A model's last row wins, because upstream appends on a rerun."""
    rows = {}
    files = [path] if path.is_file() else sorted(path.rglob("*.[cC][sS][vV]"))
    for file in files:
        try:
            table = Table.read(file, lambda columns: {"name", "accuracy"} <= set(columns))
        except NoHeader:
            if file == path:
                raise
            continue  # The harness also writes other CSV files, such as timings.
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
    # The files that this plugin writes are named after their configuration.
    with contextlib.suppress(InputError):
        return facts | dataclasses.asdict(Configuration.parse(file.stem))
    name = f"_{file.stem.lower().replace('-', '_')}_"
    for word, fact in _NAME_WORDS.items():
        if f"_{word}_" in name:
            name = name.replace(f"_{word}_", "_")
            facts = {**fact, **facts}
    if "_amp_" in name:
        facts["dtype"] = device_type(device).upstream_amp
    return facts
