"""Nudges weights by a rounding step, or a few, to draw more samples of eager's noise."""

import contextlib
from collections.abc import Iterator

import torch

from pytest_inductor_accuracy.check.copying import has_plain_storage

# Enough to change every rounding downstream. More would, in half precision, drown real faults.
_SHARE_NUDGED = {torch.float32: 1 / 2, torch.bfloat16: 1 / 8, torch.float16: 1 / 8}
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def jitterable_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    # Inputs are left alone: users put them on ties and edges on purpose.
    return [
        weight.data
        for weight in model.parameters()
        if weight.dtype in _BITS and has_plain_storage(weight) and 0 not in weight.stride()
    ]


@contextlib.contextmanager
def jittered(
    model: torch.nn.Module, compute: torch.dtype, run: int, steps: int = 1
) -> Iterator[None]:
    """Runs 1 and 2 nudge in opposite directions, and so on: one of each pair crosses a near kink.

    The nudge is added to the bits and taken off again, so shared weights need no copy.
    """
    weights = [(weight, _nudgeable(weight)) for weight in jitterable_weights(model)]
    seed, sign = (run + 1) // 2, 1 if run % 2 else -1
    _nudge(weights, compute, seed, sign * steps)
    try:
        yield
    finally:
        _nudge(weights, compute, seed, -sign * steps)


def _nudgeable(weight: torch.Tensor) -> torch.Tensor | None:
    """None if every element is. A zero would become a denormal, and an infinity a NaN."""
    limits, magnitude = torch.finfo(weight.dtype), weight.abs()
    ordinary = (magnitude >= limits.tiny) & (magnitude <= limits.max / 2)
    return None if ordinary.all() else ordinary


def _nudge(
    weights: list[tuple[torch.Tensor, torch.Tensor | None]],
    compute: torch.dtype,
    seed: int,
    steps: int,
) -> None:
    generator = torch.Generator().manual_seed(seed)
    half_share = _SHARE_NUDGED[compute] / 2
    for weight, nudgeable in weights:
        bits = weight.view(_BITS[weight.dtype])
        draw = torch.rand(weight.shape, generator=generator).to(weight.device)
        direction = (draw < half_share).to(bits.dtype) - (draw > 1 - half_share).to(bits.dtype)
        if nudgeable is not None:
            direction *= nudgeable
        step = max(1, round(torch.finfo(compute).eps / torch.finfo(weight.dtype).eps))
        bits.add_(direction, alpha=steps * step)
