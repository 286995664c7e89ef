"""The versions and hardware that each row was recorded with, kept in a folder's platforms.json.

Earlier releases kept a `<name>.platform.json` beside each CSV. Such a file is still read, and it
wins, because only a later run of such a release can have left it beside platforms.json. An update
of the CSV moves its content into platforms.json.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from filelock import SoftFileLock

from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.plumbing.files import read_json, write_json

PLATFORMS_FILE = "platforms.json"
OLDER_SUFFIX = ".platform.json"

Platform = Mapping[str, str]

_FORMAT_VERSION = 1


@dataclass
class _Group:
    """The rows that were recorded with one platform."""

    platform: dict[str, str]
    # In platforms.json: the models, by the name of their CSV.
    files: dict[str, list[str]] = field(default_factory=dict)
    # In the older file beside one CSV: the models.
    models: list[str] = field(default_factory=list)


@dataclass
class _Content:
    recorded_with: list[_Group]
    format_version: int = _FORMAT_VERSION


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
        for group in _read_groups(csv.with_name(PLATFORMS_FILE))
        for file, models in group.files.items()
        for model in models
    }
    for group in _read_groups(csv.with_suffix(OLDER_SUFFIX)):
        rows |= {(csv.name, model): group.platform for model in group.models}
    return rows


def _read_groups(path: Path) -> list[_Group]:
    try:
        content = msgspec.convert(read_json(path) or {"recorded_with": []}, _Content)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    except (ValueError, msgspec.ValidationError) as error:
        problem = f"not a record of platforms ({error}); delete it to start anew"
        raise InputError(f"{path}: {problem}") from None
    if content.format_version > _FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer pytest-inductor-accuracy")
    return content.recorded_with


def _write_rows(path: Path, rows: Mapping[tuple[str, str], Platform]) -> None:
    groups: dict[str, _Group] = {}
    for (file, model), platform in sorted(rows.items()):
        group = groups.setdefault(json.dumps(platform, sort_keys=True), _Group(dict(platform)))
        group.files.setdefault(file, []).append(model)
    recorded = [{"platform": group.platform, "files": group.files} for group in groups.values()]
    write_json(path, {"format_version": _FORMAT_VERSION, "recorded_with": recorded})
