"""Decides whose fault an exception is, and words it."""

import bdb
import contextlib
import dataclasses
import errno
import re
import sys
import traceback
import unittest

import torch

from ..core.boundary import is_our_own
from ..core.errors import (
    BadWorkload,
    BrokenEnvironment,
    CannotEmulate,
    CannotRunHere,
    FaultyLaunch,
    causes_of,
    describe_error,
)
from ..core.failure import Failure, FailureKind
from ..core.plumbing.files import PACKAGE_FOLDER
from ..core.plumbing.text import clip
from ..core.result import DETAIL_LIMIT, Result, Status
from .ranks.agreement import RaisedOnOtherRank, stand_in_for
from .runs.program import NoGenerator, call_in_turn, run_program

_SYSTEM_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENOMEM, errno.EIO}
# These classes are given by package and name, because most come from libraries that need not be
# installed. The name alone would also match a class of the user's own.
_ENVIRONMENT_ERRORS = {
    "builtins": {"ConnectionError"},
    "socket": {"gaierror"},
    "ssl": {"SSLError"},
    "urllib": {"URLError"},
    **{client: {"HTTPError"} for client in ("urllib3", "httpx", "httpx2")},
    "requests": {"RequestException"},
    "huggingface_hub": {"HfHubHTTPError", "LocalEntryNotFoundError"},
    "torch": {"InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton"},
}
_ENVIRONMENT_MESSAGES = re.compile(
    r"No space left on device|Disk quota exceeded|Killed signal terminated program"
    r"|virtual memory exhausted|(Python|omp)\.h'?:? (No such file|file not found)"
    r"|cannot open shared object file|version `GLIBC\w*_[\d.]+' not found|DLL load failed"
    # A GPU's toolchain or driver.
    r"|CUDA_HOME environment variable is not set|Failed to find C(\+\+)? compiler"
    r"|libcuda\.so(\.1)? cannot( be)? found|Intel GPU driver is not properly installed"
    r"|(_utils|__triton_launcher)\.c(pp)?'.* returned non-zero exit status"
    r"|cuda(_runtime(_api)?)?\.h'?:? (No such file|file not found)|cannot find -lcuda"
    r"|device\(s\) is/are busy or unavailable|driver version is insufficient"
    r"|Found no NVIDIA driver|No CUDA GPUs are available"
    # transformers hides why a download failed. torchvision checks what it got.
    r"|does not appear to have (a file|files) named|invalid hash value"
)
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    # As in "NPU out of memory", "CUDA driver error: out of memory" and "Triton Error [CUDA]: ...".
    r"|\b[A-Z]{3,4}( backend|( driver)? error:|\]:( +Code: \d+, Mess+age:)?)? out of memory"
    r"|_ALLOC_FAILED|_ALLOCATION_FAILED|_ERROR_OUT_OF_(DEVICE_)?MEMORY"
)
_ONLY_ON_A_GPU = re.compile(
    r"not implemented for '(BFloat16|Half|ComplexHalf|Float8\w+)'|Unsupported dtype (BFloat16|Half)"
    r"|with arguments from the '\w*CPU' backend"
)
_EMULATED = "CUDA was emulated: Inductor's kernels for an H100 ran on the CPU, and no GPU was used"
_RECOMPILE_LIMIT = re.compile(r"the (\w+) cache size limit \(currently set to (\d+)\)")
_HINTS = re.compile(r"\s{0,9}Set TORCHDYNAMO_VERBOSE=1 .*")


