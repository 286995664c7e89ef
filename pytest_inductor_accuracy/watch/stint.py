"""One stretch of watching: the life of a process, a block of code, or a test."""

import contextlib
import dataclasses
import os
import platform
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..check.narrowing.reruns import CardSpoilt
from ..check.narrowing.wrong_operator import with_wrong_operator
from ..compiler.compiler_state import compiling_in_this_thread
from ..core.cell import Cell
from ..core.errors import describe_error
from ..core.pausing import watching_paused
from ..core.plumbing import handoff
from ..core.plumbing.credentials import hide_in_bytes, known_credentials
from ..core.plumbing.variables import inherited_variables
from ..core.record import Record
from ..core.result import Diagnosis, Result, Status
from ..core.sampling import Sampling
from ..diagnosis import kernel_script
from ..diagnosis.watched_job import diagnose_finding
from ..kernels.live.score import Score
from ..kernels.live.watcher import the_watcher
from ..kernels.report import KernelFault
from ..results.folder import diagnosis_path, kernel_path, new_file
from ..tensors.devices import open_device
from ..tensors.eager_internals import own_autograd
from .closing import SUITE
from .ledger import LedgerLine, name_in_ids
from .scored_result import configuration_of, device_of, result_of
from .self_test import upheld


@dataclasses.dataclass(eq=False)
class Stint:
    """It stores its result anew whenever there is more to say."""

    sampling: Sampling
    # Gives the results folder. It may make that, as it is called only when there is need.
    open_folder: Callable[[], Path]
    repro: str = ""
    # The suite and the model of its cell. By default it is named after the process.
    names: tuple[str, str] | None = None
    stores_only_findings: bool = False
    # It gets an error in storing the result.
    complain: Callable[[Exception], None] = lambda error: None
    # The time for cutting a finding down to a short script, if that is wanted.
    diagnose_seconds: float | None = None

    def __post_init__(self) -> None:
        self.score = Score(self.sampling, self._store, self.diagnose_seconds is not None)
        self._scoring = contextlib.ExitStack()
        self._started = datetime.now().astimezone()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._rank: int | None = None
        self._line: LedgerLine | None = None
        # The fields of the result that name its files.
        self._files: dict[str, Any] = {}
        self._cell: Cell | None = None

    @property
    def folder(self) -> Path | None:
        return self._line.folder if self._line else None

    def begin(self, is_outermost: bool = False) -> None:
        try:
            self._scoring.enter_context(the_watcher().scoring(self.score, is_outermost))
        except Exception as error:
            self.score.add_error(error)
            self.score.changed()

    def catch_up(self) -> None:
        the_watcher().catch_up()

    def narrow_down(self) -> None:
        """Names a finding's operator, and diagnoses it if asked to. This compiles.

        So call it only once the work that was watched is over. A second call does nothing.
        """
        finding = self.score.finding
        if finding is None or not (finding.work or finding.captured):
            return
        try:
            with watching_paused(), own_autograd(), compiling_in_this_thread():
                self.score.finding = finding = with_wrong_operator(finding)
                self.score.changed()
                self._diagnose(finding)
        except (Exception, CardSpoilt) as error:
            self.score.note([f"the failure could not be narrowed down: {describe_error(error)}"])
        self.score.finding = dataclasses.replace(finding, work=None, captured=None)
        self.score.changed()

    def _diagnose(self, finding: KernelFault) -> None:
        failure = self.result() if self.diagnose_seconds else None
        if not (failure and self.diagnose_seconds and self._cell and self.folder):
            return
        name = diagnosis_path(self._cell, handoff.SCRIPT)
        script = new_file(self.folder, name)
        found = diagnose_finding(
            finding, failure, device_of(self.score), script.parent, self.diagnose_seconds
        )
        found.script = name if script.exists() else None
        found.kernel_script = (failure.diagnosis or Diagnosis()).kernel_script
        self._files["diagnosis"] = found

    def end(self, narrows: bool = True) -> None:
        if narrows and self._process == os.getpid():
            self.catch_up()
            self.narrow_down()
        self._scoring.close()
        self.score.changed()

    def result(self) -> Result | None:
        """None if no kernel has been called."""
        score = self.score
        if score.coverage is None and not (score.finding or score.own_error):
            return None
        needs_generator = bool(score.finding and score.finding.drew_on)
        result = upheld(result_of(score, self._rank), device_of(score), needs_generator)
        if result.status is Status.FAIL_ACCURACY:
            result = dataclasses.replace(result, **self._files).with_what_was_diagnosed()
        return result.without_credentials(known_credentials()).clipped()

    def _store(self) -> None:
        if self._process != os.getpid():
            self._start_afresh()
        self._rank = _rank() if self._rank is None else self._rank
        finding = self.score.finding
        if self.stores_only_findings and not finding:
            return
        try:
            cell = self._cell = self._put()
            if cell and finding and not self._files:
                self._files = self._write_files(cell, finding)
                self._put()
        except Exception as error:
            self.complain(error)
            raise

    def _put(self) -> Cell | None:
        if (result := self.result()) is None:
            return None
        self._line = self._line or LedgerLine(self.open_folder())
        suite, model = self.names or (SUITE, _name_of_process(self._rank))
        record = Record(
            Cell(suite, model, configuration_of(self.score)),
            result,
            "passed" if result.status is Status.PASS else "failed",
            stock_build=True,
            kernel_check=True,
            environment=inherited_variables(),
            platform=_platform(device_of(self.score)),
            repro=self.repro,
            started=self._started,
        )
        return self._line.put(record)

    def _write_files(self, cell: Cell, finding: KernelFault) -> dict[str, Any]:
        assert self.folder
        files: dict[str, Any] = {"kernel_file": None}
        if finding.source:
            files["kernel_file"] = name = kernel_path(cell)
            new_file(self.folder, name).write_bytes(hide_in_bytes(finding.source.encode()))
        if finding.replay:
            name = diagnosis_path(cell, handoff.KERNEL_SCRIPT)
            script = new_file(self.folder, name)
            kernel_script.write(script.parent, finding, finding.replay)
            script.write_bytes(hide_in_bytes(script.read_bytes()))
            files["diagnosis"] = Diagnosis(kernel_script=name)
        return files


def _rank() -> int | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    named = os.environ.get("RANK", "")
    return int(named) if named.isdecimal() else None


def _name_of_process(rank: int | None) -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.name == "__main__.py" else script.name
    name = name_in_ids(name) if name[:1] not in ("", "-") else "python"
    return name if rank is None else f"{name}[rank{rank}]"


def _platform(device: torch.device) -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "hardware": open_device(device.type, device.index or 0).hardware(),
    }
