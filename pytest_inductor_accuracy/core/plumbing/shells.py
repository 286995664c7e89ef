"""Writes a command for the shell that the user is in."""

import contextlib
import functools
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

import psutil

_WINDOWS_SHELLS = {"cmd": "cmd", "powershell": "powershell", "pwsh": "powershell", "bash": "posix"}


def shell_command(
    words: Sequence[str], variables: Iterable[tuple[str, str]] = (), shell: str | None = None
) -> str:
    """`shell` is "posix", "powershell" or "cmd". The first word must need no quotes."""
    shell = shell or (_windows_shell() if sys.platform == "win32" else "posix")
    if shell == "powershell":
        settings = [f"${{env:{name}}}={_for_powershell(value)}" for name, value in variables]
        return "; ".join([*settings, " ".join([words[0], *map(_for_powershell, words[1:])])])
    if shell == "cmd":
        settings = [f'set "{name}={value}"' for name, value in variables]
        return " && ".join(map(_for_cmd, [*settings, subprocess.list2cmdline(words)]))
    return "".join(f"{name}={shlex.quote(value)} " for name, value in variables) + shlex.join(words)


@functools.cache
def _windows_shell() -> str:
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if shell := _WINDOWS_SHELLS.get(PureWindowsPath(parent.name()).stem.lower()):
                return shell
    return "powershell"


def _for_powershell(text: str) -> str:
    """PowerShell treats curly single quotes as straight ones, so they are escaped too."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _for_cmd(command: str) -> str:
    """A caret does not work between quotes, so the quotes get one too."""
    special = "()%!^<>&|"
    return re.sub(f'[{special}"]', r"^\g<0>", command) if set(special) & set(command) else command
