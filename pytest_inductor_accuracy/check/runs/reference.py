"""The run in higher precision that eager and compiled are both measured against."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...core.errors import BadWorkload, describe_error
from ...numerics.float64 import Float64, in_float64
from ...numerics.fused_dropout import FusedDropout
from ...numerics.randomness import DrawRecorder, Draws
from ..blame import out_of_memory
from ..ranks.agreement import on_any_rank, one_run
from ..subject import Subject
from .observation import Observation
from .recorder import observe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    # None if every attempt failed, so that eager must stand in for the reference.
    observation: Observation | None
    name: str
    # Why it is less than a plain fp64 run, if it is.
    note: str | None = None
    # Whether the model casts below float32. Its reference then differs between float32 and AMP.
    has_casts: bool = False


@dataclass(frozen=True)
class _Attempt:
    name: str
    # The dtype of the copied weights. With None they are shared, and widened as they are used.
    dtype: torch.dtype | None
    # Whether every operator is forced to the wide dtype, whatever casts the model makes.
    forced: bool
    device: torch.device | None = None


def run_reference(
    subject: Subject, draws: Draws, draws_matter: Callable[[], bool], with_casts: bool = True
) -> Reference:
    """The best reference that can be had.

    One that drew other random numbers cannot be used, as the difference would count as noise.
    """
    note, drew_otherwise, random_dtypes = None, False, draws.dtypes
    for attempt in _attempts(subject, on_any_rank("random numbers", draws.made)):
        if drew_otherwise and attempt.dtype is not torch.float32:
            continue
        name = attempt.name
        try:
            mode = _mode(subject, attempt, random_dtypes, with_casts) if attempt.forced else None
            recorder = DrawRecorder(subject.device)
            with recorder if draws.made else contextlib.nullcontext():
                observation = _run(subject, attempt, mode)
            operator = draws.first_other_than(recorder.draws)
            if on_any_rank("other random numbers", operator) and draws_matter():
                if not drew_otherwise:
                    where = f"in {operator}" if operator else "on another rank"
                    note = f"the {name} run drew other random numbers than eager, {where}"
                drew_otherwise = True
                del observation
                continue
            if mode and mode.narrow_operators:
                name += f" but for {', '.join(sorted(mode.narrow_operators))}"
                note = "some operators have no fp64 kernel and ran in float32"
            has_casts = on_any_rank("casts", mode is not None and mode.met_a_cast)
            return Reference(observation, name, note, has_casts)
        except Exception as error:
            # If a GPU runs out of memory, the CPU can still be tried.
            if out_of_memory(error) and not subject.device.type.is_accelerator:
                raise
            log.info("no %s reference", name, exc_info=True)
            if attempt.dtype is not None:
                raised = f"the model cannot run wholly in fp64 ({describe_error(error)})"
                note = note or (str(error) if isinstance(error, BadWorkload) else raised)
        subject.device.release_memory()
    return Reference(None, "eager", note)


def _attempts(subject: Subject, draws: bool) -> Iterator[_Attempt]:
    """The most precise first, and of two equally precise the one that needs less memory."""
    if subject.device.has_fp64:
        if subject.loaded.read_only_weights and not subject.config.training:
            yield _Attempt("fp64", None, forced=True)
        yield _Attempt("fp64", torch.float64, forced=True)
    if subject.device.type.is_accelerator:
        yield _Attempt("fp64 on cpu", torch.float64, forced=True, device=torch.device("cpu"))
    if subject.device.has_fp64:
        yield _Attempt("fp64 weights and inputs", torch.float64, forced=False)
    if subject.precision.compute != torch.float32:
        if draws:  # Only a forced run draws in eager's dtypes.
            yield _Attempt("float32", torch.float32, forced=True)
        yield _Attempt("float32", torch.float32, forced=False)


def _mode(
    subject: Subject,
    attempt: _Attempt,
    random_dtypes: Sequence[torch.dtype | FusedDropout],
    with_casts: bool,
) -> Float64:
    # Draws beyond the recorded ones come from a generator of the model's own.
    draws = itertools.chain(random_dtypes, itertools.repeat(subject.precision.storage))
    # A cast that a float32 model asks for is part of its meaning. In half precision, casts are
    # where the precision comes from.
    keeps_casts = with_casts and subject.precision.compute == torch.float32
    return Float64(draws, attempt.dtype or torch.float64, keeps_casts)


def _run(subject: Subject, attempt: _Attempt, mode: Float64 | None) -> Observation:
    shared = attempt.dtype is None
    with one_run(f"the {attempt.name} run"):
        instance = subject.instance(attempt.dtype or torch.float64, attempt.device, shared)
        with in_float64(mode) if mode else contextlib.nullcontext():
            return observe(subject, instance, autocast=False)
