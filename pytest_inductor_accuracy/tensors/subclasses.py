"""Tensor subclasses that wrap other tensors, such as DTensor and torchao's quantized weights.

Many of them support only a few operators, so the check works on the plain tensors inside.
"""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch


def is_wrapper(tensor: torch.Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not tensor.is_nested and bool(_inner_tensors(tensor))


def plain_parts(tensor: torch.Tensor, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensor itself, or those that it wraps. A single wrapped tensor keeps the path."""
    if not is_wrapper(tensor):
        yield path, tensor
        return
    if hasattr(tensor, "trigger_wait"):  # The result of a collective, which may be under way.
        tensor.trigger_wait()
    inner = _inner_tensors(tensor)
    for name, part in inner.items():
        yield from plain_parts(part, f"{path}.{name}" if len(inner) > 1 else path)


def without_nesting(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of a nested tensor as an ordinary one, through which gradients still flow."""
    return tensor.values() if tensor.is_nested else tensor


def rewrapped(wrapper: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Another wrapper like this one, around converted tensors of the same sizes and dtypes."""
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
        inner |= {name: convert(part) for name, part in _inner_tensors(wrapper).items()}
        copied = type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
    else:
        copied = wrapper.clone()
    return cast(torch.Tensor, copied.detach() if copied.requires_grad else copied)


def _inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    declares = hasattr(wrapper, "__tensor_flatten__")
    names = wrapper.__tensor_flatten__()[0] if declares else vars(wrapper)
    parts = {name: getattr(wrapper, name) for name in names}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
        and not is_freed(tensor)
    )


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees the memory of the weights that it gathered. Reading one would then crash."""
    dense = tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper(tensor)
    return dense and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
