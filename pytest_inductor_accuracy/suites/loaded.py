"""From a job to its workload, through the loader of its suite."""

import importlib
import importlib.util
from dataclasses import dataclass, field

from pytest_inductor_accuracy.errors import BrokenEnvironment, CannotRunHere
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.suites.catalog import why_too_old
from pytest_inductor_accuracy.workload import Workload


@dataclass(frozen=True)
class Loaded:
    workload: Workload
    source: str
    # Known never to write to its parameters, so that all runs can share one copy of them.
    read_only_weights: bool = False
    trains_in_train_mode: bool = True
    multiplier: float | None = None
    notes: list[str] = field(default_factory=list)


def load(job: Job) -> Loaded:
    loader = job.cell.suite if job.cell.built_in else "own_models"
    loaded: Loaded = importlib.import_module(f"{__package__}.{loader}").load(job)
    return loaded


def require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise CannotRunHere(f"{library} is not installed: pip install {library}")
    if problem := why_too_old(library):
        raise BrokenEnvironment(problem)
