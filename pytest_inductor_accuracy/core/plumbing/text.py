"""Makes text from a model or a user safe to print: short, with no secrets or control codes."""

import re
from collections.abc import Sequence

from .credentials import hide

# GitHub Actions and Azure Pipelines treat these patterns in a job's output as commands.
_CI_COMMAND_AT_LINE_START = re.compile(r"^([ \t]*)(?=::)", re.MULTILINE)
_CI_COMMAND_ANYWHERE = re.compile(r"##(?=(?:vso)?\[)")


def clip(text: str, limit: int) -> str:
    """Cut out the middle, because an error starts with its type and a log ends with the failure."""
    # Half of a credential could no longer be recognised.
    if len(text) <= limit or len(text := hide(text)) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"


def printable(text: str) -> str:
    """Control characters become spaces, and bytes that were not UTF-8 become escapes."""
    text = text.encode(errors="backslashreplace").decode()
    return "".join(char if char.isprintable() or char in "\n\t" else " " for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def for_terminal(text: str) -> str:
    text = _CI_COMMAND_AT_LINE_START.sub(r"\1\\", printable(hide(text)))
    return _CI_COMMAND_ANYWHERE.sub(r"#\\#", text)


def list_some(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
