"""Answers one question: what could another correct implementation of an operation give?

It could round an inexact result the other way, or lose a few rounding steps on it. In an operation
that combines many elements, such as a sum, its error follows the size of the terms and not that of
the result. It gives an exact result exactly, and copies what is only to be copied.

The end-to-end check, the kernel check and the check of rewrites all draw their noise from here.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ..core.thresholds import MOST_STEPS
from ..tensors.eager_internals import tree_leaves, tree_map_only
from ..tensors.precision import ORDINARY_FLOATS

_STEP = torch.finfo(torch.float32).eps
# The length of the table of offsets. It is prime, so that no row's length divides it.
_OFFSETS = 65521
# How many elements of a result are looked for among the arguments, to tell that it is a copy.
_PROBES = 8
_STEPS_APART = 1 << 15
# Large results are rounded in parts of this many elements, to save memory.
_CHUNK = 1 << 18
_CASTS = ("aten._to_copy", "aten.copy", "prims.convert_element_type")


def is_elementwise(operator: Any) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(operator, "tags", ())
    return is_tagged or str(operator).startswith((*_CASTS, "aten._foreach_"))


class Sampler:
    """One such implementation, which may lose `steps` rounding steps of float32 in each operation.

    Samplers 0 and 1 err in opposite directions, as do 2 and 3. So if a value lies next to a tie or
    to a ReLU's kink, one of each pair takes it across. None of them touches torch's generators.
    """

    def __init__(self, number: int, steps: int = MOST_STEPS) -> None:
        self.number = number
        self._steps = steps
        self._sign = -1 if number % 2 else 1
        self._draw = np.random.default_rng(number // 2)

    def combined(self, run: Callable[[Any], Any], terms: Any, plain: Any) -> Any:
        """For an operation that is not elementwise. `run(terms)` would give `plain`.

        It is run on terms that are moved. None if its results are only copies of those.
        """

        def are_copies(results: Any, sources: Any) -> bool:
            pairs = zip(floats_in(results), floats_in(plain), strict=True)
            return all(_is_copied(*pair, floats_in(sources)) for pair in pairs)

        other = run(moved := self.moved(terms))
        if not are_copies(other, moved):
            return other
        # The mean of equal terms is likely to equal one of them, unless they are moved far apart.
        moved = Sampler(self.number, _STEPS_APART).moved(terms)
        return None if are_copies(run(moved), moved) else other

    def moved(self, terms: Any) -> Any:
        """Copies, in at least float32. Whole numbers stay, since any order adds them exactly."""
        reach = self._steps * _STEP

        def move(given: torch.Tensor) -> torch.Tensor:
            if not is_float(given):
                return given
            term = given.to(torch.promote_types(given.dtype, torch.float32))
            size = term.abs()
            # Beyond this, every float32 is a whole number, but none is a count.
            is_whole = size.clamp(max=1 / _STEP - 1 / 2).frac_() == 0
            # What would overflow stays too, and what would leave the range of a probability.
            stays = is_whole | ((size - 1).abs_() < 2 * reach)
            twice = size.masked_fill_(stays, 0).mul_(2).nan_to_num_(0, 0)
            # Where partial sums grow before they cancel, their errors add up. So all terms also
            # drift one way, by a small part of the reach.
            offsets = self._offsets(term.shape, term.device, drift=1 / MOST_STEPS)
            return term.addcmul(twice, offsets, value=reach / 2)

        return tree_map_only(torch.Tensor, move, terms)

    def rounded(
        self, exact: torch.Tensor, dtype: torch.dtype, reach: float | None = None
    ) -> torch.Tensor:
        """`exact` is in a wider dtype. What `dtype` cannot hold first moves by up to `reach`.

        Equal values move alike, so that ties stay ties, and a probability stays one.
        """
        nearest = exact.to(dtype, copy=True)
        if (nearest == exact).all():
            return nearest
        reach = self._steps * _STEP if reach is None else reach
        table = self._offsets(torch.Size([_OFFSETS]), exact.device)
        length = table.new_full((), _OFFSETS, dtype=torch.int32)
        parts: Iterable[tuple[torch.Tensor, torch.Tensor]] = [(exact, nearest)]
        if exact.is_contiguous():
            parts = zip(exact.view(-1).split(_CHUNK), nearest.view(-1).split(_CHUNK), strict=True)
        for wide, narrow in parts:
            places = wide.float().view(torch.int32).remainder(length).reshape(-1)
            other = wide.addcmul(wide, table.index_select(0, places).view(wide.shape), value=reach)
            other = other.clamp(-1, 1).where(wide.abs() <= 1, other).to(dtype)
            narrow.copy_(narrow.where((narrow == wide) | other.isinf() | narrow.isinf(), other))
        return nearest

    def rounded_in_float64(self, result: torch.Tensor) -> torch.Tensor:
        """No wider dtype shows which results are exact, so whole numbers are taken to be."""
        return result.where(result.frac() == 0, self.folded(result, result.dtype, alike=False))

    def folded(self, constant: torch.Tensor, dtype: torch.dtype, alike: bool) -> torch.Tensor:
        """A constant that was computed in `dtype`, whose exact value is no longer known."""
        offsets = self._offsets(torch.Size() if alike else constant.shape, constant.device)
        other = constant + constant * offsets * torch.finfo(dtype).eps
        return constant.where((constant.abs() == 1) | ~other.isfinite(), other)

    def _offsets(self, shape: torch.Size, device: torch.device, drift: float = 0) -> torch.Tensor:
        """From -1 to 1, for each element."""
        count, start = shape.numel(), int(self._draw.integers(_OFFSETS))
        row = self._sign * (_uniform_numbers()[start : start + min(count, _OFFSETS)] + drift)
        offsets = torch.from_numpy(row).to(device)
        if count > _OFFSETS:
            offsets = offsets.repeat(count // _OFFSETS + 1)[:count]
        return offsets.view(shape)


@functools.cache
def _uniform_numbers() -> Any:
    """Twice over, so that a row may start anywhere."""
    return np.tile(np.random.default_rng(0).uniform(-1, 1, _OFFSETS).astype(np.float32), 2)


def is_float(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and not value.is_nested and value.dtype in ORDINARY_FLOATS


def floats_in(value: Any) -> list[torch.Tensor]:
    return list(filter(is_float, tree_leaves(value)))


def _is_copied(result: torch.Tensor, plain: torch.Tensor, sources: list[torch.Tensor]) -> bool:
    if result.shape != plain.shape:  # Moving the terms has parted equal values, as for `unique`.
        return True

    def are_found(values: torch.Tensor, usual: torch.Tensor) -> bool:
        changed = values[(values != usual) & ~usual.isnan()]
        probes = changed[:: len(changed) // _PROBES + 1].tolist()
        return all(any(bool((source == probe).any()) for source in sources) for probe in probes)

    # One row shows most computations, and spares a look at the rest.
    row = (0,) * (result.ndim - 1) if result.numel() else ()
    return are_found(result[row], plain[row]) and are_found(result, plain)
