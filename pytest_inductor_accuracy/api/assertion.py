"""The whole check as one call, in the caller's process. Importing this does not import torch."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ..core.configuration import AS_GIVEN
from ..core.errors import NO_FIT, BadWorkload, InputError, UnfitPackage, describe_error
from ..core.pausing import watching_paused
from ..core.plumbing.credentials import known_credentials
from ..core.plumbing.text import for_terminal
from ..core.result import Result, Status
from ..core.workload import Inputs, Workload, check_multiplier

_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Passed:
    """How sensitive the check was, for a model that passed.

    Attributes:
        resolution: The relative error at which the least sensitive output would have failed. None
            if no floating-point output or gradient was compared.
        notes: Observations that are no failure, such as a changed stride.
        kernel_coverage: The share of kernel calls that were checked. None without the kernel check,
            or if Inductor called no kernel.
        kernel_resolution: The relative error at which 95% of the checked buffers would have failed.
    """

    resolution: float | None
    notes: list[str]
    kernel_coverage: float | None = None
    kernel_resolution: float | None = None


def assert_compiles_accurately(
    model: Callable[..., Any],
    inputs: Inputs,
    *,
    more_inputs: Sequence[Inputs] = (),
    loss: Callable[[Any], Any] | None = None,
    compile: Callable[[Any], Any] | None = None,
    program: Callable[..., Iterator[Any]] | None = None,
    mode: str = "inference",
    dtype: str = AS_GIVEN,
    shape: str = "static",
    wrapper: str = "default",
    device: Any = None,
    backend: str | Callable[..., Any] = "inductor",
    multiplier: float | None = None,
    explore: bool = False,
    kernel_check: bool = True,
    emulate: str | None = None,
) -> Passed:
    """Compile a copy of the model, and compare it with an eager run in float64.

    The model, the inputs, the random state and torch's settings are left as they were. Since those
    are shared by the whole process, calls from several threads take turns, and a model that draws
    random numbers cannot be checked while another thread draws from torch's generator. Dynamo is
    reset, so functions that you compiled earlier compile again. Inside `torch.autocast`, the model
    runs under that autocast. A pass in which little was checked gives a warning.

    If the model communicates over a process group, each of those ranks must make this call. They
    then all return, or all raise the same error, which names the rank that found it.

    Args:
        model, inputs, more_inputs, loss, compile, program: As for `Workload`.
        mode: "inference" or "training".
        dtype: "as_given", or "float32", "bfloat16", "float16", "amp_bf16" or "amp_fp16".
        shape: "static" or "dynamic".
        wrapper: "default", "cpp" or "aoti".
        device: Where the model's copy and the inputs move. By default they stay where they are.
        backend: A backend for torch.compile: its name, "module:function", or the function.
        multiplier: How many times eager's error the compiled model may have.
        explore: Whether to also try other sizes, layouts, values and orders of calls.
        kernel_check: Whether to also check each kernel, and the rewrites before them.
        emulate: "cuda" runs Inductor's Triton kernels for an H100 on the CPU.

    Raises:
        AssertionError: For any failing status, with the evidence. In a debugger, the locals
            `compiled`, `eager` and `reference` hold the first wrong value.
        RuntimeError: If the machine or the check itself failed, or the check is incompatible with
            this torch, so that there is no verdict.
        TypeError, ValueError: If an argument is wrong.
    """
    __tracebackhide__ = True
    workload = Workload(model, inputs, more_inputs, loss, compile, program)
    check_multiplier(multiplier)
    axes = {"mode": mode, "dtype": dtype, "shape": shape, "wrapper": wrapper}
    with _ONE_AT_A_TIME, watching_paused():
        try:
            from ..check.proof import check_with_proof
            from ..check.ranks.agreement import Precedence, as_a_team, precedence
            from .keywords import options_from_keywords
            from .shared_verdict import shared_verdict
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"{NO_FIT}: {describe_error(error)}") from error
        with as_a_team() as team:
            try:
                options = options_from_keywords(
                    workload, axes, device, backend, explore, kernel_check, emulate
                )
            except (TypeError, ValueError) as error:
                if team and (refusal := shared_verdict(team, error, Precedence.FAILURE)):
                    raise refusal from error
                raise
            result, evidence = check_with_proof(workload, options, multiplier)
        result = result.without_credentials(known_credentials()).clipped()
        verdict = _verdict(result, evidence.error)
        if team:
            verdict = shared_verdict(team, verdict, precedence(result))
    if verdict is not None:
        if verdict is evidence.error:
            raise verdict
        _fail(verdict, evidence.error, *evidence.values)
    for caution in result.cautions:
        warnings.warn(for_terminal(str(caution)), stacklevel=2)
    notes = list(map(str, result.notes))
    return Passed(result.resolution, notes, result.kernel_coverage, result.kernel_resolution)


def _verdict(result: Result, error: BaseException | None) -> BaseException | None:
    """What to raise."""
    if isinstance(error, UnfitPackage):  # A cell is skipped, but here the keywords were asked for.
        return InputError(str(error))
    # A skip is the model's own request to its test runner.
    if error and (result.status is Status.SKIPPED or type(error) is BadWorkload):
        return error
    if result.status is Status.INFRA_ERROR:
        return RuntimeError(for_terminal(result.reason))
    return None if result.status is Status.PASS else AssertionError(_message(result, error))


def _message(result: Result, error: BaseException | None) -> str:
    # An exception is chained, so its traceback need not be part of the text.
    detail = "" if error and not result.kernel else result.detail
    first, _, rest = detail.partition("\n")
    lines = [
        f"{result.status}: {result.reason}",
        *map(": ".join, result.leads),
        rest if result.reason.startswith(first) else detail,
        *(f"note: {n}" for n in result.notes),
    ]
    return for_terminal("\n".join(filter(None, lines)))


def _fail(
    verdict: BaseException,
    cause: BaseException | None,
    compiled: Any = None,
    eager: Any = None,
    reference: Any = None,
) -> NoReturn:
    # In a debugger, `compiled`, `eager` and `reference` hold the first wrong value.
    raise verdict from cause
