"""Enlarges a sample, since most are too small to reach a kernel's vector loop."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from ...tensors.layouts import laid_out_like
from .trial_calls import OperatorSample

_MOST_ELEMENTS = 1 << 16


def grown_versions(
    sample: OperatorSample, size: int, keeps_integers: bool, with_numbers: bool = True
) -> Iterator[OperatorSample]:
    """In each, all dimensions of one size have the new size. Eager may refuse any of them.

    Last dimensions come first, since those are vectorised. `with_numbers` allows versions in which
    the numbers among the arguments grow too, as a shape must.
    """
    if not all(map(_is_plain, sample.tensors)):
        return
    numbers = list(_whole_numbers((sample.call.args, sample.call.kwargs))) * with_numbers
    sizes = [each for tensor in sample.tensors for each in reversed(tensor.shape)]
    fixed = {0, 1, size}
    if keeps_integers:
        fixed |= {n for t in sample.tensors[1:] if not t.is_floating_point() for n in t.shape}
    for old in dict.fromkeys(n for n in sizes or numbers if n > 0 and n not in fixed):
        shapes = [[size if n == old else n for n in t.shape] for t in sample.tensors]
        if max(map(math.prod, shapes), default=0) > _MOST_ELEMENTS:
            continue
        tensors = list(map(_refilled, sample.tensors, shapes))
        grown = OperatorSample(f"{sample.name} at size {size}", sample.call, tensors)
        if sizes:
            yield grown
        if old in numbers:
            args, kwargs = _replaced((sample.call.args, sample.call.kwargs), old, size)
            call = dataclasses.replace(sample.call, args=args, kwargs=kwargs)
            yield dataclasses.replace(grown, call=call)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and bool(tensor.numel())


def _refilled(given: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """New values from the range of the given ones, which the operator is known to be defined on."""
    if list(given.shape) == shape:
        return given
    old = given.detach()
    values = old.flatten()[torch.randint(old.numel(), shape, device=old.device)]
    if old.is_floating_point() and len(finite := old[old.isfinite()].float()):
        fresh = finite.min().lerp(finite.max(), torch.rand(shape, device=old.device))
        values = fresh.to(old.dtype).where(values.isfinite(), values)
    if not old.is_complex() and old.shape[-1] > 1 and old.equal(old.sort().values):
        values = values.sort().values
    return laid_out_like(old, values).requires_grad_(given.requires_grad)


def _whole_numbers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(part)


def _replaced(value: Any, old: int, new: int) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(part, old, new) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_replaced(part, old, new) for part in value])
    return new if type(value) is int and value == old else value
