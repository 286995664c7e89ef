"""Loads a function that a user decorated with `accuracy_model`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.boundary import hands_over
from ..core.errors import BadWorkload
from ..core.job import Job
from ..core.workload import DECLARATION_ATTRIBUTE, Declaration, Loaded, Workload


def load(job: Job) -> Loaded:
    assert job.file and job.module
    function = getattr(_import(job.module, Path(job.file)), job.cell.model)
    return build(job, functools.partial(function))


def build(job: Job, builder: "functools.partial[Any]") -> Loaded:
    """`builder` is the declared function, with its parameters and fixtures."""
    workload = _workload_of(builder, job.cell.model)
    declared: Declaration = getattr(builder.func, DECLARATION_ATTRIBUTE)
    notes = []
    if declared.multiplier is not None and job.cell.config.protocol == "strict":
        notes.append(f"multiplier {declared.multiplier:g}: {declared.reason or 'no reason given'}")
    return Loaded(workload, job.cell.suite, multiplier=declared.multiplier, notes=notes)


@hands_over
def _workload_of(builder: Callable[[], Any], name: str) -> Workload:
    workload = builder()
    if not isinstance(workload, Workload):
        raise BadWorkload(
            f"{name} must return a Workload, not {type(workload).__name__}", "builder"
        )
    return workload


@hands_over
def _import(name: str, file: Path) -> ModuleType:
    """Import the user's test file by its module name, or by its path if the name does not find it.

    Under pytest's `--import-mode=importlib`, the name need not be importable.
    """
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is not None and spec.origin and Path(spec.origin).resolve() == file.resolve():
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
