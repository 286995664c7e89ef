"""Starts children: forked from a server where that is safe, or else as fresh interpreters."""

import contextlib
import dataclasses
import hashlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..core.plumbing import handoff
from ..core.plumbing.files import read_json, write_json
from ..core.plumbing.handoff import LOG_LIMIT
from ..core.plumbing.processes import kill_tree, python_command
from .tenancy import add_tenant

# macOS forbids forking once its frameworks are loaded, and Windows cannot fork.
CAN_FORK = sys.platform == "linux"

_SET_BY_XDIST = ("PYTHONPATH", "COLUMNS", "LINES")
_SECONDS_TO_DIE = 10
_SECONDS_TO_DUMP_STACK = 0.3
_LISTEN_BACKLOG = 128
# Bytes of generated code for one cell. Exploring may compile hundreds of graphs.
_CODE_LIMIT = 32 << 20
# Keep the name short, because the path of a Unix socket is limited to about 100 bytes.
_SOCKET_NAME_LENGTH = 8
# Popen options for a new process group, so that Ctrl-C reaches only pytest, which then cleans up.
DETACHED: dict[str, Any] = (
    {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
    if os.name == "nt"
    else {"start_new_session": True}
)


@dataclasses.dataclass(frozen=True)
class Needs:
    """What the fork server should prepare for a child, so that later ones inherit it too."""

    # The modules to import.
    preload: Sequence[str] = ()
    # An early child does not wait for the fork server to probe the C++ compiler.
    early: bool = False
    uses_inductor: bool = False


@dataclasses.dataclass(frozen=True)
class Traces:
    """What a child leaves beside its result."""

    log: str = ""
    # The generated code, by file name.
    code: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # The files of the cell's footprint, by their paths in a results folder.
    footprint: Mapping[str, bytes] = dataclasses.field(default_factory=dict)


class Child:
    """pytest's handle on one child process, which leaves its answer and its log in `folder`.

    `lifeline` leads to the child's keeper: it is a socket if the keeper was forked, or else the
    keeper's process, with a pipe for stdin. The keeper kills the child when that closes.
    """

    def __init__(self, folder: Path, lifeline: socket.socket | subprocess.Popen[bytes]) -> None:
        self.folder = folder
        self._lifeline = lifeline

    def read(self, name: str) -> Any:
        """The value in one of the `handoff` files, or None if it has not been written."""
        return read_json(self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    @property
    def answer(self) -> Any:
        return self.read(handoff.ANSWER)

    @property
    def exit_code(self) -> Any:
        return self.read(handoff.EXIT_CODE)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the keeper has ended. It outlives the child."""
        if isinstance(self._lifeline, socket.socket):
            return bool(select.select([self._lifeline], [], [], seconds)[0])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._lifeline.wait(seconds)
        return self._lifeline.returncode is not None

    def dump_stack(self) -> None:
        if sys.platform != "win32" and (pid := self.read(handoff.PID)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
                time.sleep(_SECONDS_TO_DUMP_STACK)

    def stop(self) -> None:
        if isinstance(self._lifeline, socket.socket):
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
        elif self._lifeline.stdin:
            self._lifeline.stdin.close()
        pid = self.read(handoff.PID)
        if pid and self.wait(_SECONDS_TO_DIE) and self.exit_code is None:
            kill_tree(pid)  # The keeper died without an exit code, so the child may be alive.

    def close(self) -> None:
        self.stop()
        if isinstance(self._lifeline, socket.socket):
            self._lifeline.close()
        else:
            self.wait(_SECONDS_TO_DIE)

    def log(self) -> str:
        """Return the end of the child's output."""
        with contextlib.suppress(FileNotFoundError), (self.folder / handoff.LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_LIMIT))
            return log.read().decode(errors="replace")
        return ""

    def generated_code(self) -> dict[str, bytes]:
        """The newest file, and as many before it as fit in the limit."""
        code: dict[str, bytes] = {}
        room = _CODE_LIMIT
        for file in sorted((self.folder / handoff.CODE).glob("*"), reverse=True):
            room -= file.stat().st_size
            if code and room < 0:
                break
            code[file.name] = file.read_bytes()
        return code


class Launcher:
    """Starts the children of one pytest process, and any fork server that is not yet running."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._servers: list[subprocess.Popen[bytes]] = []

    @contextlib.contextmanager
    def start(
        self,
        task: str,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str],
        fork: bool,
        needs: Needs,
        terminal: Sequence[int] = (),
    ) -> Iterator[Child]:
        """Run a task in a new folder. Leaving the block kills the child and removes the folder.

        `terminal`, if given, has descriptors for the child's stdin and a copy of its output.
        """
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        request = {"task": task, "arguments": arguments, "cwd": str(Path.cwd())}
        write_json(folder / handoff.REQUEST, {**request, "sys_path": list(map(str, sys.path))})
        connection = self._connect(environment) if fork and CAN_FORK else None
        if connection is None:
            child = Child(folder, self._start_keeper(folder, environment, terminal))
        else:
            message = {"folder": str(folder), **dataclasses.asdict(needs)}
            socket.send_fds(connection, [json.dumps(message).encode()], terminal)
            child = Child(folder, connection)
        try:
            yield child
        finally:
            child.close()
            shutil.rmtree(folder, ignore_errors=True)

    def server_log(self) -> str:
        path = self._scratch / "servers.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def close(self) -> None:
        for server in self._servers:
            assert server.stdin is not None
            server.stdin.close()
            server.kill()  # Its keepers, which may serve other workers, live on.
            server.wait()

    def _start_keeper(
        self, folder: Path, environment: Mapping[str, str], terminal: Sequence[int]
    ) -> subprocess.Popen[bytes]:
        # The keeper has its own stdin and stdout, so these go under other numbers. Windows cannot
        # pass such descriptors on.
        passed = list(map(os.dup, terminal)) if os.name == "posix" else []
        try:
            command = python_command("child.keeper", folder, *passed)
            return self._popen(command, environment, pass_fds=passed)
        finally:
            for descriptor in passed:
                os.close(descriptor)

    def _connect(self, environment: Mapping[str, str]) -> socket.socket | None:
        """Connect to a fork server, starting it if need be. Return None if that fails.

        Each set of environment variables has its own server, because torch reads them on import.
        """
        settings = sorted(item for item in environment.items() if item[0] not in _SET_BY_XDIST)
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()
        address = self._scratch / digest[:_SOCKET_NAME_LENGTH]
        connection = socket.socket(socket.AF_UNIX)
        try:
            with FileLock(f"{address}.lock"):
                if connection.connect_ex(str(address)) != 0:
                    self._start_server(address, environment)
                    connection.connect(str(address))
        except OSError:  # The temporary folder's path may be too long for a socket, for example.
            connection.close()
            return None
        return connection

    def _start_server(self, address: Path, environment: Mapping[str, str]) -> None:
        address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen(_LISTEN_BACKLOG)
            command = python_command("child.forkserver", listener.fileno())
            self._servers.append(self._popen(command, environment, pass_fds=[listener.fileno()]))

    def _popen(
        self, command: list[str], environment: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        with (self._scratch / "servers.log").open("ab") as log:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                **DETACHED,
                **options,
            )
        # Make the janitor wait for this process: if pytest is killed, a server that is still
        # starting goes on writing to the scratch folder for a while.
        add_tenant(self._scratch, process.pid)
        return process
