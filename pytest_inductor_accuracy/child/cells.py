"""Joins a job to the check: its suite's loader, its options, and the runs that it may share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from .. import catalog
from ..check.check_options import CheckOptions
from ..check.explore.changes import varied
from ..check.explore.trials import NoteVariation
from ..check.phases import Announce, CheckEnded, Evidence, announce_nothing
from ..check.pipeline import NoteVerdict, check_loaded, open_subject
from ..check.proof import Proofs
from ..check.runs.sharing import SharedRuns
from ..check.strict import StrictCheck, prepare_strict
from ..check.subject import Subject
from ..compiler.seeding import seed_everything
from ..core.job import Job
from ..core.result import Result
from ..core.variation import Variation
from ..core.workload import Loaded
from ..suites import own_models
from ..suites.loaders import load
from .disk_runs import DiskRuns
from .sample_search import check_samples

Loader = Callable[[Job], Loaded]
T = TypeVar("T")


def with_loader(job: Job, folder: Path, work: Callable[[Loader], T]) -> T:
    """Do the work while the model's fixtures, if it has any, are set up."""
    if job.pytest_setup is None:
        return work(load)
    from .fixtures import run_with_fixtures

    seed_everything(job.seed)  # A fixture may build the model.
    done: T = run_with_fixtures(
        job, folder, lambda builder: work(lambda job: own_models.build(job, builder()))
    )
    return done


def check_cell(
    job: Job,
    announce: Announce = announce_nothing,
    loader: Loader = load,
    note_variation: NoteVariation = lambda variation: None,
    proofs: Proofs | None = None,
    note_verdict: NoteVerdict = lambda result: None,
) -> Result:
    """With `proofs`, a pass stands only if the self-test upholds it."""

    def check(job: Job) -> Result:
        options, shared = options_for(job), shared_runs_for(job)
        load, evidence = functools.partial(loader, job), Evidence()
        result = check_loaded(
            load, options, shared, announce, evidence, note_variation, note_verdict
        )
        return proofs.uphold(result, options, evidence) if proofs else result

    return check_samples(job, check) if job.cell.has_samples else check(job)


def open_cell(job: Job, loader: Loader = load) -> contextlib.AbstractContextManager[Subject]:
    """For callers that drive the steps of `check/pipeline.py` themselves."""
    return open_subject(lambda: loader(job), options_for(job))


@contextlib.contextmanager
def open_for_diagnosis(
    job: Job, loader: Loader = load, trigger: Variation | None = None
) -> Iterator[StrictCheck]:
    """A diagnosis uses the strict check under either protocol, as only that sees every value."""
    # The cached runs do not apply: they are of the other protocol, or of the unvaried inputs.
    if job.cell.config.protocol != "strict" or trigger:
        job = dataclasses.replace(job, shared_runs=None)
    try:
        with open_cell(job, loader) as subject:
            yield prepare_strict(
                varied(subject, trigger) if trigger else subject, shared_runs_for(job)
            )
    except CheckEnded as ended:
        raise RuntimeError(f"{ended.result.status}: {ended.result.reason}") from None


def options_for(job: Job) -> CheckOptions:
    cell, config = job.cell, job.cell.config
    # A user's model or backend may patch the compiler, which Inductor's cache would not notice.
    reuses_graphs = job.reuse and cell.built_in and ":" not in config.backend
    # For a cached graph, most of the compiler does not run.
    reuses_graphs &= not job.footprints
    return CheckOptions(
        config,
        job.seed,
        job.inductor_config,
        job.threads,
        job.card,
        upstream_rules=catalog.upstream_rules(cell) if config.protocol == "upstream" else None,
        graph_cache_key=f"{cell.suite} {cell.model}" if reuses_graphs else None,
        kernel_check=job.kernel_check,
        narrows=job.narrows,
        torch_config={**catalog.torch_settings(cell), **job.torch_config},
        is_users_own=not cell.built_in,
        trigger=job.trigger,
    )


def shared_runs_for(job: Job) -> SharedRuns:
    # An operator's runs take less time than storing them would.
    if job.shared_runs is None or job.cell.has_samples:
        return SharedRuns()
    return DiskRuns(job, Path(job.shared_runs))
