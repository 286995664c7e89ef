"""Passes signals on to a job, so that it gets each exactly once.

Ctrl-C and a scheduler's signals go to all processes of a group, and `kill` only to ours. To tell
which, an idle process stands in the same group: what it gets, the job has got too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SECONDS_FOR_THE_WITNESS = 0.5
_WITNESS = """\
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, frame: os.write(1, bytes([number])))
os.write(1, bytes([0]))
os.read(0, 1)
"""


@contextlib.contextmanager
def passing_signals_on() -> Iterator[Callable[[subprocess.Popen[bytes]], None]]:
    """Call what this yields now and again, with the job. Meanwhile no signal ends this process."""
    known = (getattr(signal, name) for name in _NAMES if hasattr(signal, name))
    # One that is ignored, as under nohup, stays so for the job.
    numbers = [number for number in known if signal.getsignal(number) is not signal.SIG_IGN]
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        witness = None if sys.platform == "win32" else undo.enter_context(_Witness(numbers))
        for number in numbers:
            before = signal.signal(number, lambda number, frame: received.append(number))
            undo.callback(signal.signal, number, before)

        def pass_on(job: subprocess.Popen[bytes]) -> None:
            while received:
                number = received.pop(0)
                if witness and not witness.has_seen(number):
                    job.send_signal(number)

        yield pass_on


class _Witness(subprocess.Popen[bytes]):
    def __init__(self, numbers: list[int]) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(n)) for n in numbers)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.stdout
        self._pipe = self.stdout.fileno()
        self._seen: list[int] = []
        os.read(self._pipe, 1)

    def has_seen(self, number: int) -> bool:
        while number not in self._seen:
            is_ready = select.select([self._pipe], [], [], _SECONDS_FOR_THE_WITNESS)[0]
            if not (is_ready and (told := os.read(self._pipe, 64))):
                return False
            self._seen += told
        self._seen.remove(number)
        return True
