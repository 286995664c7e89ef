"""This machine, as one pytest run and its workers share it."""

import contextlib
import dataclasses
import enum
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import catalog
from ..catalog.estimates import estimate_memory
from ..core.cell import Cell
from ..core.claim import Claim
from ..core.device_types import HOST, device_type
from ..core.errors import NO_FIT, BrokenEnvironment
from ..core.failure import Failure, FailureKind
from ..core.job import Job
from ..core.plumbing import handoff, resources
from ..core.plumbing.files import PACKAGE_FOLDER, read_json, write_json
from ..core.result import Diagnosis, Result, Status
from ..core.variation import Variation
from ..footprints.footprint import Footprint, footprint_path
from . import cards, diagnosing, endings, janitor, stamps
from .admission import Queue, Ticket, resident_bytes
from .caches import Caches, cache_folder
from .confirmation import Attempt, run_and_confirm
from .environment import child_environment
from .launcher import Child, Launcher, Needs, Traces
from .tenancy import Tenancy

_GIB = 1 << 30
# When less memory than this is available, the cell that uses the most is stopped.
_MEMORY_RESERVE = _GIB // 2
# The queue leaves this much of the available memory out of its budget.
_MEMORY_HEADROOM = 3 * _MEMORY_RESERVE
# A diagnosis needs more memory than its cell, because it holds every layer's output, or a submodule
# beside the whole model.
_DIAGNOSIS_MEMORY_FACTOR = 2
_MOST_COMPILE_THREADS = 8
_QUESTION_SECONDS = 600
_WATCH_SECONDS = 0.2
# Finding a cell's subprocesses takes far longer than reading their memory.
_SECONDS_BETWEEN_LISTINGS = 1
_LOG_TAIL_LINES = 40
_LOG_LINE_CHARACTERS = 400
# After a crash Python lists its extensions, and from 3.14 on its C stack. The whole log keeps them.
_NOISE_IN_LOGS = ("Extension modules:", "Current thread's C stack", "  Binary file ", "  <trunc")
# What the fork server imports for each library, so that its children need not. For transformers,
# importing one model brings in the code that all its models share.
_PRELOADS = {
    "transformers": ["transformers.models.bert.modeling_bert"],
    "timm": ["timm"],
    "torchvision": ["torchvision"],
    "torch": [f"{PACKAGE_FOLDER.name}.suites.operators.preloading"],
}


class RunStopped(Exception):
    """The run was stopped while this cell waited for its turn."""


class _Lack(enum.Enum):
    """What a cell must have to itself in a second try."""

    CARD = enum.auto()
    MACHINE = enum.auto()


