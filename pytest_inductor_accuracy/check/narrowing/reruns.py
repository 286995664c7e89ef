"""Checks a model, or a part of it, again, and says whether it fails as the cell did."""

import contextlib
import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from ...compiler.dynamo import uncompiled
from ...core.result import Result, Status
from ...core.signatures import fail_alike
from ...core.workload import Inputs, Workload
from ...tensors.copies.copier import Copier
from ..check_options import CheckOptions
from ..compare.comparison import Comparison
from ..phases import CheckEnded, blaming
from ..runs.call_planning import dynamic_dimensions
from ..runs.recorder import observe
from ..runs.sharing import SharedRuns
from ..strict import StrictCheck, prepare_strict
from ..subject import Calls, Subject, build_subject


class CardSpoilt(BaseException):
    """Ends a step of the diagnosis. It is no `Exception`, since torch's bisector catches those."""


@dataclass(frozen=True)
class Rerun:
    """The outcome of one more compiled run."""

    result: Result
    # None if it raised.
    comparison: Comparison | None = None

    @property
    def wrong(self) -> tuple[str, ...]:
        """The names of the values that were out of bounds."""
        return tuple(each.key[1] for each in self.comparison.mismatches) if self.comparison else ()

    def repeats(self, failure: Result) -> bool:
        """Whether it failed in the same way. Taking any failure could lead a search astray."""
        if failure.status is Status.CRASH:  # Corrupted memory shows in many ways.
            return self.result.status is not Status.PASS
        return fail_alike(self.result, failure)


def try_compiled(check: StrictCheck, **changes: Any) -> Rerun:
    """Compile and compare once more, with `changes` made to the configuration."""
    return try_with(check, reconfigured(check.subject.options, **changes))


def try_with(check: StrictCheck, options: CheckOptions) -> Rerun:
    if check.subject.device.is_broken():  # Every trial would now fail, whatever it tried.
        raise CardSpoilt("a kernel's fault left the GPU unusable, so the diagnosis cannot go on")
    compiler = check.compiler(options)
    try:
        with blaming(Status.FAIL_TO_RUN), compiler.active():
            run = check.run_compiled(compiler)
    except CheckEnded as ended:
        return Rerun(ended.result)
    comparison = check.compare(run)
    return Rerun(Result(Status.FAIL_ACCURACY if comparison.fails else Status.PASS), comparison)


def reconfigured(options: CheckOptions, **changes: Any) -> CheckOptions:
    """With another configuration. It reuses no compiled graph, so every trial really compiles."""
    config = dataclasses.replace(options.config, **changes)
    return dataclasses.replace(options, config=config, graph_cache_key=None)


def check_of(
    whole: Subject, model: torch.nn.Module, calls: Calls, loss: Any = None, compile: Any = None
) -> StrictCheck:
    """A check of another model with the options of `whole`. Raises CheckEnded if eager fails."""
    loaded = dataclasses.replace(
        whole.loaded,
        workload=Workload(model, calls[0], calls[1:], loss, compile),
        trains_in_train_mode=any(module.training for module in model.modules()),
    )
    # The captured inputs already have the layouts that they had within the whole model.
    options = reconfigured(whole.options, channels_last=False)
    subject = build_subject(lambda: loaded, options)
    if whole.dynamic is not None and len(calls) == len(whole.calls):  # It replays a variation.
        dynamic = whole.dynamic
        if dynamic and calls is not whole.calls:  # A part has inputs of its own.
            dynamic = dynamic_dimensions(calls)
        subject = dataclasses.replace(subject, dynamic=dynamic, manners=whole.manners)
    return prepare_strict(subject, SharedRuns())


def check_of_part(whole: Subject, path: str) -> StrictCheck | None:
    """A check of one submodule on the inputs that it gets in eager, if it can run alone."""
    instance = whole.instance()
    calls: Calls = []
    started: list[int] = []

    def capture(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if started:  # Only its first use in each of the model's calls.
            started.clear()
            calls.append(Copier().copy(_as_inputs(module, args, kwargs)))

    instance.model.register_forward_pre_hook(lambda module, args: started.append(1))
    instance.model.get_submodule(path).register_forward_pre_hook(capture, with_kwargs=True)
    with contextlib.suppress(Exception):
        with uncompiled():
            observe(whole, instance)
        return check_of(whole, whole.instance().model.get_submodule(path), calls)
    return None


def _as_inputs(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    if not kwargs:
        return args
    return {**dict(zip(inspect.signature(module.forward).parameters, args, strict=False)), **kwargs}
