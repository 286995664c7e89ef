"""Reads a unified diff of pytorch."""

import importlib.util
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import msgspec

from ..core.errors import InputError
from ..core.plumbing.decoding_text import decode
from ..core.plumbing.text import clip, one_line

if TYPE_CHECKING:
    from unidiff import PatchedFile

SIZE_LIMIT = 64 << 20

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OLD_BLOB = re.compile(r"^index ([0-9a-f]+)\.\.", re.MULTILINE)
# git writes a/ and b/ before a path, or with diff.mnemonicPrefix other letters.
_PREFIX = re.compile(r"^[a-z12]/")
_NEVER_RUN_FOLDERS = ("test", "docs", "benchmarks")
_NEVER_RUN_SUFFIXES = (".md", ".rst", ".pyi", ".png")
_QUOTED_CHARACTERS = 200


class Hunk(msgspec.Struct, frozen=True):
    # The numbers of its first line, before and after the change.
    old_start: int
    new_start: int
    # What git shows after the numbers: the start of the nearest line above with no indentation.
    section: str
    # Each starts with a space, + or -.
    lines: list[str]

    @property
    def before(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def after(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]


class FileDiff(msgspec.Struct, frozen=True):
    path: str
    # Empty for a file that is new, removed, renamed or binary, or whose hunks are missing.
    hunks: list[Hunk]
    # The start of git's hash of the file before the change, if the diff has it.
    old_blob: str
    # The changed lines and their sections, for finding names in.
    changed_text: str

    @property
    def may_run(self) -> bool:
        path = PurePosixPath(self.path)
        return path.parts[0] not in _NEVER_RUN_FOLDERS and path.suffix not in _NEVER_RUN_SUFFIXES

    def among(self, paths: Collection[str]) -> str | None:
        """Which of these paths within `torch` it is, whatever folder the diff was made in."""
        parts = self.path.split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((end for end in ends if end in paths), None)


def read_diff(path: Path) -> list[FileDiff]:
    import unidiff  # Only --changed needs it, and an install without dependencies may lack it.

    try:
        with path.open("rb") as file:
            content = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise InputError(f"--changed: cannot read {path}: {error.strerror}") from None
    if len(content) > SIZE_LIMIT:
        raise InputError(f"--changed: {path} is larger than {SIZE_LIMIT >> 20} MiB")
    text = _COLOUR.sub("", decode(content, path)[1].removeprefix("\ufeff")).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(f"--changed: {path} is empty, so there is no change to check")
    try:
        files = unidiff.PatchSet(text)
    except unidiff.UnidiffParseError as error:
        problem = one_line(clip(str(error), _QUOTED_CHARACTERS))
        raise InputError(f"--changed: {path} is not a whole unified diff: {problem}") from None
    if not files or re.search(r"^diff --(cc|combined) ", text, re.MULTILINE):
        raise InputError(f"--changed: {path} is not a diff of two versions; write it with git diff")
    # The parser passes over what it does not understand, as it may be a commit's message.
    if sum(map(len, files)) != text.count("\n@@"):
        raise InputError(f"--changed: {path} has a line that starts with @@, but no hunk")
    return [_as_data(file) for file in files if not _only_changes_mode(file)]


def _only_changes_mode(file: "PatchedFile") -> bool:
    return not (file or _is_replaced(file)) and "\nnew mode " in str(file.patch_info)


def _is_replaced(file: "PatchedFile") -> bool:
    is_renamed = "\nrename from " in str(file.patch_info)
    return file.is_added_file or file.is_removed_file or file.is_binary_file or is_renamed


def _as_data(file: "PatchedFile") -> FileDiff:
    hunks = [
        Hunk(
            # For a side without lines, the diff names the line before.
            hunk.source_start + (hunk.source_length == 0),
            hunk.target_start + (hunk.target_length == 0),
            hunk.section_header.strip(),
            [
                line.line_type + line.value.removesuffix("\n")
                for line in hunk
                if line.source_line_no is not None or line.target_line_no is not None
            ],
        )
        for hunk in file
    ]
    changed = [line for hunk in hunks for line in hunk.lines if line[0] != " "]
    blob = _OLD_BLOB.search(str(file.patch_info))
    name = file.target_file if file.source_file == "/dev/null" else file.source_file
    return FileDiff(
        _PREFIX.sub("", name.strip('"').replace("\\", "/")) or name,
        [] if _is_replaced(file) else hunks,
        blob[1] if blob else "",
        "\n".join([*changed, *(hunk.section for hunk in hunks)]),
    )


def not_installed(diffs: Sequence[FileDiff]) -> list[str]:
    """The Python files whose change the installed torch lacks."""
    torch = importlib.util.find_spec("torch")
    lacking = []
    for diff in {diff.path: diff for diff in diffs}.values():
        if torch and torch.origin and diff.path.startswith("torch/") and diff.path.endswith(".py"):
            file = Path(torch.origin).parents[1] / diff.path
            text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
            if any("\n".join(hunk.after) not in text for hunk in diff.hunks):
                lacking.append(diff.path)
    return lacking
