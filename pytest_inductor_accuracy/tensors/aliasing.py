"""Finds which tensors share memory, so that writing to one would change another."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .subclasses import has_plain_storage

Aliases = frozenset[tuple[str, str]]

# NumPy's exact overlap test can take exponential time. If it needs more work than this, the two
# tensors count as overlapping.
_MOST_WORK = 10_000


def find_aliases(
    outputs: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]
) -> Aliases:
    """The pairs of an output and another tensor (or output) that have an element in common."""
    by_storage: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, tensor in (*sorted(outputs.items()), *others.items()):
        if has_plain_storage(tensor):
            by_storage[tensor.untyped_storage().data_ptr()].append((name, tensor))
    return frozenset(
        (name, other_name)
        for sharers in by_storage.values()
        for (name, tensor), (other_name, other) in itertools.combinations(sharers, 2)
        if name in outputs and _overlap(tensor, other)
    )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Sharing a storage is not enough, because Inductor may put separate results in one buffer.
    try:
        return bool(np.shares_memory(_footprint(first), _footprint(second), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError, which has moved between its versions.
        return True


def _footprint(tensor: torch.Tensor) -> Any:
    """An array with the tensor's addresses. It is never read, so it may describe device memory."""

    class Addresses:
        __array_interface__: Any = {  # noqa: RUF012
            "version": 3,
            "typestr": f"|V{tensor.element_size()}",
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
        }

    return np.asarray(Addresses())
