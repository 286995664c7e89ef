"""A line of results.jsonl: a result, with all that is needed to judge and to repeat it."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from pytest_inductor_accuracy.job import DEFAULT_SEED
from pytest_inductor_accuracy.matrix import Cell
from pytest_inductor_accuracy.result import Result

FORMAT_VERSION = 1

Outcome = Literal["passed", "failed", "xfailed", "skipped"]


@dataclass(frozen=True)
class Record:
    cell: Cell
    result: Result
    outcome: Outcome
    expected: str | None = None
    expected_from: str | None = None
    surprise: str = ""
    expected_reason: str = ""
    seed: int = DEFAULT_SEED
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    torchbench_dir: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    platform: Mapping[str, str] = field(default_factory=dict)
    repro: str = ""
    # Whether --resume took the result from an earlier run.
    resumed: bool = field(default=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OWN_FIELDS}
        head = {"format_version": FORMAT_VERSION, "id": self.cell.id}
        return head | self.cell.to_dict() | self.result.to_dict() | own

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Record":
        own = {name: fields[name] for name in _OWN_FIELDS if name in fields}
        parts = {"cell": Cell.from_dict(fields), "result": Result.from_dict(fields)}
        return msgspec.convert(parts | own, cls)

    def to_json(self) -> str:
        """In ASCII. Unlike JSON, xdist's channel cannot carry a file name that is not UTF-8."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, line: str) -> "Record":
        return cls.from_dict(json.loads(line))


_OWN_FIELDS = [f.name for f in dataclasses.fields(Record) if f.name not in ("cell", "result")]
