"""The loop over a workload's calls, which every run of either protocol goes through.

A diagnosis copies this file into its script. So of this package it imports only the modules that
are copied with it.
"""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pytest_inductor_accuracy.tensors.calls import invoke
from pytest_inductor_accuracy.tensors.leaves import tensors_in

# A direction is a whole number of steps, from -16 to 15, plus a half. Even bfloat16 holds that.
_DIRECTION_BITS = 4
# Directions shrink with the output's size, but no further than float16 can hold them exactly.
_MOST_HALVINGS = 8


def call_in_turn(
    forward: Callable[..., Any],
    calls: Iterable[Any],
    autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    loss_of: Callable[[Any], Any] | None = None,
    backward: Callable[[Any, Any], None] | None = None,
) -> Iterator[Any]:
    """Make each call, and then its backward pass if `backward` is given. Yield the outputs.

    It is a generator, so that its caller can look at the model between calls. The caller seeds
    the run, and switches gradients on or off.
    """
    for inputs in calls:
        with autocast():
            outputs = invoke(forward, inputs)
            loss = loss_of(outputs) if loss_of and backward else None
        if backward:
            backward(outputs, loss)
        yield outputs
        del outputs, loss  # They would otherwise hold their memory during the next call.


def backpropagate(outputs: Any, loss: torch.Tensor | None) -> None:
    """From the loss, or without one from all outputs."""
    if loss is not None:
        loss.backward()
        return
    roots = {name: tensor for name, tensor in tensors_in(outputs) if tensor.requires_grad}
    if roots:
        torch.autograd.backward(list(roots.values()), [direction(*root) for root in roots.items()])


def direction(name: str, output: torch.Tensor) -> torch.Tensor:
    """A random gradient for this output, which is exactly the same in every run and dtype.

    The mean of the output would not do: its gradient vanishes behind a softmax or a normalisation.
    """
    generator, reach = np.random.default_rng(zlib.crc32(name.encode())), 2**_DIRECTION_BITS
    steps = generator.integers(-reach, reach, size=tuple(output.shape), dtype=np.int8)
    halvings = min(_MOST_HALVINGS, round(math.log2(max(output.numel(), 1)) / 2))
    scale = 2.0 ** -(_DIRECTION_BITS + halvings)
    return (torch.as_tensor(steps).to(output.device, output.dtype) + 0.5) * scale
