"""Checks a model, or a part of it, again, and says whether it fails as the cell did."""

import contextlib
import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from pytest_inductor_accuracy.causes import normalised_error
from pytest_inductor_accuracy.check.copying import Copier
from pytest_inductor_accuracy.check.faults import CellEnded, stage
from pytest_inductor_accuracy.check.observation import observe
from pytest_inductor_accuracy.check.strict import StrictCheck
from pytest_inductor_accuracy.check.subject import Calls, Subject
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.workload import Inputs, Workload


def quietly(phase: str) -> None:
    """The step's own name stays the phase."""


@dataclass(frozen=True)
class Trial:
    result: Result
    # The names of the values that were out of bounds.
    wrong: tuple[str, ...] = ()

    def repeats(self, failure: Result) -> bool:
        """A search that accepted any failure could drift to another."""
        if failure.status is Status.CRASH:  # Corrupted memory shows in many ways.
            return self.result.status is not Status.PASS
        if self.result.status is not failure.status:
            return False
        raised = failure.status is Status.FAIL_TO_RUN
        return not raised or normalised_error(self.result) == normalised_error(failure)


def try_compiled(check: StrictCheck, **changes: Any) -> Trial:
    """`changes` are to the cell's configuration."""
    compiler = check.compiler(reconfigured(check.subject.job, **changes))
    try:
        with stage(quietly, "", Status.FAIL_TO_RUN), compiler.active():
            run = check.run_compiled(compiler)
    except CellEnded as ended:
        return Trial(ended.result)
    wrong = tuple(mismatch.key[1] for mismatch in check.judge(run).mismatches)
    return Trial(Result(Status.FAIL_ACCURACY if wrong else Status.PASS), wrong)


def reconfigured(job: Job, **changes: Any) -> Job:
    """It shares no run and no graph, since its id would no longer say what it is."""
    cell = dataclasses.replace(job.cell, config=dataclasses.replace(job.cell.config, **changes))
    return dataclasses.replace(job, cell=cell, reuse=False, shared_runs=None)


def check_of(whole: Subject, model: torch.nn.Module, calls: Calls, loss: Any = None) -> StrictCheck:
    """For another model under the conditions of `whole`. It raises CellEnded if eager fails."""
    loaded = dataclasses.replace(
        whole.loaded,
        workload=Workload(model, calls[0], calls[1:], loss),
        trains_in_train_mode=any(module.training for module in model.modules()),
    )
    job = reconfigured(whole.job, channels_last=False)  # The layouts are as they were captured.
    return StrictCheck(Subject(job, lambda job: loaded, whole.dtype), quietly)


def check_of_part(whole: Subject, path: str) -> StrictCheck | None:
    """The submodule on what it receives in eager; None if it cannot run on its own."""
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
        with torch.compiler.set_stance("force_eager"):
            observe(whole, instance)
        return check_of(whole, whole.instance().model.get_submodule(path), calls)
    return None


def _as_inputs(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    if not kwargs:
        return args
    return {**dict(zip(inspect.signature(module.forward).parameters, args, strict=False)), **kwargs}
