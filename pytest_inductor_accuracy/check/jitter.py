"""Nudges weights by a rounding step, or a few, to draw more samples of eager's noise."""

import contextlib
import math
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
    model: torch.nn.Module, compute: torch.dtype, seed: int, steps: int = 1
) -> Iterator[None]:
    """Flipping a bit twice restores it, so weights shared with other runs need no copy."""
    weights = jitterable_weights(model)
    _flip_bits(weights, compute, seed, steps)
    try:
        yield
    finally:
        _flip_bits(weights, compute, seed, steps)


def _flip_bits(weights: list[torch.Tensor], compute: torch.dtype, seed: int, steps: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        stored = torch.finfo(weight.dtype)
        bit = max(0, round(math.log2(steps * torch.finfo(compute).eps / stored.eps)))
        chosen = (torch.rand(weight.shape, generator=generator) < _SHARE_NUDGED[compute]).to(
            weight.device
        )
        chosen &= weight.isfinite() & (weight.abs() >= stored.tiny)
        bits = weight.view(_BITS[weight.dtype])
        bits ^= chosen.to(bits.dtype) << bit
