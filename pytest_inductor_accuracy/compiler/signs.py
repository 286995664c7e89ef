"""Gives eigenvectors and singular vectors the same signs in every run, and eigenvalues one order.

Those are the solver's choice, and the least change of its input may alter them. A diagnosis copies
this file into its script, so it imports only what is copied with it.
"""

import contextlib
import math
from typing import Any

import torch

from ..core.boundary import hands_over
from .draws import wrapped_kernels


def fixed_signs(device: str) -> contextlib.AbstractContextManager[None]:
    kernels = {"_linalg_eigh": _eigh, "linalg_eig": _eig, "_linalg_eigvals": _eigvals}
    return wrapped_kernels(device, {**kernels, "_linalg_svd": _svd})


@hands_over
def _eigh(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    values, vectors = kernel.call_boxed(keys, *args, **kwargs)
    return values, vectors.mul_(_turns(vectors)) if vectors.numel() else vectors


@hands_over
def _eig(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    values, vectors = _eigh(kernel, keys, *args, **kwargs)
    order = _order(values)
    vectors.copy_(vectors.gather(-1, order.unsqueeze(-2).expand(vectors.shape)))
    return values.copy_(values.gather(-1, order)), vectors


@hands_over
def _eigvals(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    values = kernel.call_boxed(keys, *args, **kwargs)
    return values.copy_(values.gather(-1, _order(values)))


@hands_over
def _svd(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    left, values, right = kernel.call_boxed(keys, *args, **kwargs)
    if left.numel() and right.numel():
        paired = values.shape[-1]
        turns = _turns(left[..., :paired])
        left[..., :paired].mul_(turns)
        right[..., :paired, :].mul_(turns.mT.conj_physical())
    return left, values, right


def _turns(columns: torch.Tensor) -> torch.Tensor:
    """What makes each column point along a fixed direction, which no symmetry of the data has."""
    places = torch.arange(1, columns.shape[-2] + 1, device=columns.device, dtype=torch.float32)
    along = (columns * places.sqrt().unsqueeze(-1).add(1).cos()).sum(-2, keepdim=True)
    # Under a dispatch mode, a lazy conjugate would be ignored here.
    return along.sgn().conj_physical().where(along.abs() > 0, 1)


def _order(values: torch.Tensor) -> torch.Tensor:
    """Along a slanted line, so that conjugates do not tie."""
    return (values.real + values.imag / math.pi).argsort(stable=True, dim=-1)
