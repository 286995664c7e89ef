"""Cuts what was found in a watched job down to a short script, in the job's own process."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..check.check_options import CheckOptions
from ..check.narrowing.allowance import Allowance, OutOfTrials
from ..check.narrowing.arguments import Argument
from ..check.narrowing.graph_reading import snippet_of
from ..check.narrowing.snippet import Snippet
from ..check.narrowing.wrong_operator import snippet_of_kernel
from ..check.pipeline import open_subject
from ..compiler import internals
from ..core.configuration import AS_GIVEN, Configuration
from ..core.plumbing.credentials import hide_in_bytes
from ..core.plumbing.handoff import SCRIPT, SHORT_DATA, SHORT_SCRIPT
from ..core.result import Diagnosis, Result
from ..core.workload import Loaded, Workload
from ..kernels.report import KernelFault
from .running_scripts import ending_of, run_alone
from .script import CannotWrite
from .short_script import short_script_shows, write_short_script
from .shrinker import Shrinker

log = logging.getLogger(__name__)

_OUT_OF_TIME = "while cutting the graph down, time ran out"


def diagnose_finding(
    finding: KernelFault, failure: Result, device: torch.device, folder: Path, seconds: float
) -> Diagnosis:
    """It resets Dynamo. The script, if one could be written, is left in `folder`."""
    config = Configuration(dtype=AS_GIVEN, device=device.type)
    options = CheckOptions(config, card=device.index or 0, moves_tensors=False)
    with (
        tempfile.TemporaryDirectory() as name,
        open_subject(lambda: Loaded(Workload(torch.nn.Identity(), ())), options),
    ):
        work = Path(name)
        shrinker = Shrinker(options, failure, work, Allowance(seconds=seconds))
        try:
            smallest = shrinker.shrink(_candidates(finding), lambda smaller: None)
        except OutOfTrials:
            return Diagnosis(notes=[_OUT_OF_TIME])
        if smallest is None:
            return Diagnosis(notes=["no short script: its graph does not fail by itself"])
        found = Diagnosis(
            operator=smallest.operator, notes=[_OUT_OF_TIME] * (not smallest.is_final)
        )
        try:
            write_short_script(work, smallest, options)
        except CannotWrite as error:
            return dataclasses.replace(found, notes=[*found.notes, f"no short script: {error}"])
        ran = run_alone(work / SHORT_SCRIPT, config)
        found.script_fails = short_script_shows(failure.status, ran)
        if not found.script_fails:
            found.notes.append(f"the script does not show the failure; {ending_of(ran)}")
        (folder / SCRIPT).write_bytes(hide_in_bytes((work / SHORT_SCRIPT).read_bytes()))
        if (work / SHORT_DATA).exists():
            shutil.copy(work / SHORT_DATA, folder)
        return found


def _candidates(finding: KernelFault) -> Iterator[Snippet]:
    """A graph is kept with the inputs of an early call. The kernel's own are of the wrong one."""
    settings = internals.changed_settings()
    if call := finding.captured:
        try:
            snippet = snippet_of(call.graph, [list(map(Argument.copy_of, call.args))])
        except Exception:
            log.info("cannot read a captured graph", exc_info=True)
        else:
            has_weights = any(getattr(each, "requires_grad", False) for each in call.args)
            yield dataclasses.replace(
                snippet.without_unused_inputs(),
                settings=settings,
                autocast=call.autocast,
                trains=call.grad_enabled and has_weights,
            )
    if finding.work:
        yield dataclasses.replace(snippet_of_kernel(finding.work), settings=settings)
