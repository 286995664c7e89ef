"""The programs of `--optimizer`. A diagnosis copies this file into its script."""

from collections.abc import Iterator
from typing import Any

import torch

from ...core.boundary import hands_over
from ...numerics.directions import backward_from_outputs

_STEPS = 3


@hands_over
def train_with_sgd(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)
    return _take_steps(optimizer, model, args, kwargs)


@hands_over
def train_with_adamw(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    # With the usual eps of 1e-8, a gradient that is mere rounding moves its weight by a whole step
    # in a random direction. That noise would hide any fault, and float16 cannot hold such an eps.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-3, weight_decay=0.1)
    return _take_steps(optimizer, model, args, kwargs)


@hands_over
def _take_steps(optimizer: Any, model: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    step = torch.compile(optimizer.step)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        outputs = model(*args, **kwargs)
        backward_from_outputs(outputs)
        step()
        yield outputs
