"""Nudges weights by a rounding step, or a few, to draw more samples of eager's noise."""

import contextlib
from collections.abc import Iterator

import torch

from ..tensors.subclasses import has_plain_storage, plain_parts

# The share of the weights that is moved. It is enough to change the roundings in every later layer.
# In half precision, a larger share would add so much noise that real faults would pass.
_SHARE_NUDGED = {torch.float32: 1 / 2, torch.bfloat16: 1 / 8, torch.float16: 1 / 8}
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def jitterable_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    # Inputs are left alone: users put them on ties and edges on purpose.
    return [
        weight.data
        for parameter in model.parameters()
        for _, weight in plain_parts(parameter)
        if weight.dtype in _BITS and has_plain_storage(weight) and 0 not in weight.stride()
    ]


@contextlib.contextmanager
def jittered(
    model: torch.nn.Module, compute: torch.dtype, run: int, steps: int = 1
) -> Iterator[None]:
    """Moves some weights by `steps` rounding steps, and moves them back on exit.

    Runs 1 and 2 move the same weights in opposite directions, as do 3 and 4. So if an activation
    lies next to a ReLU's kink, one run of each pair takes it across. The steps are added to the
    weights' bits, which can be undone exactly, so shared weights need no copy.
    """
    weights = [(weight, _nudgeable(weight)) for weight in jitterable_weights(model)]
    seed, sign = (run + 1) // 2, 1 if run % 2 else -1
    _nudge(weights, compute, seed, sign * steps)
    try:
        yield
    finally:
        _nudge(weights, compute, seed, -sign * steps)


def _nudgeable(weight: torch.Tensor) -> torch.Tensor | None:
    """A mask of the elements that may move, or None if all may.

    Zeros and infinities must stay: they would become denormals and NaNs.
    """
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
