"""Decides whose fault an exception is, and words it."""

import contextlib
import errno
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from pytest_inductor_accuracy.errors import BrokenEnvironment, CannotRunHere
from pytest_inductor_accuracy.result import DETAIL_LIMIT, Result, Status
from pytest_inductor_accuracy.text import clip

Announce = Callable[[str], None]

_OWN_FOLDER = str(Path(__file__).parent.parent)
_SYSTEM_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENOMEM, errno.EIO}
# By package and name, as most come from libraries that need not be installed. The name alone
# would also match a class of the user's own.
_ENVIRONMENT_ERRORS = {
    "builtins": {"ConnectionError"},
    "socket": {"gaierror"},
    "ssl": {"SSLError"},
    "urllib": {"URLError"},
    **{client: {"HTTPError"} for client in ("urllib3", "httpx", "httpx2")},
    "requests": {"RequestException"},
    "huggingface_hub": {"HfHubHTTPError", "LocalEntryNotFoundError"},
    "torch": {"InvalidCxxCompiler", "TritonMissing"},
}
_ENVIRONMENT_MESSAGES = re.compile(
    r"No space left on device|Disk quota exceeded|Killed signal terminated program"
    r"|virtual memory exhausted|(Python|omp)\.h'?:? (No such file|file not found)"
    r"|cannot open shared object file|version `GLIBC\w*_[\d.]+' not found|DLL load failed"
)
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(CUDA|HIP|XPU)( error:)? out of memory|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"
)
_RECOMPILE_LIMIT = re.compile(r"the (\w+) cache size limit \(currently set to (\d+)\)")
_HINTS = re.compile(r"\s{0,9}Set TORCHDYNAMO_VERBOSE=1 .*")


class CellEnded(Exception):
    """Carries the result of a cell that cannot go on."""

    def __init__(self, result: Result) -> None:
        self.result = result


@contextlib.contextmanager
def stage(announce: Announce, name: str, blame: Status) -> Iterator[None]:
    """A phase of the check, whose exceptions get the status `blame` unless the machine failed."""
    announce(name)
    try:
        yield
    except CellEnded:
        raise
    except BaseException as error:  # sys.exit() and pytest.skip() in a model are not Exceptions.
        raise CellEnded(diagnose_exception(error, blame)) from None


def diagnose_exception(error: BaseException, blame: Status) -> Result:
    if isinstance(error, CannotRunHere) or _is_pytests_skip(error):
        return Result(Status.SKIPPED, str(error))
    detail = _traceback(error)
    for cause in _causes(error):
        if _is_environmental(cause, blame):
            reason = str(cause) if isinstance(cause, BrokenEnvironment) else headline(cause)
            return Result(Status.INFRA_ERROR, reason, detail)
    reason = _recompile_limit_reached(error) or headline(error)
    return Result(Status.OOM if out_of_memory(error) else blame, reason, detail)


def out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in _causes(error)
    )


def headline(error: BaseException) -> str:
    """One line: the type, the start of the message, and a C++ compiler's first complaint."""
    message = str(error)
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if complaint := re.search(r":\d+:\d+: (?:fatal )?(error: .*)", message):
        text += f": {complaint[1]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")[:400]


def _is_pytests_skip(error: BaseException) -> bool:
    """Only the user's file imports pytest into a cell's process."""
    pytest = sys.modules.get("pytest")
    return pytest is not None and isinstance(error, pytest.skip.Exception)


def _recompile_limit_reached(error: BaseException) -> str | None:
    """Dynamo's own message names only the flag by which the plugin forbids a fallback to eager."""
    for cause in _causes(error):
        if limit := _RECOMPILE_LIMIT.search(str(cause)):
            return (
                f"a function needs more graphs than torch._dynamo.config.{limit[1]} ({limit[2]}) "
                "allows; TORCH_LOGS=recompiles says why"
            )
    return None


def _is_environmental(error: BaseException, blame: Status) -> bool:
    # While compiling, a missing file or module is as likely one that the compiler failed to write.
    if blame is not Status.FAIL_TO_RUN and isinstance(
        error, ModuleNotFoundError | FileNotFoundError | PermissionError
    ):
        return True
    return (
        isinstance(error, BrokenEnvironment)
        or any(
            cls.__name__ in _ENVIRONMENT_ERRORS.get(cls.__module__.partition(".")[0], ())
            for cls in type(error).__mro__
        )
        or (isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS)
        or _ENVIRONMENT_MESSAGES.search(str(error)) is not None
    )


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        context = None if cause.__suppress_context__ else cause.__context__
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or context


def _traceback(error: BaseException) -> str:
    """From the first frame that is the model's or the compiler's."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        file = frames.tb_frame.f_code.co_filename
        if not (file.startswith(_OWN_FOLDER) or file == contextlib.__file__):
            break
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return _HINTS.sub("", clip(text, DETAIL_LIMIT)).rstrip()
