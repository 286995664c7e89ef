"""A line of results.jsonl: a result, with all that is needed to judge and to repeat it."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from .cell import Cell
from .configuration import DEFAULT_SEED
from .notes import read_note
from .plumbing import credentials
from .plumbing.plain_data import PlainData
from .result import GraphBreak, Result
from .stored_text import missing_fields

FORMAT_VERSION = 1
# The key under which version 1 of the format stores `Record.checkout`.
_CHECKOUT_KEY = "torchbench_dir"

_NO_SETTINGS: tuple[frozenset[str], dict[str, Any]] = (frozenset(), {})

Outcome = Literal["passed", "failed", "xfailed", "skipped"]
Moment = Annotated[datetime, msgspec.Meta(tz=True)]


@dataclass(frozen=True)
class Record(PlainData):
    """A cell's result, its outcome in pytest, and the conditions that it ran under.

    A stored line is flat: the fields of the cell and of the result stand beside the record's own.
    """

    cell: Cell
    result: Result
    outcome: Outcome
    expected: str | None = None
    expected_from: str | None = None
    surprise: str = ""
    expected_reason: str = ""
    # The counts, such as graph_breaks, that the surprise is about.
    changed_counts: list[str] = field(default_factory=list)
    seed: int = DEFAULT_SEED
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    torch_config: Mapping[str, Any] = field(default_factory=dict)
    own_options: list[str] = field(default_factory=list)
    checkout: str | None = None
    stock_build: bool = False
    kernel_check: bool = False
    footprints: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    platform: Mapping[str, str] = field(default_factory=dict)
    repro: str = ""
    # When the run that found the result began. Older results do not say.
    started: Moment | None = field(default=None, compare=False)
    # Whether --resume took the result from an earlier run.
    resumed: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        """No record holds a credential, not even one that is read from older results."""
        settings = (self.environment, self.inductor_config, self.torch_config, self.own_options)
        found, hidden = _hidden_settings(json.dumps(settings)) if any(settings) else _NO_SETTINGS
        hidden = hidden | {
            "result": self.result.without_credentials(found),
            "surprise": credentials.hide(self.surprise, found),
            "expected_reason": credentials.hide(self.expected_reason, found),
            "repro": credentials.hide_in_command(self.repro, found),
        }
        vars(self).update(hidden)

    @property
    def breaks_to_show(self) -> list[GraphBreak]:
        """The graph breaks, if they may explain why a count is not as expected."""
        return self.result.graph_break_reasons if self.changed_counts else []

    @property
    def fails_by_counts(self) -> bool:
        return self.outcome == "failed" and bool(self.changed_counts)

    def to_dict(self) -> dict[str, Any]:
        own = super().to_dict()
        cell, result = own.pop("cell"), own.pop("result")
        result.pop("kernel_source", None)
        result["notes"] = list(map(str, self.result.notes))
        own[_CHECKOUT_KEY] = own.pop("checkout")
        # JSON has no infinity, so such a figure is stored as the text "inf".
        result |= {
            name: str(value)
            for name, value in result.items()
            if isinstance(value, float) and not math.isfinite(value)
        }
        return {"format_version": FORMAT_VERSION, "id": self.cell.id, **cell, **result, **own}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Record":
        """Unknown fields are ignored, since a later release may have stored more."""
        cell = Cell.from_dict(fields)
        # An unknown variant cannot be ignored: two different cells would then have one id.
        if unknown := fields["config"].keys() - vars(cell.config).keys():
            raise ValueError(f"unknown variant {min(unknown)!r}")
        if "failure" not in fields:
            fields = {**missing_fields(fields), **fields}
        result = msgspec.convert(fields, Result, strict=False)  # Not strict, to read "inf".
        result.notes = [read_note(str(note)) for note in result.notes]
        parts = {"cell": cell, "result": result, "checkout": fields.get(_CHECKOUT_KEY)}
        return msgspec.convert({**fields, **parts}, cls)

    def to_json(self) -> str:
        """The line as ASCII text, which is also how a record travels between xdist's processes.

        Sent as a dictionary, it would fail on a file name that is not valid UTF-8.
        """
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, line: str) -> "Record":
        return cls.from_dict(json.loads(line))


@functools.lru_cache(maxsize=64)
def _hidden_settings(settings: str) -> tuple[frozenset[str], dict[str, Any]]:
    """The credentials in a record's settings, and the fields without them."""
    *mappings, options = json.loads(settings)
    found = frozenset(
        credentials.credentials_in([*mappings, credentials.options_as_settings(options)])
    )
    names = ("environment", "inductor_config", "torch_config", "own_options")
    hidden = (*map(credentials.hide_in_settings, mappings), credentials.hide_in_options(options))
    return found, dict(zip(names, hidden, strict=True)) if found else {}


def start_of(records: Iterable[Record]) -> datetime | None:
    """When a run began, which may have had several shards or been resumed."""
    return min((record.started for record in records if record.started), default=None)
