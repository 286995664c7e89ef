"""Builds a job's workload with the loader of its suite."""

import dataclasses
import importlib
import importlib.util
from typing import Protocol, cast, runtime_checkable

from ..catalog import upstream_rules, why_too_old
from ..core.errors import BrokenEnvironment, CannotRunHere
from ..core.job import Job
from ..core.workload import Loaded
from . import own_models

# Beside a torch that was built from source, libraries are installed without what they depend on.
_IMPORTED_BY = {"timm": ("torchvision",)}


@runtime_checkable
class Loader(Protocol):
    """What the module `suites/<name>.py` of a built-in suite provides."""

    def load(self, job: Job) -> Loaded:
        """Build the job's model and inputs. The check has seeded torch, and casts them afterwards.

        It must apply the configuration's `batch_size`, `scale` and `pretrained` itself.
        Raise CannotRunHere to skip the cell, or BrokenEnvironment to blame the installation.
        """

    def known_names(self) -> list[str]:
        """The names that the suite can build besides those in its list."""


def loader_of(suite: str) -> Loader:
    return cast(Loader, importlib.import_module(f"{__package__}.{suite}"))


def load(job: Job) -> Loaded:
    if not job.cell.built_in:
        return own_models.load(job)
    in_eval = job.cell.config.protocol == "upstream" and upstream_rules(job.cell).eval_mode
    loaded = loader_of(job.cell.suite).load(job)
    return dataclasses.replace(loaded, trains_in_train_mode=not in_eval)


def require(library: str) -> None:
    """Raise if a model library is missing or too old. Loaders call this before importing it."""
    for needed in (library, *_IMPORTED_BY.get(library, ())):
        if importlib.util.find_spec(needed) is None:
            raise CannotRunHere(f"{needed} is not installed: pip install {needed}")
    if problem := why_too_old(library):
        raise BrokenEnvironment(problem)