def result_of_exception(error: BaseException, blame: Status) -> Result:
    """The status is `blame`, unless the error asks for a skip or shows that the machine failed."""
    error = _as_the_model_raised_it(error)
    if isinstance(error, RaisedOnOtherRank):
        return stand_in_for(error.rank, blame)
    if isinstance(error, CannotRunHere | unittest.SkipTest) or _is_pytests_skip(error):
        return Result(Status.SKIPPED, str(error))
    if isinstance(error, BadWorkload):
        failure = Failure(FailureKind.BAD_WORKLOAD, facts={"part": error.part})
        return Result(Status.MODEL_FAIL_TO_LOAD, str(error), failure=failure)
    if isinstance(error, NoGenerator):
        failure = Failure(FailureKind.BAD_WORKLOAD, facts={"part": "program"})
        return Result(blame, str(error), failure=failure)
    if isinstance(error, bdb.BdbQuit):
        return Result(Status.INFRA_ERROR, "the debugger quit; for a prompt, run with -s and no -n")
    detail = _traceback(error)
    for cause in causes_of(error):
        if _is_environmental(cause, blame):
            reason = str(cause) if isinstance(cause, BrokenEnvironment) else describe_error(cause)
            return Result(Status.INFRA_ERROR, reason, detail)
        if isinstance(cause, FaultyLaunch):
            fault = cause.failure
            if blame is Status.FAIL_TO_RUN:
                return Result(Status.FAIL_ACCURACY, str(cause), "", fault, kernel=fault.kernel)
            # In an eager run, the kernel is the model's own, and the traceback shows its launch.
            return Result(blame, str(cause), detail, fault)
    if is_our_own(error) and not out_of_memory(error):
        return Result(
            Status.INFRA_ERROR, f"the check itself failed: {describe_error(error)}", detail
        )
    status, reason = Status.OOM if out_of_memory(error) else blame, describe_error(error)
    failure = Failure(FailureKind.ERROR, facts={"error": reason})
    # Dynamo's own message would name only the flag that we set to forbid fallbacks.
    if limit := next(filter(None, map(_RECOMPILE_LIMIT.search, map(str, causes_of(error)))), None):
        failure = Failure(FailureKind.RECOMPILE_LIMIT, facts={"setting": limit[1]})
        reason = (
            f"a function needs more graphs than torch._dynamo.config.{limit[1]} ({limit[2]}) "
            "allows; TORCH_LOGS=recompiles says why"
        )
    return Result(status, reason, detail, failure if status.is_failure else None)


def as_emulated(result: Result) -> Result:
    """Neither the model nor the compiler is at fault for an operator that the CPU lacks."""
    if _ONLY_ON_A_GPU.search(result.error_text):
        reason = str(CannotEmulate(f"the CPU lacks an operator: {result.error_text}"))
        result = Result(Status.INFRA_ERROR, reason, result.detail)
    if result.status in (Status.INFRA_ERROR, Status.SKIPPED):
        return result
    return dataclasses.replace(result, notes=[*result.notes, _EMULATED])


def out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in causes_of(error)
    )


def _as_the_model_raised_it(error: BaseException) -> BaseException:
    """Python turns a StopIteration into a RuntimeError as it leaves our generator of calls."""
    cause = error.__cause__
    frames = cause.__traceback__ if isinstance(cause, StopIteration) else None
    if cause and frames and frames.tb_frame.f_code in (call_in_turn.__code__, run_program.__code__):
        return cause
    return error


def _is_pytests_skip(error: BaseException) -> bool:
    """pytest is looked up rather than imported: only a user's file brings it into this process."""
    pytest = sys.modules.get("pytest")
    return pytest is not None and isinstance(error, pytest.skip.Exception)


def _is_environmental(error: BaseException, blame: Status) -> bool:
    # In the compiled run, a missing file or module may be one that the compiler failed to write.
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


def _traceback(error: BaseException) -> str:
    """The traceback, without this package's frames at its start unless the error is ours."""
    frames, ours = error.__traceback__, is_our_own(error)
    while frames and frames.tb_next and not ours:
        file = frames.tb_frame.f_code.co_filename
        if not (file.startswith(str(PACKAGE_FOLDER)) or file == contextlib.__file__):
            break
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return _HINTS.sub("", clip(text, DETAIL_LIMIT)).rstrip()
