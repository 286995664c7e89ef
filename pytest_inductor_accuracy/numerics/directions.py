"""The gradients from which a backward pass starts where there is no loss."""

import math
import zlib
from typing import Any

import numpy as np
import torch

from ..tensors.calls import invoke
from ..tensors.leaves import tensors_in

# A direction is a whole number of steps, from -16 to 15, plus a half. Even bfloat16 holds that.
_DIRECTION_BITS = 4
# Directions shrink with the output's size, but no further than float16 can hold them exactly.
_MOST_HALVINGS = 8


def direction(name: str, output: torch.Tensor) -> torch.Tensor:
    """A random gradient for this output, which is exactly the same in every run and dtype.

    The mean of the output would not do: its gradient vanishes behind a softmax or a normalisation.
    """
    generator, reach = np.random.default_rng(zlib.crc32(name.encode())), 2**_DIRECTION_BITS
    steps = generator.integers(-reach, reach, size=tuple(output.shape), dtype=np.int8)
    halvings = min(_MOST_HALVINGS, round(math.log2(max(output.numel(), 1)) / 2))
    scale = 2.0 ** -(_DIRECTION_BITS + halvings)
    values = (torch.as_tensor(steps).to(output.device, output.dtype) + 0.5) * scale
    if hasattr(output, "device_mesh"):  # The gradient of a DTensor must be one too.
        return type(output).from_local(values, output.device_mesh)  # type: ignore[attr-defined,no-any-return]
    return values


def backward_from_outputs(outputs: Any) -> None:
    """Start a backward pass from every output that has a gradient, each in its direction."""
    roots = {n: t.values() if t.is_nested else t for n, t in tensors_in(outputs) if t.requires_grad}
    if roots:
        directions = [direction(*root) for root in roots.items()]
        invoke(torch.autograd.backward, (list(roots.values()), directions))
