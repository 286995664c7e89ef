"""Checks one cell from start to finish."""

import dataclasses
from collections.abc import Callable

import torch

from pytest_inductor_accuracy.check.devices import Device
from pytest_inductor_accuracy.check.faults import Announce, CellEnded, stage
from pytest_inductor_accuracy.check.sizes import batch_size
from pytest_inductor_accuracy.check.strict import StrictCheck
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.check.upstream import UpstreamCheck
from pytest_inductor_accuracy.check.verdict import Mismatch
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.suites.catalog import upstream_rules
from pytest_inductor_accuracy.suites.loaded import Loaded, load

_MISMATCHES_SHOWN = 8

Check = StrictCheck | UpstreamCheck


def check_cell(
    job: Job, announce: Announce = lambda phase: None, loader: Callable[[Job], Loaded] = load
) -> Result:
    try:
        return compile_and_compare(prepare(job, announce, loader), announce)
    except CellEnded as ended:
        return ended.result


def prepare(job: Job, announce: Announce, loader: Callable[[Job], Loaded] = load) -> Check:
    """Build the model, and make the runs that the compiled one will be compared with."""
    subject = build_subject(job, announce, loader)
    if job.cell.config.protocol == "upstream":
        return UpstreamCheck(subject, announce, upstream_rules(job.cell))
    return StrictCheck(subject, announce)


def build_subject(job: Job, announce: Announce, loader: Callable[[Job], Loaded] = load) -> Subject:
    config = job.cell.config
    torch.set_num_threads(job.threads)
    with stage(announce, "starting the device", Status.INFRA_ERROR):
        Device(config.device, job.card).activate()
    dtype = upstream_rules(job.cell).dtype if config.protocol == "upstream" else None
    with stage(announce, "building the model", Status.MODEL_FAIL_TO_LOAD):
        subject = Subject(job, loader, dtype)
    if dtype:
        subject.notes.append(f"ran in {dtype}, as the upstream harness runs this model")
    return subject


def compile_and_compare(check: Check, announce: Announce) -> Result:
    subject, compiler = check.subject, check.compiler()
    subject.device.release_memory()
    facts = Result(
        Status.PASS,
        notes=subject.notes,
        reference=check.reference,
        reused=check.shared.reused,
        source=subject.loaded.source,
        batch_size=batch_size(subject.calls[0]),
    )
    try:
        with stage(announce, "compiled run", Status.FAIL_TO_RUN), compiler.active():
            run = check.run_compiled(compiler)
    except CellEnded as ended:
        failure = ended.result
        return dataclasses.replace(
            facts, status=failure.status, reason=failure.reason, detail=failure.detail
        )
    subject.device.release_memory()
    facts.counters = compiler.counters()
    if not facts.counters["unique_graphs"]:
        reason = "torch.compile captured no graph, so the compiler was not tested"
        return dataclasses.replace(facts, status=Status.NOT_COMPILED, reason=reason)
    if subject.config.shape == "dynamic":
        facts.symbolic = compiler.symbolic()
        if not facts.symbolic:
            facts.notes.append("no size stayed symbolic, so this cell ran static code")
    if subject.config.cudagraphs and facts.counters["cudagraph_skips"]:
        facts.notes.append("Inductor ran some graphs without cudagraphs")
    announce("comparing")
    verdict = check.judge(run)
    facts.notes += verdict.notes
    facts.resolution, facts.margin = verdict.resolution, verdict.margin
    facts.error, facts.noise = verdict.error, verdict.noise
    if verdict.mismatches:
        facts.status = Status.FAIL_ACCURACY
        facts.reason = verdict.mismatches[0].headline
        facts.detail = _list_mismatches(verdict.mismatches)
    return facts


def _list_mismatches(mismatches: list[Mismatch]) -> str:
    lines = []
    for mismatch in mismatches[:_MISMATCHES_SHOWN]:
        lines += [mismatch.headline, *(f"    {line}" for line in mismatch.evidence.splitlines())]
    if len(mismatches) > _MISMATCHES_SHOWN:
        lines.append(f"and {len(mismatches) - _MISMATCHES_SHOWN} more")
    return "\n".join(lines)
