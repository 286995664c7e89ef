"""The comparison of the upstream protocol, which is that of `torch._dynamo.utils.same`."""

import inspect
from collections.abc import Iterator
from typing import Any

from ...compiler.internals import harness_function
from ...core.errors import describe_error
from ...core.failure import FailureKind
from ...numerics.figures import rmse_line
from ...numerics.rule import Yardstick
from ...tensors.leaves import tensors_in
from ...tensors.subclasses import has_plain_storage
from ..runs.upstream_steps import ITERATIONS
from .comparison import Mismatch


def disagreement(eager: Any, run: Any, fp64: Any, **options: Any) -> Mismatch | None:
    """None if torch's `same` accepts the run; otherwise the first value that it rejects."""
    if _complaint(eager, run, fp64, options) is None:
        return None
    name, evidence = next(_rejected("output", eager, run, fp64, options))
    return Mismatch((ITERATIONS - 1, name), FailureKind.WRONG_VALUES, "is out of bounds", evidence)


def _rejected(
    name: str, eager: Any, run: Any, fp64: Any, options: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """Rejected values, innermost first."""
    complaint = _complaint(eager, run, fp64, options)
    if complaint is None:
        return
    keys: list[Any] = []
    if isinstance(eager, dict) and isinstance(run, dict) and eager.keys() == run.keys():
        keys = sorted(eager, key=str)
    elif isinstance(eager, list | tuple) and isinstance(run, list | tuple):
        keys = list(range(len(eager))) if len(eager) == len(run) else []
    for key in keys:
        precise = None if fp64 is None else fp64[key]
        yield from _rejected(f"{name}[{key!r}]", eager[key], run[key], precise, options)
    yield name, complaint


def _complaint(eager: Any, run: Any, fp64: Any, options: dict[str, Any]) -> str | None:
    complaints = []

    def note(message: str, *args: Any) -> None:
        # torch's own format has five decimals, which prints most float32 errors as 0.00000.
        complaints.append(rmse_line(*args[:6]) if message.startswith("RMSE") else message % args)

    same = harness_function("same")
    # If this torch takes other arguments, the error is ours and says nothing about the run.
    call = inspect.signature(same).bind(eager, run, fp64, log_error=note, **options)
    try:
        if same(*call.args, **call.kwargs):
            return None
    except Exception as error:
        return f"the comparison raised {describe_error(error)}"
    return complaints[0] if complaints else "cosine similarity is below 0.99"


def largest_relative_errors(eager: Any, run: Any, fp64: Any) -> tuple[float | None, float | None]:
    """The errors of compiled and of eager in the largest float result. They are only reported."""
    runs = [dict(tensors_in(results)) for results in (eager, run, fp64)]
    paired = [
        name
        for name, tensor in runs[0].items()
        if tensor.is_floating_point()
        and has_plain_storage(tensor)
        and not name.startswith("['parameters']")
        and all(name in other and other[name].shape == tensor.shape for other in runs)
    ]
    if not paired:
        return None, None
    largest = max(paired, key=lambda name: runs[0][name].numel())
    plain, compiled, precise = (tensors[largest].detach().cpu().flatten() for tensors in runs)
    stick = Yardstick.for_tensor(precise, plain)[0]
    return stick.relative(stick.measure(compiled)), stick.relative(stick.eager_deviation)
