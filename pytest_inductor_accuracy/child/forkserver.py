"""Imports torch once, then forks a keeper for each connection. It ends when its stdin closes."""

import contextlib
import functools
import gc
import importlib
import json
import os
import select
import socket
import sys
import traceback
from pathlib import Path

import psutil

from .keeper import keep
from .tracing.line_log import line_log

_LONGEST_MESSAGE = 1 << 16


def serve(listener: socket.socket) -> None:
    warm = _import_torch()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            message, terminal, *_ = socket.recv_fds(connection, _LONGEST_MESSAGE, maxfds=2)
            if message:
                request = json.loads(message)
                if warm and not request["early"]:
                    warm = _warm_up()
                if warm and request["uses_inductor"]:
                    _warm_up_inductor()
                for module in request["preload"]:
                    # If this import fails, the child's will too, and the child reports the error.
                    with contextlib.suppress(Exception):
                        importlib.import_module(module)
                # Without this, a child's first garbage collection would write to every object, and
                # so copy the whole copy-on-write heap.
                gc.freeze()
                # Fork the child only if there is no other thread, whose locks would stay locked.
                fork = warm and psutil.Process().num_threads() == 1
                _start_keeper(Path(request["folder"]), listener, connection, fork, terminal)
            for descriptor in terminal:
                os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _import_torch() -> bool:
    """Return whether children can be forked: not if torch can see a GPU."""
    try:
        line_log()
        from ..tensors import devices
        from . import cells  # noqa: F401

        return all(device.why_absent() for device in devices.accelerators())
    except Exception:
        traceback.print_exc()
        return False


@functools.cache
def _warm_up() -> bool:
    """Return whether it succeeded."""
    from ..compiler import internals

    try:
        internals.warm_up()
    except Exception:
        traceback.print_exc()
        return False
    return True


def _warm_up_inductor() -> None:
    from ..compiler import internals

    internals.warm_up_inductor()


def _start_keeper(
    folder: Path,
    listener: socket.socket,
    connection: socket.socket,
    fork: bool,
    terminal: list[int],
) -> None:
    if os.fork():
        return
    try:
        listener.close()
        keep(folder, connection.fileno(), fork, *terminal)
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
