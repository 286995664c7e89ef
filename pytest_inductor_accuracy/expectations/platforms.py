"""The versions and hardware behind rows, kept in <file>.platform.json beside each CSV."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.files import read_json, write_json

Platform = Mapping[str, str]


def read_platforms(rows: Path) -> dict[str, Platform]:
    """By model."""
    path = _beside(rows)
    try:
        groups = (read_json(path) or {"recorded_with": []})["recorded_with"]
        return {model: dict(group["platform"]) for group in groups for model in group["models"]}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path}: not a record of platforms; delete it to start anew") from None


def record_platforms(rows: Path, by_model: Mapping[str, Platform]) -> None:
    before = read_platforms(rows)
    after = {**before, **by_model}
    if after == before:
        return
    groups: dict[str, dict[str, Any]] = {}
    for model, platform in sorted(after.items()):
        key = json.dumps(platform, sort_keys=True)
        groups.setdefault(key, {"platform": platform, "models": []})["models"].append(model)
    write_json(_beside(rows), {"format_version": 1, "recorded_with": list(groups.values())})


def difference(recorded: Platform | None, current: Platform) -> str:
    """Empty if they are the same platform."""
    if recorded is None:
        return "an unknown platform"
    changed = [name for name in recorded if recorded[name] != current.get(name)]
    return ", ".join(f"{name} {recorded[name]}" for name in changed)


def _beside(rows: Path) -> Path:
    return rows.with_suffix(".platform.json")
