"""Plain versions of the operators of quantised models, which torch has only in narrow dtypes.

Each works in the dtype of its floats, or in float32 if that is wider. Where the arguments have no
float tensor, `out_dtype` decides.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..tensors.precision import ORDINARY_FLOATS


def quantize(
    values: torch.Tensor, scale: Any, zero: Any, least: Any, most: Any, dtype: torch.dtype
) -> torch.Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    steps: torch.Tensor = (values.to(wide) * (1.0 / scale)).round() + zero
    return steps.clamp(least, most).to(dtype)


def _quantize_channels(
    values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int, *limits: Any
) -> torch.Tensor:
    return quantize(values.movedim(axis, -1), scales, zeros, *limits).movedim(-1, axis)


def dequantize(
    values: torch.Tensor, scale: Any, zero: Any, *limits: Any, out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    dtype = out_dtype or torch.float32
    wide = torch.promote_types(dtype, torch.float32)
    result: torch.Tensor = (values.to(wide) - (0 if zero is None else zero)) * scale
    return result.to(dtype)


def _dequantize_channels(
    values: torch.Tensor, scales: torch.Tensor, zeros: Any, axis: int, *limits: Any, **dtype: Any
) -> torch.Tensor:
    return dequantize(values.movedim(axis, -1), scales, zeros, **dtype).movedim(-1, axis)


def _scaled_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    if scale_a.dtype not in ORDINARY_FLOATS or scale_a.numel() not in (1, len(left)):
        raise NotImplementedError("a matrix product with a scale for each block")
    product = (left.to(scale_a.dtype) * scale_a) @ (right.to(scale_b.dtype) * scale_b)
    product = product if bias is None else product + bias
    dtype = out_dtype or left.dtype
    if scale_result is not None and dtype not in ORDINARY_FLOATS:
        product = product / scale_result
    return product.to(dtype)


def _int8_weight_mm(values: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> Any:
    return values @ weight.to(values.dtype).T * scales


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.quantize_per_tensor": quantize,
    "quantized_decomposed.quantize_per_channel": _quantize_channels,
    "quantized_decomposed.dequantize_per_tensor": dequantize,
    "quantized_decomposed.dequantize_per_channel": _dequantize_channels,
    "aten._scaled_mm": _scaled_mm,
    "aten._weight_int8pack_mm": _int8_weight_mm,
}
