"""Finds the first value whose bits differ between two runs, and says by how many rounding steps."""

import math

import torch

from ...core.failure import FailureKind
from ..runs.observation import Leaf, Observation, leaves_of, same_leaf
from .comparison import Mismatch

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def first_different_bits(
    first: Observation, second: Observation, check: str, where: str
) -> Mismatch | None:
    """`check` is the value of --bitwise, and `where` words it. All NaNs are equal, as are ±0."""
    ours, theirs = leaves_of(first), leaves_of(second)
    differing = [
        key
        for key in {**ours, **theirs}
        if key not in ours or key not in theirs or not same_leaf(ours[key], theirs[key])
    ]
    if not differing:
        return None
    key = differing[0]
    difference, distance, evidence = _describe(ours.get(key), theirs.get(key))
    evidence += f"\n{len(differing)} of the run's {len(ours)} values differ"
    summary, facts = (
        f"has different bits {where}, {distance},",
        {"check": check, "difference": difference},
    )
    return Mismatch(key, FailureKind.DIFFERENT_BITS, summary, evidence.strip(), facts)


def rounding_steps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each element, how many floats lie between the two, plus one. It is inf beside one NaN."""
    ours, theirs = _rank(first), _rank(second)
    # Across zero, the difference of two ranks of float64 would not fit into an int64.
    across = (ours < 0) != (theirs < 0)
    steps = torch.where(across, ours.double() - theirs.double(), (ours - theirs).double()).abs()
    steps[first.isnan() | second.isnan()] = math.inf
    steps[first.isnan() & second.isnan()] = 0
    return steps


def _rank(numbers: torch.Tensor) -> torch.Tensor:
    """Without their signs, floats are in the order of their bits."""
    magnitude = numbers.abs().view(_BITS[numbers.element_size()]).long()
    return torch.where(numbers < 0, -magnitude, magnitude)


def _describe(first: Leaf | None, second: Leaf | None) -> tuple[str, str, str]:
    """What differs, by how much, and the evidence."""
    if first is None or second is None or first.form != second.form:
        before, after = (leaf.form if leaf else "nothing" for leaf in (first, second))
        return "form", f"being {after} instead of {before}", ""
    ours, theirs = first.numbers, second.numbers
    assert ours is not None and theirs is not None
    if ours.is_floating_point():
        steps, unit = rounding_steps(ours, theirs), " rounding step"
    else:
        steps, unit = (ours.long() - theirs.long()).abs().double(), ""
    worst = int(steps.argmax())
    most = float(steps[worst])
    distance = f"by up to {most:.0f}{unit}{'s' if unit and most != 1 else ''}"
    place = torch.unravel_index(torch.tensor(worst), first.value.shape or (1,))
    values = f"{ours[worst].item()!r}, then {theirs[worst].item()!r}"
    evidence = (
        f"{int(steps.count_nonzero())} of {len(steps)} elements differ\n"
        f"worst: element {list(map(int, place))}: {values}"
    )
    if math.isfinite(most):
        return "values", distance, evidence
    return "NaNs", "with a NaN in only one run", evidence
