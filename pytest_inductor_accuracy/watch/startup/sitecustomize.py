"""Python runs this at the start of each process of a watched job. It then runs the job's own."""

import os
import sys

from inductor_accuracy_tripwire import Tripwire  # type: ignore[import-not-found]

_ORDERS = os.environ.get("INDUCTOR_ACCURACY_WATCH")


def _start() -> bool:
    from pytest_inductor_accuracy.watch.whole_process import start_watching

    return start_watching(str(_ORDERS))


def _complain(error: Exception) -> None:
    """This Python may lack the package, so nothing of it is used here."""
    import contextlib
    import json
    from pathlib import Path

    problem = f"{sys.executable} could not be watched: {type(error).__name__}: {error}"
    with contextlib.suppress(OSError):
        path = Path(json.loads(str(_ORDERS))["scratch"], f"{os.getpid()}.problem")
        path.write_bytes(problem.encode(errors="replace"))


def _hand_over() -> None:
    """Makes the import that is under way give what it would have given without this file."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


if _ORDERS:
    Tripwire(_start, _complain).lay()
_hand_over()
