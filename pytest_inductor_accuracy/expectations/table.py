"""Reads and edits CSV files, including those saved by a spreadsheet or edited by hand."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.plumbing.decoding_text import decode
from .expectation import CAUSE_COLUMN

SIZE_LIMIT = 10 << 20

# The byte-order mark. UTF-8's reads as "ï»¿" if a stray byte makes the file decode as Windows-1252.
_BYTE_ORDER_MARK = re.compile("^(?:\ufeff|ï»¿)?")
_DELIMITERS = ",;\t"
# In these columns a # is part of the text, and does not start a comment.
_PROSE_COLUMNS = ("reason", CAUSE_COLUMN)
_TRAILING_COMMENT = re.compile(r"\s+#.*", re.DOTALL)
_FORMULA_STARTS = ("=", "+", "-", "@")


class NoHeader(InputError):
    pass


@dataclass
class Line:
    """A line of the file. `fields` is None for a header, title, comment or blank line."""

    number: int
    text: str
    fields: list[str] | None = None


class Table:
    """A CSV file that can be edited in memory while its untouched lines keep their exact bytes.

    Its header is the first line that `is_header` accepts, which also settles the delimiter.
    """

    def __init__(self, path: Path, content: bytes, is_header: Callable[[list[str]], bool]) -> None:
        self.path = path
        self.encoding, marked = decode(content, path)
        text = _BYTE_ORDER_MARK.sub("", marked)
        self._mark = marked.removesuffix(text)
        physical = list(io.StringIO(text, newline=""))
        newline = re.search(r"\r\n|\n|\r", text)
        self._newline = newline[0] if newline else "\n"
        self._header, self._delimiter, self.columns = self._find_header(physical, is_header)
        self._lines = [Line(n, line) for n, line in enumerate(physical[: self._header + 1], 1)]
        self._lines += self._parse(physical)
        # New rows, each with the number of blank lines to put beside it. `text` sorts them in.
        self._added: list[tuple[Line, int]] = []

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
        return from_spreadsheet_text(value.removesuffix(_comment_in(value, column)).strip())

    def set(self, row: Line, values: Mapping[str, str]) -> None:
        assert row.fields is not None
        for column, value in values.items():
            index = self.columns.index(column)
            row.fields += [""] * (index + 1 - len(row.fields))
            row.fields[index] = as_spreadsheet_text(value) + _comment_in(row.fields[index], column)
        row.text = self._format(row.fields) + _line_ending(row.text)

    def add(self, values: Mapping[str, str], blank_lines: int) -> Line:
        fields = [as_spreadsheet_text(values.get(column, "")) for column in self.columns]
        row = Line(0, self._format(fields) + self._newline, fields)
        self._added.append((row, blank_lines))
        return row

    def add_column(self, name: str) -> None:
        """Append a column to the header and to any repeat of it. Rows need no value for it."""
        for line in self._lines:
            if line.fields is not None:
                # Quote prose that has bare commas, or its tail would be read as the new column.
                if len(next(self._reader(io.StringIO(line.text, newline="")))) > len(self.columns):
                    self.set(line, {})
            elif _column_names(line.text, self._delimiter) == self.columns:
                ending = _line_ending(line.text)
                line.text = f"{line.text.removesuffix(ending)}{self._delimiter}{name}{ending}"
        self.columns.append(name)

    def text(self) -> str:
        """Each new row goes before the first row with a later name, and before its comments."""
        waiting = sorted(self._added, key=lambda added: self.get(added[0], "name"), reverse=True)
        texts: list[str] = []
        for line in self._lines:
            if line.fields is not None:
                place, name = len(texts), self.get(line, "name")
                while _is_comment(texts[place - 1]):
                    place -= 1
                ahead = []
                while waiting and self.get(waiting[-1][0], "name") < name:
                    row, blank_lines = waiting.pop()
                    ahead.append(row.text + self._newline * blank_lines)
                texts[place:place] = ahead
            texts.append(line.text)
        if waiting:
            while not texts[-1].strip():
                texts.pop()
            if not _line_ending(texts[-1]):
                texts[-1] += self._newline
        texts += (self._newline * blank_lines + row.text for row, blank_lines in reversed(waiting))
        return "".join(texts)

    def to_bytes(self) -> bytes:
        try:
            return (self._mark + self.text()).encode(self.encoding)
        except UnicodeEncodeError:
            # Windows-1252 cannot encode the new text. Use UTF-8, with a byte-order mark so that
            # spreadsheets detect it.
            return self.text().encode("utf_8_sig")

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}:{line}: {problem}")

    def _find_header(
        self, physical: Sequence[str], is_header: Callable[[list[str]], bool]
    ) -> tuple[int, str, list[str]]:
        for index, text in enumerate(physical):
            for delimiter in "" if _is_comment(text) else _DELIMITERS:
                columns = _column_names(text, delimiter)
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
                reader = self._reader(rest)
                try:
                    fields, length = self._row(next(reader), number), reader.line_num
                except csv.Error as error:
                    raise self.error(number, f"badly quoted: {error}") from None
            yield Line(number, "".join(physical[index : index + length]), fields)
            index += length

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)

    def _row(self, fields: list[str], number: int) -> list[str] | None:
        if not "".join(fields).strip() or list(map(_column_name, fields)) == self.columns:
            return None
        last = max(index for index, column in enumerate(self.columns) if column)
        if not "".join(fields[last + 1 :]).strip():
            return fields
        if self.columns[last] not in _PROSE_COLUMNS and not _TRAILING_COMMENT.search(fields[last]):
            raise self.error(number, f"{len(fields)} values under {last + 1} column names")
        # The extra fields are prose with unquoted commas, so join them back together.
        separator = self._delimiter + " "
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


def _comment_in(field: str, column: str) -> str:
    """A # is also text within the brackets of a model's parameters, as in `net[issue #12]`."""
    comment = None if column in _PROSE_COLUMNS else _TRAILING_COMMENT.search(field)
    if comment and column == "name" and "[" in field[: comment.start()]:
        comment = _TRAILING_COMMENT.search(field, field.rfind("]") + 1)
    return comment[0] if comment else ""


def _line_ending(text: str) -> str:
    return text[len(text.rstrip("\r\n")) :]


def _column_names(text: str, delimiter: str) -> list[str]:
    return [_column_name(field) for field in text.split(delimiter)]


def _column_name(field: str) -> str:
    return re.sub(r"[\s-]+", "_", field.strip().strip('"').strip().lower())


def _is_comment(text: str) -> bool:
    return text.lstrip(' \t"').startswith("#")
