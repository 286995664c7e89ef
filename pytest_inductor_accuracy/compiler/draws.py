"""Replaces torch's random kernels by ones that draw alike in every run.

A diagnosis copies this file into its script, so it needs only torch.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..core.boundary import hands_over

# The operators that fill a tensor with random numbers. randn_like, dropout and others call them.
_FILLS = (
    *("normal_", "uniform_", "bernoulli_.float", "bernoulli_.Tensor", "exponential_"),
    *("cauchy_", "log_normal_", "geometric_", "random_", "random_.from", "random_.to"),
)
# In float32, the chance to keep an element is exactly 1 at a rate below this.
_LEAST_REAL_RATE = 2.0**-25


def draws_by_position(device: str) -> contextlib.AbstractContextManager[None]:
    """Give each element the same random number, however its tensor is laid out.

    torch fills a tensor in the order of its memory, and the compiler may choose another layout
    than eager has. The kernels are replaced, so that this also holds under a C++ wrapper.
    """
    replacements: dict[str, Callable[..., Any]] = dict.fromkeys(_FILLS, _fill)
    # Only the CPU's dropout makes its mask with a fill.
    replacements["native_dropout"] = _dropout_on_cpu if device == "cpu" else _dropout
    return wrapped_kernels(device, replacements)


@contextlib.contextmanager
def wrapped_kernels(device: str, replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Each replacement gets ATen's own kernel and the dispatch keys, before the arguments."""
    key = torch._C._dispatch_key_for_device(device)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
            for name, replacement in replacements.items():
                with contextlib.suppress(RuntimeError):  # A device need not have all of them.
                    kernel = torch.library.get_kernel(f"aten::{name}", key)
                    library.impl(
                        name, functools.partial(replacement, kernel), key, with_keyset=True
                    )
        yield


@hands_over
def _fill(kernel: Any, keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    in_order = tensor.contiguous()
    kernel.call_boxed(keys, in_order, *args, **kwargs)
    return tensor if in_order is tensor else tensor.copy_(in_order)


@hands_over
def _dropout_on_cpu(
    kernel: Any, keys: Any, tensor: torch.Tensor, rate: float, train: bool | None
) -> Any:
    """Eager's dropout draws nothing at a rate of 1, so the kernel that stands for it must not."""
    with torch.random.fork_rng(devices=[], enabled=rate == 1):
        return kernel.call_boxed(keys, tensor, rate, train)


@hands_over
def _dropout(
    kernel: Any, keys: Any, tensor: torch.Tensor, rate: float, train: bool | None
) -> tuple[torch.Tensor, torch.Tensor]:
    in_order = tensor.contiguous()
    kept, mask = kernel.call_boxed(keys, in_order, rate, train)
    # CUDA keeps an element if its draw is below 1 - rate, and one draw in 2^25 is exactly 1. So
    # even a rate that stands for "never" would drop an element now and then.
    if rate < _LEAST_REAL_RATE:
        kept, mask = kept.copy_(in_order), mask.fill_(True)
    if in_order is tensor:
        return kept, mask
    laid_out = torch.empty_like(tensor), torch.empty_like(tensor, dtype=mask.dtype)
    return laid_out[0].copy_(kept), laid_out[1].copy_(mask)
