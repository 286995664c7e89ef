"""The inputs of a snippet, each of which can be written as a Python expression."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from ...tensors.eager_internals import tree_map_only

# The name of the dictionary that has the values which are too long to write out.
SAVED = "saved"
_MOST_WRITTEN_OUT = 24
_USUAL_DTYPES = (torch.float32, torch.int64, torch.bool)
_WRITABLE_DTYPES = (
    *(torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int16),
    *(torch.int8, torch.uint8, *_USUAL_DTYPES),
)


@dataclass(frozen=True, eq=False)
class Argument:
    value: Any
    # If so, random numbers of about the same range take the place of its elements.
    is_random: bool = False

    @classmethod
    def copy_of(cls, value: Any) -> "Argument":
        """With its layout, and with whether it needs a gradient."""
        return cls(tree_map_only(torch.Tensor, _copy, value))

    @property
    def is_plain(self) -> bool:
        return _is_plain(self.value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape) if self.is_plain else ()

    @property
    def has_own_values(self) -> bool:
        """Whether random numbers would make its expression shorter."""
        return self.is_plain and not self.is_random and not _is_constant(self.value)

    def narrowed(self, dim: int, size: int, from_the_end: bool) -> "Argument":
        part = self.value.detach().narrow(dim, (self.shape[dim] - size) * from_the_end, size)
        return self._holding(part.clone())

    def contiguous(self) -> "Argument":
        return self._holding(self.value.detach().contiguous()) if self.is_plain else self

    def _holding(self, tensor: torch.Tensor) -> "Argument":
        return dataclasses.replace(self, value=tensor.requires_grad_(self.value.requires_grad))

    def expression(self, saved: dict[str, Any], with_gradient: bool) -> str:
        """What cannot be written out is put into `saved`."""
        if type(self.value) in (int, bool, float):
            return _number(self.value)
        if not self.is_plain:
            return _kept_in(saved, self.value)
        elements, layout = _apart_from_layout(self.value.detach())
        text = self._elements(elements, saved) + layout
        return text + ".requires_grad_()" * (with_gradient and self.value.requires_grad)

    def _elements(self, tensor: torch.Tensor, saved: dict[str, Any]) -> str:
        shape = str(tuple(tensor.shape))
        device = f', device="{tensor.device.type}"' * (not tensor.is_cpu)
        options = f", dtype={tensor.dtype}" * (tensor.dtype not in _USUAL_DTYPES) + device
        if not tensor.numel():
            return f"torch.empty({shape}, dtype={tensor.dtype}{device})"
        if _is_constant(tensor):
            return f"torch.full({shape}, {_written_out(tensor.flatten()[0])}{options})"
        if not self.is_random:
            if tensor.numel() > _MOST_WRITTEN_OUT:
                return _kept_in(saved, tensor.clone())
            return f"torch.tensor({_written_out(tensor)}{options})"
        if tensor.dtype == torch.bool:
            return f"torch.randint(2, {shape}, dtype=torch.bool{device})"
        if not tensor.is_floating_point():
            return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{options})"
        largest = float(tensor.nan_to_num(0, 0, 0).abs().max()) or 1.0
        power = round(math.log10(largest))
        draw = f"torch.{'randn' if (tensor < 0).any() else 'rand'}({shape}{options})"
        return f"({draw} * 1e{power})" if abs(power) > 1 else draw


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_strided = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    return is_strided and value.dtype in _WRITABLE_DTYPES


def _is_constant(tensor: torch.Tensor) -> bool:
    flat = tensor.detach().flatten()
    is_same = (flat == flat[:1]) & (flat.signbit() == flat[:1].signbit())
    return bool(is_same.all() or flat.isnan().all())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    bare = tensor.detach()
    if _is_plain(tensor):
        copy = _span(bare).clone().as_strided(bare.shape, bare.stride()).detach()
    else:
        copy = bare.clone()
    return copy.requires_grad_(tensor.requires_grad)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


def _apart_from_layout(tensor: torch.Tensor) -> tuple[torch.Tensor, str]:
    """A contiguous tensor, and the call that makes the given one of it."""
    if tensor.is_contiguous():
        return tensor, ""
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    if (in_memory := tensor.permute(order)).is_contiguous():
        return in_memory, f".permute{tuple(map(order.index, range(tensor.ndim)))}"
    return _span(tensor), f".as_strided({tuple(tensor.shape)}, {tensor.stride()})"


def _kept_in(saved: dict[str, Any], value: Any) -> str:
    saved[name := f"input{len(saved)}"] = value
    return f'{SAVED}["{name}"]'


def _written_out(tensor: torch.Tensor) -> str:
    """A float gets the fewest digits that give it back."""
    if tensor.ndim:
        return f"[{', '.join(map(_written_out, tensor))}]"
    value = tensor.item()
    if isinstance(value, float) and math.isfinite(value):
        rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        value = next(x for x in rounded if torch.tensor(x, dtype=tensor.dtype).item() == value)
    return _number(value)


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
