"""Decides whether eager's runs are good enough for a compiled run to be held to them."""

import dataclasses

import torch

from ...core.failure import Failure, FailureKind
from ...core.notes import Caution, CautionKind
from ...core.result import Result, Status
from ...core.thresholds import MULTIPLIER
from ...numerics.rule import FLOORS, Yardstick, most_noise
from ..runs.observation import Leaf, LeafKind, Observation, leaves_of, same_leaf
from .assessment import summarise
from .evidence import structural_mismatches
from .pairing import Target, Targets, pair_with_reference


def why_nothing_to_compare(eager: Observation) -> Result | None:
    if not eager:
        return _useless(FailureKind.NO_YIELD, "the program yields nothing to compare")
    outputs = [leaf for leaf in leaves_of(eager).values() if leaf.kind is LeafKind.OUTPUT]
    if any(leaf.error for leaf in outputs):
        return None
    filled = [n for leaf in outputs if (n := leaf.numbers) is not None and n.numel()]
    if filled and all(numbers.isnan().all() for numbers in filled):
        return _useless(
            FailureKind.ALL_NAN, "every output is NaN in eager, so none can be compared"
        )
    if not filled and (any(leaf.opaque for leaf in outputs) or not _has_side_effects(eager)):
        return no_numbers()
    return None


def no_numbers() -> Result:
    return _useless(FailureKind.NO_NUMBERS, "the outputs hold no element or number to compare")


def _useless(kind: FailureKind, reason: str) -> Result:
    return Result(Status.EAGER_1ST_RUN_FAIL, reason, failure=Failure(kind))


def why_nothing_is_trained(eager: Observation, has_program: bool) -> Result | None:
    for leaf in leaves_of(eager).values():
        if leaf.is_updated_weight:
            return None
        if leaf.kind is LeafKind.GRADIENT and not leaf.missing:
            # A program may have cleared its gradients by filling them with zeros.
            cleared = has_program and leaf.numbers is not None and not leaf.numbers.any()
            if not cleared:
                return None
    hint = (
        "the program must call backward(), and then yield before it clears the gradients"
        if has_program
        else "no output depends on a weight or input that requires one; globals do not count"
    )
    reason = f"training gave no gradient and no updated weight to compare: {hint}"
    return _useless(FailureKind.NO_GRADIENT, reason)


def weakness(eager: Observation) -> Caution | None:
    """A note, if no floating-point result is there to be compared."""
    for snapshot in eager:
        for name, leaf in snapshot.leaves.items():
            is_result = (
                leaf.kind in (LeafKind.OUTPUT, LeafKind.GRADIENT) or name in snapshot.mutated
            )
            numbers = leaf.numbers if is_result and not leaf.missing else None
            if numbers is not None and numbers.numel() and numbers.is_floating_point():
                return None
    return Caution(
        CautionKind.WEAK,
        "only integers and the like were compared, such as tokens, which a small error "
        "does not change. Compare the floats behind them too",
    )


def why_eager_is_unsteady(
    first: Observation, second: Observation, targets: Targets, compute: torch.dtype, step_name: str
) -> Result | None:
    for mismatch in structural_mismatches(first, second, "the second run"):
        reason = dataclasses.replace(mismatch, step_name=step_name).sentence
        return Result(Status.EAGER_TWO_RUNS_DIFFER, reason, failure=mismatch.failure)
    spreads = _spreads(targets, second)
    if (summarise(spreads) or 0.0) > most_noise(compute):
        index, name = max(spreads, key=lambda entry: entry[1])[0].key
        reason = (
            f"{name} differs between two eager runs on {step_name} {index + 1}, beyond rounding"
        )
        failure = Failure(FailureKind.UNSTEADY_EAGER, name, index + 1)
        return Result(Status.EAGER_TWO_RUNS_DIFFER, reason, failure=failure)
    return None


def is_moved(
    first: Observation, second: Observation, changed: Observation, compute: torch.dtype
) -> bool:
    """Whether a change, such as of the seed, moves eager's results beyond their own spread."""
    if any(any(structural_mismatches(first, run, "")) for run in (second, changed)):
        return True
    targets = pair_with_reference(first, [], compute, None)
    usual, moved = (
        max((spread for _, spread in _spreads(targets, run)), default=0.0)
        for run in (second, changed)
    )
    return moved > max(FLOORS[compute], MULTIPLIER * usual)


def _spreads(targets: Targets, run: Observation) -> list[tuple[Target, float]]:
    again = leaves_of(run)
    return [
        (target, spread)
        for key, target in targets.items()
        if target.leaf.kind in (LeafKind.OUTPUT, LeafKind.GRADIENT)
        and (spread := _spread(target, again[key])) is not None
    ]


def _spread(target: Target, again: Leaf) -> float | None:
    """How far the second run is from the first. None if the true value is zero."""
    if again.numbers is None or same_leaf(again, target.leaf):
        return 0.0
    if not target.is_float:
        # A small error flips many integers, so the share that differs counts as its square.
        return float(again.numbers.ne(target.eager).double().mean()) ** 2
    if target.vanishes:
        return None
    stick = Yardstick.for_tensor(target.eager, target.eager)[0]
    return stick.relative(stick.measure(again.numbers))


def _has_side_effects(eager: Observation) -> bool:
    """Whether a call changes state or an input, or gives a gradient other than zero."""
    return any(snapshot.mutated for snapshot in eager) or any(
        leaf.kind is LeafKind.GRADIENT and leaf.numbers is not None and leaf.numbers.any()
        for leaf in leaves_of(eager).values()
    )