class Machine:
    """Runs cells in child processes, within this machine's cores and memory.

    Each pytest process has one. Those of one run share a scratch folder, which holds the queue,
    the fork servers' sockets and the device descriptions. For each cell, `run`:

    1. waits in the `Queue`;
    2. starts a child through the `Launcher`;
    3. watches the child's time and memory, and stops it if either runs out;
    4. turns its answer, or the way it died, into a `Result`;
    5. confirms a failure with the stock build, by going through these steps again.
    """

    def __init__(
        self,
        run_id: str,
        workers: int,
        cold: bool,
        in_worker: bool,
        streams: bool = False,
        footprints: bool = False,
    ) -> None:
        """With `streams`, a cell's output appears as it is written, and it may read stdin.

        `footprints` says whether jobs will ask for them. Our probes then share their fork server.
        """
        self._footprints = footprints
        self._shared_files_sent: set[str] = set()
        self._scratch = janitor.scratch_folder(run_id)
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        self._parent = os.getppid() if in_worker else None
        # xdist passes on only the stderr of a worker.
        self._terminal = (0, 2 if in_worker else 1) if streams else ()
        self._cores = resources.usable_cores()
        self._total_memory = resources.total_memory()
        self._workers = workers
        self._janitor = janitor.Janitor(self._scratch)
        self._tenancy = Tenancy(self._scratch, self._janitor.start)
        self._caches = self._open_caches(cold)
        self._launcher = Launcher(self._scratch)
        self._background = contextlib.ExitStack()
        self._started = self._once("started", time.time)
        budget = self._once("memory", lambda: resources.available_memory() - _MEMORY_HEADROOM)
        self.queue = Queue(self._scratch / "queue", self._cores, budget)

    def ask(self, question: str, on: str = HOST.name, **arguments: Any) -> Any:
        """Call a function of `child/probe.py` in a child, so that torch is not imported here."""
        with self._start("ask", {"question": question, **arguments}, on, Needs()) as child:
            child.wait(_QUESTION_SECONDS)
            answer = child.answer or {"error": f"it ended without an answer\n{self._tail(child)}"}
        if "error" in answer:
            raise BrokenEnvironment(f"cannot start torch: {answer['error']}")
        return answer["value"]

    def describe(self, device: str) -> dict[str, Any]:
        """Probe a device type, once per run. `child/probe.py` describes the answer."""
        described: dict[str, Any] = self._once(
            device, lambda: self.ask("describe_device", on=device, kind=device)
        )
        return described

    def why_check_does_not_work(self, claim: Claim) -> str | None:
        """Run the self-test on this torch, unless the cache says that it has passed."""
        arguments = {
            "claim": claim.to_dict(),
            "proofs": str(self._caches.proofs),
            "platform": self.describe(claim.device)["platform"],
        }
        needs = Needs(uses_inductor=claim.uses_inductor)
        with self._start("prove", arguments, claim.device, needs) as child:
            child.wait(_QUESTION_SECONDS)
            # A crash here may be the compiler's fault, so let the cells run and report it.
            answer = child.answer or {}
        if "error" in answer:
            return f"{NO_FIT}: {answer['error']}"
        return answer.get("value")

    def start_precompiling(self, wrappers: list[str]) -> None:
        """Precompile Inductor's C++ headers for CPU cells, in the background.

        Call this before `describe`, so that it uses a core that would idle during the probes.
        """
        started = self._start("precompile", {"wrappers": wrappers}, HOST.name, Needs(early=True))
        self._background.enter_context(started)

    def reason_to_skip(self, cell: Cell) -> str | None:
        if absent := self.describe(cell.config.device).get("absent"):
            return str(absent)
        memory, total = estimate_memory(cell), self._total_memory
        if memory > total:
            reason = f"needs about {memory / _GIB:.0f} GiB of memory"
            return f"{reason}, but this machine has {total / _GIB:.0f} GiB; try --scale small"
        return None

    def run(self, job: Job, timeout: float) -> Attempt:
        if reason := self.reason_to_skip(job.cell):
            return Result(Status.SKIPPED, reason), Traces()
        result, traces = run_and_confirm(job, lambda attempted: self.run_once(attempted, timeout))
        self._shared_files_sent.update(traces.footprint)
        return result, traces

    def run_once(self, job: Job, timeout: float) -> Attempt:
        """A failure is not confirmed."""
        cell = job.cell
        device = cell.config.device
        described = self.describe(device)
        share = cards.share_for(job, described["free_memory"])
        ticket = Ticket(cell.id, estimate_memory(cell), device, described["cards"], share)
        result, traces, lacked = self._attempt(job, ticket, timeout)
        if lacked:
            memory = ticket.memory if lacked is _Lack.CARD else self._total_memory
            alone = Ticket(cell.id, memory, device, ticket.cards)
            result, traces, _ = self._attempt(job, alone, timeout)
            result.notes += [cards.RAN_ALONE] * (lacked is _Lack.CARD)
        return result, traces

    def diagnose(
        self, job: Job, failure: Result, seconds: float
    ) -> tuple[Diagnosis, dict[str, bytes]]:
        """Return the diagnosis of a failure, and the files of its standalone script."""
        device = job.cell.config.device
        memory = _DIAGNOSIS_MEMORY_FACTOR * estimate_memory(job.cell)
        ticket = Ticket(job.cell.id, memory, device, self.describe(device)["cards"])
        work = self.new_folder()

        def run_step(step: str, allowed: float) -> Result | None:
            arguments = {"failure": failure.to_dict(), "work": str(work), "step": step}
            with self._start_job("diagnose", job, ticket, arguments) as child:
                if stopped := self._watch(child, ticket, allowed)[0]:
                    return stopped
                if child.answer is None:
                    return endings.death(child.exit_code, ticket.phase())
                error = child.answer.get("error")
                return Result(Status.INFRA_ERROR, error) if error else None

        try:
            with self.queue.admit(ticket, self._check_still_wanted):
                return diagnosing.diagnose(run_step, failure, work, seconds)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def new_folder(self) -> Path:
        """Make a temporary folder that is removed when the run ends."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def stop_admitting(self) -> None:
        (self._scratch / "stop").touch()

    def close(self) -> None:
        self._background.close()
        self._launcher.close()
        self._caches.close()
        # The controlling process need not wait for its workers to exit: their cells are done.
        if self._parent is None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._tenancy.leave(lambda: shutil.rmtree(self._scratch, ignore_errors=True))
        self._janitor.dismiss()

    def _open_caches(self, cold: bool) -> Caches:
        if not cold:
            with contextlib.suppress(OSError):  # The home folder may be read-only, for example.
                return Caches(cache_folder())
        return Caches(self._scratch / "cache")

    @contextlib.contextmanager
    def _start_job(
        self, task: str, job: Job, ticket: Ticket, arguments: dict[str, Any]
    ) -> Iterator[Child]:
        job = dataclasses.replace(
            job,
            # The thread count decides the order of floating-point sums, so it must not depend on
            # the number of workers.
            threads=job.cell.config.threads or max(2, self._cores),
            card=ticket.card,
            platform=self.describe(ticket.device)["platform"],
            shared_runs=str(self._caches.runs) if job.reuse else None,
            proofs=str(self._caches.proofs),
            run_id=self._scratch.name,
        )
        arguments = {"job": job.to_dict(), **arguments}
        at_once, needs = cards.most_at_once(ticket), _needs(job.cell)
        with self._start(task, arguments, ticket.device, needs, at_once, job.footprints) as child:
            ticket.folder = str(child.folder)
            self.queue.post(ticket)
            yield child

    def _attempt(
        self, job: Job, ticket: Ticket, timeout: float
    ) -> tuple[Result, Traces, _Lack | None]:
        """Run the cell once. Return its result, its traces, and what it needs in a second try.

        There is one if memory ran out while other cells were running, or if its keeper was lost, as
        happens when another worker is closing the fork server.
        """
        with (
            self.queue.admit(ticket, self._check_still_wanted),
            self._start_job("check", job, ticket, {}) as child,
        ):
            started = time.monotonic()
            result, peak = self._watch(child, ticket, timeout)
            starved = result is not None and result.status is Status.INFRA_ERROR
            crowded_out = starved and sum(t.admitted for t in self.queue.tickets()) > 1
            child.stop()
            result = result or endings.read_result(child, ticket.phase())
            result = endings.keeping_verdict(child, result)
            if result.status in (Status.CRASH, Status.TIMEOUT, Status.INFRA_ERROR):
                result.detail = result.detail or self._tail(child)
            if result.status is Status.CRASH:
                result.detail = endings.explain_stack(result.detail)
            died = result.status in (Status.CRASH, Status.TIMEOUT)
            if died and (variation := child.read(handoff.VARIATION)):
                result = endings.blame_variation(result, Variation.from_dict(variation))
            result.seconds, result.peak_memory = round(time.monotonic() - started, 2), peak
            result.fast_build = child.has(handoff.FAST_BUILD)
            result.sources = stamps.stamp_all(child.read(handoff.SOURCES) or [], self._started)
            lacked = None
            if result.status is Status.FAIL_ACCURACY:
                pass  # Lack of memory cannot cause wrong values, and a retry could hide them.
            elif crowded_out or child.exit_code is None:
                lacked = _Lack.MACHINE
            elif child.has(handoff.CARD_WAS_FULL) or cards.may_be_due_to_sharing(result):
                lacked = _Lack.CARD if self.queue.has_shared_card(ticket) else None
            code = {} if result.status is Status.PASS else child.generated_code()
            return result, Traces(child.log(), code, self._footprint_of(child, job.cell)), lacked

    def _footprint_of(self, child: Child, cell: Cell) -> dict[str, bytes]:
        if not child.has(handoff.FOOTPRINT):
            return {}
        packed = (child.folder / handoff.FOOTPRINT).read_bytes()
        new = set(Footprint.unpack(packed).shared_paths) - self._shared_files_sent
        shared = {path: (self._scratch / path).read_bytes() for path in new}
        return {**shared, footprint_path(cell.id): packed}

    def _watch(self, child: Child, ticket: Ticket, timeout: float) -> tuple[Result | None, int]:
        """Wait for the child, and return a result and its peak memory.

        The result is None if the child ended by itself. Otherwise it says why the caller must stop
        the child: time or memory ran out.
        """
        deadline, peak = time.monotonic() + timeout, 0
        processes, listed = ticket.processes(), time.monotonic()
        while not child.wait(_WATCH_SECONDS):
            if self._orphaned():
                raise KeyboardInterrupt
            if not processes or time.monotonic() - listed > _SECONDS_BETWEEN_LISTINGS:
                processes, listed = ticket.processes(), time.monotonic()
            used = resident_bytes(processes)
            peak = max(peak, used)
            if time.monotonic() > deadline:
                child.dump_stack()
                reason = f"still in its {ticket.phase()!r} phase after {timeout:g} s"
                failure = Failure(FailureKind.TIMEOUT, facts={"phase": ticket.phase()})
                return Result(Status.TIMEOUT, reason, failure=failure), peak
            if resources.available_memory() < _MEMORY_RESERVE and self._holds_most(ticket):
                reason = f"stopped at {used / _GIB:.1f} GiB, as the machine ran out of memory"
                return Result(Status.INFRA_ERROR, reason), peak
        return None, peak

    def _holds_most(self, ticket: Ticket) -> bool:
        return max(self.queue.tickets(), key=Ticket.memory_in_use).owner == ticket.owner

    def _check_still_wanted(self) -> None:
        if self._orphaned():
            raise KeyboardInterrupt
        if (self._scratch / "stop").exists():
            raise RunStopped

    def _orphaned(self) -> bool:
        """Whether this is a worker whose controlling process died. xdist is slow to end those."""
        return self._parent is not None and os.getppid() != self._parent

    @contextlib.contextmanager
    def _start(
        self,
        task: str,
        arguments: dict[str, Any],
        device: str,
        needs: Needs,
        at_once: int | None = None,
        footprints: bool | None = None,
    ) -> Iterator[Child]:
        """`at_once` is how many such children fit on the GPUs. They share the cores equally."""
        sharers = max(2, min(self._workers, at_once or self._workers))
        compile_threads = min(_MOST_COMPILE_THREADS, max(1, self._cores // sharers))
        # Like Python's own bytecode, that with probes is kept even under --cold.
        probed = self._footprints if footprints is None else footprints
        environment = child_environment(
            device,
            self._caches.for_this_torch,
            compile_threads,
            cache_folder() / "probed-bytecode" if probed else None,
        )
        forked = not device_type(device).is_accelerator
        terminal = self._terminal if task == "check" else ()
        with self._launcher.start(task, arguments, environment, forked, needs, terminal) as child:
            try:
                yield child
            finally:
                child.stop()
                if child.answer is None:
                    self._caches.note_kill()

    def _once(self, name: str, find: Callable[[], Any]) -> Any:
        """Call `find` in only one process of the run, and give all of them its value."""
        path = self._scratch / f"{name}.json"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                write_json(path, find())
            return read_json(path)

    def _tail(self, child: Child) -> str:
        log = child.log() if child.exit_code is not None else self._launcher.server_log()
        lines = [line for line in log.splitlines() if not line.startswith(_NOISE_IN_LOGS)]
        return "\n".join(line[:_LOG_LINE_CHARACTERS] for line in lines[-_LOG_TAIL_LINES:])


def _needs(cell: Cell) -> Needs:
    library = catalog.recipe(cell.suite, cell.model).library if cell.built_in else None
    return Needs(_PRELOADS.get(library or "", []), uses_inductor=cell.config.uses_inductor)
