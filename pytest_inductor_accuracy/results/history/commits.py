"""What lies between two nights: torch's commits, the commands to search them, and other changes."""

import re
import shlex
from pathlib import PureWindowsPath

from .nights import Sighting
from .timeline import changed_sources

_TORCH_KEYS = ("torch", "torch_commit")
_BUILD = (
    "git submodule sync && git submodule update --init --recursive"
    " && python -m pip install --no-build-isolation -e . || exit 125;"
    ' cd "${PROJECT:-$HOME}" || exit 128;'
)
_ASSIGNMENT = re.compile(r"\w+=")


def commit_of(seen: Sighting) -> str | None:
    """None unless it is a plain word, which is safe in a command. Some builds say "Unknown"."""
    commit = dict(seen.conditions).get("torch_commit", "")
    return commit if re.fullmatch(r"\w+", commit) and commit.lower() != "unknown" else None


def describe_torch(seen: Sighting) -> str:
    version = dict(seen.conditions).get("torch", "no version")
    return f"{commit_of(seen) or 'an unknown commit'} ({version})"


def other_changes(before: Sighting, after: Sighting) -> list[str]:
    """All that differs but torch itself."""
    old, new = dict(before.conditions), dict(after.conditions)
    changed = {name: (old.get(name, "unset"), new.get(name, "unset")) for name in old | new}
    lines = []
    for name, (was, now) in (changed_sources(before, after) | changed).items():
        # A file's stamp is a digest, which says nothing to a reader. A library's is its version.
        if PureWindowsPath(name).root:
            lines.append(f"the content of {name}")
        elif was != now and name not in _TORCH_KEYS:
            lines.append(f"{name}: {was} -> {now}")
    return lines


def log_command(before: Sighting, after: Sighting) -> str | None:
    revisions = _revisions(before, after)
    return revisions and f"git log --oneline {revisions[0]}..{revisions[1]}"


def bisect_commands(cell_id: str, good: Sighting, bad: Sighting, is_flaky: bool) -> str | None:
    """For a POSIX shell in a checkout of torch. None if there is no commit to find."""
    if (revisions := _revisions(good, bad)) is None:
        return None
    variables, arguments = _split_rerun_command(bad.repro) or ([], [cell_id])
    program = ["inductor-accuracy", "bisect", *["--any-failure"] * (not bad.status.blames_compiler)]
    words = [*["env"] * bool(variables), *variables, *program, *arguments]
    check = shlex.join(words)
    if is_flaky:  # A single pass could be luck.
        check = f"for run in 1 2 3 4 5; do {check} || exit; done"
    script = shlex.quote(f"{_BUILD} {check}")
    return f"git bisect start {revisions[1]} {revisions[0]}\ngit bisect run sh -c {script}"


def _revisions(before: Sighting, after: Sighting) -> tuple[str, str] | None:
    old, new = commit_of(before), commit_of(after)
    if old and new and old != new:
        return _on_main(old, before), _on_main(new, after)
    return None


def _on_main(commit: str, seen: Sighting) -> str:
    """A nightly wheel is built from a branch with one commit a day, which cannot be bisected.

    The title of such a commit names its source on main: "2025-10-04 nightly release (HASH)".
    """
    if ".dev" not in dict(seen.conditions).get("torch", ""):
        return commit
    source = f"git show -s --format=%s {commit} | sed -n 's/.* nightly release (\\(.*\\))/\\1/p'"
    return f"$({source} | grep . || echo {commit})"


def _split_rerun_command(command: str) -> tuple[list[str], list[str]] | None:
    """Its variables and pytest's arguments. None if it was written for a shell of Windows."""
    try:
        words = shlex.split(command)
        start = words.index("pytest")
    except ValueError:
        return None
    variables = words[:start]
    return (variables, words[start + 1 :]) if all(map(_ASSIGNMENT.match, variables)) else None
