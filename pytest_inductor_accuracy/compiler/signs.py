"""Gives eigenvectors and singular vectors the same signs in every run.

Their signs are the solver's choice, and the least change of its input may flip one. A diagnosis
copies this file into its script, so it imports only what is copied with it.
"""

import contextlib
from typing import Any

import torch

from ..core.boundary import hands_over
from .draws import wrapped_kernels


def fixed_signs(device: str) -> contextlib.AbstractContextManager[None]:
    kernels = {"_linalg_eigh": _eigenvectors, "linalg_eig": _eigenvectors, "_linalg_svd": _svd}
    return wrapped_kernels(device, kernels)


@hands_over
def _eigenvectors(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    values, vectors = kernel.call_boxed(keys, *args, **kwargs)
    return values, vectors.mul_(_turns(vectors)) if vectors.numel() else vectors


@hands_over
def _svd(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    left, values, right = kernel.call_boxed(keys, *args, **kwargs)
    if left.numel() and right.numel():
        paired = values.shape[-1]
        turns = _turns(left[..., :paired])
        left[..., :paired].mul_(turns)
        right[..., :paired, :].mul_(turns.mT.conj())
    return left, values, right


def _turns(columns: torch.Tensor) -> torch.Tensor:
    """What makes each column point along a fixed direction, which no symmetry of the data has."""
    places = torch.arange(1, columns.shape[-2] + 1, device=columns.device, dtype=torch.float32)
    along = (columns * places.sqrt().unsqueeze(-1).add(1).cos()).sum(-2, keepdim=True)
    return along.sgn().conj().where(along.abs() > 0, 1)
