"""The versions and hardware that each row was recorded with, kept in a folder's platforms.json.

Earlier releases kept a `<name>.platform.json` beside each CSV. Such a file is still read, and it
wins, because only a later run of such a release can have left it beside platforms.json. An update
of the CSV moves its content into platforms.json.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import SoftFileLock

from ..core.errors import InputError
from ..core.plumbing.files import read_json, write_json

PLATFORMS_FILE = "platforms.json"
OLDER_SUFFIX = ".platform.json"

Platform = Mapping[str, str]

_FORMAT_VERSION = 1


@dataclass
class _Group:
    """The rows that were recorded with one platform: the models, by the name of their CSV."""

    platform: dict[str, str]
    files: dict[str, list[str]]


@dataclass
class _OlderGroup:
    """The same, in the file beside one CSV."""

    platform: dict[str, str]
    models: list[str]


@dataclass
class _Content:
    recorded_with: list[Any]
    format_version: int = _FORMAT_VERSION


G = TypeVar("G", _Group, _OlderGroup)


def read_platforms(csv: Path) -> dict[str, Platform]:
    """The platform of each model's row in that CSV."""
    rows = _read_rows(csv)
    return {model: platform for (file, model), platform in rows.items() if file == csv.name}


def record_platforms(csv: Path, by_model: Mapping[str, Platform], lock_seconds: float) -> None:
    # platforms.json needs its own lock: if the CSV is a symlink, its lock is in another folder.
    with SoftFileLock(csv.with_name(".platforms.lock"), timeout=lock_seconds):
        before = _read_rows(csv)
        after = before | {(csv.name, model): platform for model, platform in by_model.items()}
        if after != before:
            _write_rows(csv.with_name(PLATFORMS_FILE), after)
            csv.with_suffix(OLDER_SUFFIX).unlink(missing_ok=True)


def difference(recorded: Platform | None, current: Platform) -> str:
    """The recorded values that differ on the current platform, as text. Empty if none does."""
    if recorded is None:
        return "an unknown platform"
    changed = [name for name in recorded if recorded[name] != current.get(name)]
    return ", ".join(f"{name} {recorded[name]}" for name in changed)


def _read_rows(csv: Path) -> dict[tuple[str, str], Platform]:
    """Platforms by (CSV name, model), from platforms.json and from this CSV's older file."""
    rows: dict[tuple[str, str], Platform] = {
        (file, model): group.platform
        for group in _read_groups(csv.with_name(PLATFORMS_FILE), list[_Group])
        for file, models in group.files.items()
        for model in models
    }
    for group in _read_groups(csv.with_suffix(OLDER_SUFFIX), list[_OlderGroup]):
        rows |= {(csv.name, model): group.platform for model in group.models}
    return rows


def _read_groups(path: Path, groups: type[list[G]]) -> list[G]:
    try:
        content = msgspec.convert(read_json(path) or {"recorded_with": []}, _Content)
        if content.format_version <= _FORMAT_VERSION:
            return msgspec.convert(content.recorded_with, groups)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    except (ValueError, msgspec.ValidationError) as error:
        problem = f"not a record of platforms ({error}); delete it to start anew"
        raise InputError(f"{path}: {problem}") from None
    raise InputError(f"{path}: written by a newer pytest-inductor-accuracy")


def _write_rows(path: Path, rows: Mapping[tuple[str, str], Platform]) -> None:
    groups: dict[str, _Group] = {}
    for (file, model), platform in sorted(rows.items()):
        group = groups.setdefault(json.dumps(platform, sort_keys=True), _Group(dict(platform), {}))
        group.files.setdefault(file, []).append(model)
    recorded = msgspec.to_builtins(list(groups.values()))
    write_json(path, {"format_version": _FORMAT_VERSION, "recorded_with": recorded})
