"""The eager runs of the strict protocol: the first, the second, and those of the sampler."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...compiler.dynamo import EagerOperators, uncompiled
from ...compiler.seeding import seed_everything
from ...core.boundary import is_our_own
from ...core.errors import describe_error
from ...core.failure import Phase
from ...core.notes import Caution, CautionKind, Note, reworded
from ...core.result import Status
from ...numerics.randomness import DrawRecorder, Draws
from ...numerics.sampled_run import SampledRun
from ...numerics.sampler import Sampler
from ...tensors.attributes import StateChanges
from ..phases import Announce, CheckEnded, phase
from ..ranks.agreement import from_each_rank, on_any_rank, one_run
from ..subject import Calls, Subject
from .call_planning import CALLS_WITH_STATE, at_least, further_calls, with_replays
from .observation import Observation, Snapshot, same_leaf, share_equal_leaves
from .prebuilt import Prebuilt
from .recorder import observe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EagerRuns:
    # The calls that were planned, and that the other runs must make too.
    calls: Calls
    # How many of them come before those that only make CUDA graphs replay.
    usual_calls: int
    first: Observation
    second: Observation
    # The reference must draw the same numbers.
    draws: Draws
    notes: list[Note]
    # Whether the model called anything that torch.compile had returned.
    called_compiled_code: bool
    called_a_package: bool


def run_eager_twice(given: Subject, announce: Announce) -> EagerRuns:
    try:
        with phase(announce, Phase.EAGER, Status.EAGER_1ST_RUN_FAIL), uncompiled() as called:
            subject, first, notes = _plan_and_run(given)
            usual_calls = len(subject.calls)
            # A variation's calls are final, and a program makes its own later ones.
            if given.config.cudagraphs and given.dynamic is None and not given.workload.program:
                refusal = Caution(CautionKind.UNPROVEN, "no call with new inputs could be made")
                subject, first = _run_longer(subject, with_replays, refusal, notes)
    except CheckEnded as ended:
        if not given.config.training and "does not require grad" in ended.result.error_text:
            ended.result.notes.append("inference runs without gradients; choose the mode training")
        raise
    drew, recorder = _drew_random_numbers(subject), DrawRecorder(subject.device)
    prebuilt = Prebuilt()
    with (
        phase(announce, Phase.SECOND_EAGER, Status.EAGER_2ND_RUN_FAIL),
        uncompiled(),
        prebuilt.watching_eager(subject),
    ):
        # A built-in model that repeats its first call bit for bit is spared the other calls.
        if subject.loaded.read_only_weights and not drew and _repeats_exactly(subject, first[0]):
            second = first
        else:
            second = share_equal_leaves(first, _run(subject, recorder if drew else None))
    if outside := subject.outsiders.with_gradients():
        text = (
            f"the gradients of modules outside the model were not compared ({', '.join(outside)})"
        )
        notes.append(Caution(CautionKind.WEAK, f"{text}. Make them part of it"))
    return EagerRuns(
        subject.calls, usual_calls, first, second, recorder.draws, notes, bool(called), prebuilt.ran
    )


def run_sampled(subject: Subject, number: int, steps: int, announce: Announce) -> Observation:
    """One more sample of a correct run's noise. It is empty if the model raises on it."""
    announce(Phase.NOISE)
    compute, has_fp64 = subject.precision.compute, subject.device.has_fp64
    return run_once(subject, watch=SampledRun(Sampler(number, steps), compute, has_fp64))


def run_once(
    subject: Subject,
    device: torch.device | None = None,
    watch: contextlib.AbstractContextManager[object] | None = None,
    other_seed: bool = False,
) -> Observation:
    """One more eager run. The result is empty if eager raises."""
    instance = subject.instance(device=device)
    try:
        with one_run("a further eager run"), uncompiled(), watch or contextlib.nullcontext():
            return observe(subject, instance, other_seed=other_seed)
    except Exception as error:
        if is_our_own(error):
            raise
        log.debug("eager refuses these calls", exc_info=True)
        return []


