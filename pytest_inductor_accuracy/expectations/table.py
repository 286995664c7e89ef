"""A CSV file as people save it, edited so that untouched lines keep their bytes."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.files import decode

SIZE_LIMIT = 10 << 20

_DELIMITERS = ",;\t"
_TRAILING_COMMENT = re.compile(r"\s+#.*", re.DOTALL)
_FORMULA_STARTS = ("=", "+", "-", "@")


class NoHeader(InputError):
    pass


@dataclass
class Line:
    """A row, or with no `fields` a header, title, comment or blank line."""

    number: int
    text: str
    fields: list[str] | None = None


class Table:
    def __init__(self, path: Path, content: bytes, is_header: Callable[[list[str]], bool]) -> None:
        self.path = path
        self._mark, self._encoding, text = decode(content)
        physical = list(io.StringIO(text, newline=""))
        newline = re.search(r"\r\n|\n|\r", text)
        self._newline = newline[0] if newline else "\n"
        self._header, self._delimiter, self.columns = self._find_header(physical, is_header)
        self._lines = [Line(n, line) for n, line in enumerate(physical[: self._header + 1], 1)]
        self._lines += self._parse(physical)

    @classmethod
    def read(cls, path: Path, is_header: Callable[[list[str]], bool]) -> "Table":
        try:
            if path.stat().st_size > SIZE_LIMIT:
                raise InputError(f"{path}: larger than the limit of {SIZE_LIMIT >> 20} MiB")
            return cls(path, path.read_bytes(), is_header)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None

    @property
    def rows(self) -> list[Line]:
        return [line for line in self._lines if line.fields is not None]

    @property
    def titles(self) -> list[Line]:
        return self._lines[: self._header]

    def get(self, row: Line, column: str) -> str:
        assert row.fields is not None
        index = self.columns.index(column) if column in self.columns else len(row.fields)
        value = row.fields[index] if index < len(row.fields) else ""
        if column != "reason":
            value = _TRAILING_COMMENT.sub("", value)
        return from_spreadsheet_text(value.strip())

    def set(self, row: Line, values: Mapping[str, str]) -> None:
        assert row.fields is not None
        for column, value in values.items():
            index = self.columns.index(column)
            row.fields += [""] * (index + 1 - len(row.fields))
            comment = _TRAILING_COMMENT.search(row.fields[index])
            row.fields[index] = as_spreadsheet_text(value) + (comment[0] if comment else "")
        row.text = self._format(row.fields) + row.text[len(row.text.rstrip("\r\n")) :]

    def add(self, values: Mapping[str, str], blank_lines: int) -> Line:
        """Ahead of the first row that sorts later, and of the comments that belong to that row."""
        fields = [as_spreadsheet_text(values.get(column, "")) for column in self.columns]
        row = Line(0, self._format(fields) + self._newline, fields)
        gap = [Line(0, self._newline) for _ in range(blank_lines)]
        later = next((r for r in self.rows if self.get(r, "name") > values["name"]), None)
        if later is None:
            while not self._lines[-1].text.strip():
                self._lines.pop()
            if not self._lines[-1].text.endswith(("\n", "\r")):
                self._lines[-1].text += self._newline
            self._lines += [*gap, row]
            return row
        index = next(index for index, line in enumerate(self._lines) if line is later)
        while _is_comment(self._lines[index - 1].text):
            index -= 1
        self._lines[index:index] = [row, *gap]
        return row

    def to_bytes(self) -> bytes:
        text = "".join(line.text for line in self._lines)
        return self._mark + text.encode(self._encoding, "surrogateescape")

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}:{line}: {problem}")

    def _find_header(
        self, physical: Sequence[str], is_header: Callable[[list[str]], bool]
    ) -> tuple[int, str, list[str]]:
        for index, text in enumerate(physical):
            for delimiter in "" if _is_comment(text) else _DELIMITERS:
                columns = [_column_name(field) for field in text.split(delimiter)]
                if is_header(columns):
                    named = [column for column in columns if column]
                    if repeated := [column for column in named if named.count(column) > 1]:
                        raise self.error(index + 1, f"two columns are called {repeated[0]!r}")
                    return index, delimiter, columns
        first = next((n for n, t in enumerate(physical, 1) if t.strip() and not _is_comment(t)), 1)
        raise NoHeader(f"{self.path}:{first}: no header line, such as name,accuracy,graph_breaks")

    def _parse(self, physical: Sequence[str]) -> Iterator[Line]:
        index = self._header + 1
        while index < len(physical):
            number, fields, length = index + 1, None, 1
            if not _is_comment(physical[index]):
                rest = (physical[later] for later in range(index, len(physical)))
                reader = csv.reader(
                    rest, delimiter=self._delimiter, skipinitialspace=True, strict=True
                )
                try:
                    fields, length = self._row(next(reader), number), reader.line_num
                except csv.Error as error:
                    raise self.error(number, f"badly quoted: {error}") from None
            yield Line(number, "".join(physical[index : index + length]), fields)
            index += length

    def _row(self, fields: list[str], number: int) -> list[str] | None:
        if not "".join(fields).strip() or list(map(_column_name, fields)) == self.columns:
            return None
        last = max(index for index, column in enumerate(self.columns) if column)
        if not "".join(fields[last + 1 :]).strip():
            return fields
        if self.columns[last] != "reason" and not _TRAILING_COMMENT.search(fields[last]):
            raise self.error(number, f"{len(fields)} values under {last + 1} column names")
        separator = self._delimiter + " "  # Prose whose commas were not quoted.
        return [*fields[:last], separator.join(field for field in fields[last:] if field)]

    def _format(self, fields: Sequence[str]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerow(fields)
        return text.getvalue().removesuffix("\r\n")


def as_spreadsheet_text(value: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the value as a formula."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value


def from_spreadsheet_text(value: str) -> str:
    return value[1:] if value.startswith("'") and value[1:].startswith(_FORMULA_STARTS) else value


def _column_name(field: str) -> str:
    return re.sub(r"[\s-]+", "_", field.strip().strip('"').strip().lower())


def _is_comment(text: str) -> bool:
    return text.lstrip(' \t"').startswith("#")
