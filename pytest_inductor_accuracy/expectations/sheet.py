"""One expected file. Reading it validates every row, even of models that are not being run."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..core.configuration import AXES
from ..core.errors import InputError, suggest
from .expectation import (
    CAUSE_COLUMN,
    COUNTER_COLUMNS,
    Expectation,
    parse_causes,
    parse_count,
    parse_statuses,
)
from .table import Line, Table

_STATUS_COLUMNS = ("accuracy", *AXES["dtype"])


@dataclass(frozen=True)
class Place:
    """Where a cell's row is, or would go."""

    path: Path
    column: str = "accuracy"
    # Whether the file's counts, such as graph breaks, are comparable with this cell's.
    counts_apply: bool = True
    own_layout: bool = True


class Sheet:
    """The rows of one expected file, by model name. `Table` deals with the CSV syntax."""

    def __init__(self, place: Place) -> None:
        """A file that does not exist reads as an empty one."""
        if place.path.exists():
            self.table = Table.read(place.path, _is_header)
        else:
            counts = COUNTER_COLUMNS if place.own_layout else ("graph_breaks",)
            columns = ("accuracy", *counts) if place.column == "accuracy" else AXES["dtype"]
            self.table = Table(place.path, f"name,{','.join(columns)}\n".encode(), _is_header)
        self._rows: dict[str, list[Line]] = defaultdict(list)
        self._names_by_lower_case: dict[str, str] = {}
        self._check_layout(place)
        for row in self.table.rows:
            self._index(row)

    def rows(self, model: str, any_case: bool) -> list[Line]:
        if any_case and model not in self._rows:
            model = self._names_by_lower_case.get(model.lower(), model)
        return self._rows.get(model, [])

    def add(self, values: dict[str, str], blank_lines: int) -> None:
        self._rows[values["name"]].append(self.table.add(values, blank_lines))

    def expectation(self, row: Line, column: str) -> Expectation | None:
        table = self.table
        text = table.get(row, column)
        if not text and column != "accuracy":
            return None
        try:
            counts = {name: table.get(row, name) for name in COUNTER_COLUMNS}
            # A status of 0 is valid when a spreadsheet has shortened upstream's 0.0000, and then
            # every count is filled in. Otherwise the status was left out and a count took its
            # place.
            given = [count for name, count in counts.items() if name in table.columns]
            if text == "0" and not (given and all(given)):
                raise InputError(
                    "the row lacks a status: its column has 0, which looks like a count"
                )
            return Expectation(
                text,
                parse_statuses(text),
                f"{table.path}:{row.number}",
                {name: parse_count(name, count) for name, count in counts.items() if count},
                table.get(row, "reason"),
                causes=parse_causes(table.get(row, CAUSE_COLUMN)),
            )
        except InputError as error:
            raise table.error(row.number, str(error)) from None

    def _check_layout(self, place: Place) -> None:
        table = self.table
        header = len(table.titles) + 1
        if place.column == "accuracy" and "accuracy" not in table.columns:
            raise table.error(header, "there is no column called accuracy")
        for column in set(table.columns) - {"", *COUNTER_COLUMNS}:
            if suggest(column, [name for name in COUNTER_COLUMNS if name not in table.columns]):
                hint = suggest(column, COUNTER_COLUMNS)
                raise table.error(header, f"unknown column {column!r}.{hint}")
        for title in table.titles:
            if not title.text.lstrip().startswith("#") and _holds_status(title.text):
                raise table.error(title.number, "this row is above the header line")

    def _index(self, row: Line) -> None:
        table = self.table
        name = table.get(row, "name")
        if not name:
            raise table.error(row.number, "the row has no model name")
        if table.encoding == "cp1252" and _is_misread_utf8(name):
            raise table.error(
                row.number, "this name is in UTF-8, but another byte of the file is not"
            )
        if not name.isprintable():
            raise table.error(row.number, f"the name {name!r} holds a control character")
        columns = [column for column in _STATUS_COLUMNS if column in table.columns]
        for column in columns:
            self.expectation(row, column)
        for earlier in self._rows[name]:
            compared = (*columns, *COUNTER_COLUMNS, CAUSE_COLUMN)
            if any(table.get(earlier, c).lower() != table.get(row, c).lower() for c in compared):
                raise table.error(row.number, f"{name} has another row, on line {earlier.number}")
        self._rows[name].append(row)
        self._names_by_lower_case.setdefault(name.lower(), name)


def _is_header(columns: list[str]) -> bool:
    return "name" in columns and any(column in columns for column in _STATUS_COLUMNS)


def _is_misread_utf8(name: str) -> bool:
    """Whether a UTF-8 name was decoded as Windows-1252, so that it would match no model."""
    return not name.encode("cp1252").decode(errors="ignore").isascii()


def _holds_status(text: str) -> bool:
    try:
        second = text.replace(";", ",").replace("\t", ",").split(",")[1]
        return bool(parse_statuses(second.strip().strip('"')))
    except (IndexError, InputError):
        return False
