"""Finds the layer at which a compiled model goes wrong, and the smallest part that fails alone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..check.narrowing.reruns import Rerun, check_of, check_of_part, try_compiled
from ..check.phases import CheckEnded
from ..check.strict import StrictCheck
from ..check.subject import Subject
from ..compiler.dynamo import uncompiled
from ..core.result import Result
from ..tensors.calls import invoke
from ..tensors.leaves import COMPILED_STEP

_TAP = "tapped_output"

Part = tuple[str, StrictCheck, Rerun]


def modules_that_run(subject: Subject) -> list[str]:
    """The paths of the submodules that a call runs, in the order in which they last finish."""
    instance = subject.instance()
    finished: list[str] = []
    for path, module in instance.model.named_modules():
        module.register_forward_hook(lambda *_, path=path: finished.append(path))
    with torch.no_grad(), uncompiled(), subject.device.autocast(subject.precision.autocast):
        invoke(instance.model, instance.calls[0])
    return [path for path in reversed(dict.fromkeys(reversed(finished))) if path]


def first_wrong_layer(subject: Subject, order: Sequence[str], whole: Rerun) -> str | None:
    """The path of the first layer with a wrong output, state or gradient, if one is found.

    The whole model is compiled for this, because some faults vanish when a layer is compiled alone.
    """
    if not order or not whole.wrong:
        return None
    if any(name.startswith("output") for name in whole.wrong):
        return _first_wrong_output(subject, order)
    owners = [
        path for path in order if any(_owner(name) == _state_name(path) for name in whole.wrong)
    ]
    # The backward pass runs from the last layer to the first.
    backward = all(name.endswith(".grad") for name in whole.wrong)
    return owners[-1 if backward else 0] if owners else None


def failing_parts(
    subject: Subject, order: Sequence[str], layer: str | None, failure: Result
) -> Iterator[Part]:
    """Yield submodules that fail when compiled alone, each smaller than the one before."""
    if layer is None:
        parent = ""
        while part := _first_failing(subject, _outermost_within(parent, order), failure):
            yield part
            parent = part[0]
    else:
        around = [path for path in order if f"{layer}.".startswith(f"{path}.")]
        if part := _first_failing(subject, sorted(around, key=len, reverse=True), failure):
            yield part


def _first_failing(subject: Subject, paths: Sequence[str], failure: Result) -> Part | None:
    for path in paths:
        check = check_of_part(subject, path)
        if check is not None and (trial := try_compiled(check)).repeats(failure):
            return path, check, trial
    return None


def _outermost_within(parent: str, order: Sequence[str]) -> list[str]:
    inside = [path for path in order if path.startswith(f"{parent}.") or not parent]
    return [path for path in inside if not any(path.startswith(f"{o}.") for o in inside)]


def _first_wrong_output(subject: Subject, order: Sequence[str]) -> str | None:
    """Find the first module whose output is wrong.

    A hook stores each module's output in an attribute, which the check compares as model state.
    """
    instance = subject.instance()
    model = instance.model
    for path in order:
        model.get_submodule(path).register_forward_hook(_keep_output)
    with contextlib.suppress(CheckEnded):
        tapped = check_of(subject, model, subject.calls, instance.loss, subject.workload.compile)
        wrong = set(try_compiled(tapped).wrong)
        # Keeping the outputs changes what is fused, so the fault may be gone.
        if any(name.startswith("output") for name in wrong):
            return next((path for path in order if _state_name(path, _TAP) in wrong), None)
    return None


def _keep_output(module: torch.nn.Module, args: Any, output: Any) -> None:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple) and output:
        output = output[0]
    if isinstance(output, torch.Tensor):
        setattr(module, _TAP, output.detach().clone())


def _owner(name: str) -> str:
    return name.removesuffix(".grad").rpartition(".")[0]


def _state_name(*path: str) -> str:
    return ".".join(["model", *path]).replace(COMPILED_STEP, "")