def count_operators(subject: Subject) -> int:
    """How many the model and its submodules run in eager, without their backward passes."""
    instance = subject.instance()
    try:
        with (
            one_run("the count of operators"),
            uncompiled(),
            EagerOperators(instance.model) as operators,
        ):
            observe(subject, instance)
    except Exception:
        log.info("the operators could not be counted", exc_info=True)
        return 0
    return int(operators.count)


def _plan_and_run(given: Subject) -> tuple[Subject, Observation, list[Note]]:
    """Planning needs runs, since only eager can tell whether the model has state or other sizes."""
    if given.dynamic is not None:
        return given, _run(given), []
    state = StateChanges()
    subject, first, notes = _plan_sizes_and_run(given, state)
    stateful = state.seen or any(name.startswith("model") for s in first for name in s.mutated)
    wants_more = on_any_rank("state that changes", stateful and len(first) < CALLS_WITH_STATE)
    if wants_more and given.options.is_users_own and not given.workload.program:
        lengthen = functools.partial(at_least, CALLS_WITH_STATE)
        refusal = "the model's state changes, but further calls to check that raised"
        subject, first = _run_longer(subject, lengthen, refusal, notes)
    return subject, first, notes


def _plan_sizes_and_run(
    given: Subject, state: StateChanges
) -> tuple[Subject, Observation, list[Note]]:
    notes: list[Note] = []
    if given.config.shape == "dynamic":
        try:
            if further := further_calls(given.calls):
                subject = given.with_calls([*given.calls, *further])
                return subject, _run(subject, state=state), []
        except CheckEnded:
            raise
        except Exception as error:
            why = describe_error(error)
            notes.append(f"only one size was tried; give another in more_inputs ({why})")
    # A program that yields several times has made its own later calls.
    if given.workload.program:
        first = _run(given, state=state)
        if set(from_each_rank("the number of yields", len(first))) != {1}:
            return given, first, notes
    subject = given.with_calls(at_least(2, given.calls))
    return subject, _run(subject, state=state), notes


def _run_longer(
    subject: Subject, lengthen: Callable[[Calls], Calls], refusal: Note, notes: list[Note]
) -> tuple[Subject, Observation]:
    """If the further calls cannot be made, `refusal` is noted and the calls stay as they were."""
    try:
        with one_run("the plan of further calls"):
            longer = subject.with_calls(lengthen(subject.calls))
        return longer, _run(longer)
    except Exception as error:
        why = f" ({describe_error(error)})"
        notes.append(reworded(refusal, lambda text: text + why))
        # The random generators must be left as a whole run leaves them.
        return subject, _run(subject)


def _run(
    subject: Subject, draws: DrawRecorder | None = None, state: StateChanges | None = None
) -> Observation:
    with one_run("an eager run"), contextlib.ExitStack() as watches:
        instance = subject.instance()
        if subject.options.is_users_own:
            watches.enter_context(subject.outsiders.watching(instance.model))
        if draws is not None:
            watches.enter_context(draws)
        if state is None:
            return observe(subject, instance)
        return observe(subject, instance, after_step=state.watch(instance.model))


def _drew_random_numbers(subject: Subject) -> bool:
    """Whether the run that has just ended moved the generators on from their seed."""
    after_run = subject.device.random_state()
    seed_everything(subject.options.seed)
    return after_run != subject.device.random_state()


def _repeats_exactly(subject: Subject, first: Snapshot) -> bool:
    instance = subject.instance()
    shortened = dataclasses.replace(subject, manners=subject.manners[:1])
    again = observe(shortened, dataclasses.replace(instance, calls=instance.calls[:1]))[0]
    return first.leaves.keys() == again.leaves.keys() and all(
        same_leaf(leaf, again.leaves[name]) for name, leaf in first.leaves.items()
    )
