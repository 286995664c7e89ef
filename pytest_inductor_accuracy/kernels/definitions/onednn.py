"""Plain versions of the oneDNN and MKL operators that freezing brings in, which have no float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ...numerics.quantised import dequantize, quantize
from ...tensors.eager_internals import named_arguments, operator_named, overload_for
from ...tensors.precision import ORDINARY_FLOATS

NAMESPACES = ("mkldnn", "mkl", "onednn")
_ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "none": lambda values, *_: values,
    "relu": functional.relu,
    "hardtanh": functional.hardtanh,
    "hardswish": functional.hardswish,
    "swish": functional.silu,
    "sigmoid": functional.sigmoid,
    "gelu": functional.gelu,
}


def _convolution(
    values: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
    *settings: Any,
) -> torch.Tensor:
    _require_none(activation)
    weight = weight.to_dense().to(values.dtype)
    return torch.convolution(values, weight, bias, stride, padding, dilation, False, [0], groups)


def _linear(
    values: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str,
    *settings: Any,
) -> torch.Tensor:
    _require_none(activation)
    return functional.linear(values, weight.to_dense().to(values.dtype), bias)


def _mkl_linear(
    values: torch.Tensor, packed: Any, weight: torch.Tensor, bias: torch.Tensor | None, rows: int
) -> torch.Tensor:
    return functional.linear(values, weight, bias)


def _quantised(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A quantised convolution or linear layer, with whatever sum and activation are fused in."""
    given = named_arguments(overload_for(operator_named(name), args, kwargs), args, kwargs)

    def first(*names: str) -> Any:
        return next((given[each] for each in names if given.get(each) is not None), None)

    wide = torch.promote_types(given["w_scale"].dtype, torch.float32)
    values = dequantize(given["qx"], given["x_scale"], given["x_zero_point"], out_dtype=wide)
    weight, is_linear = given["qw"].to_dense(), "stride" not in given
    # A linear layer's weight is packed with its output channels last.
    weight = weight if is_linear else weight.movedim(0, -1)
    weight = dequantize(weight, given["w_scale"], given["w_zero_point"], out_dtype=wide)
    bias = None if given["bias"] is None else given["bias"].to(wide)
    if is_linear:
        result = functional.linear(values, weight.T, bias)
    else:
        geometry = (given["stride"], given["padding"], given["dilation"], False, [0])
        result = torch.convolution(values, weight.movedim(-1, 0), bias, *geometry, given["groups"])
    if (other := first("qaccum", "other")) is not None:
        scale, zero = first("accum_scale", "other_scale"), first("accum_zero_point", "other_zp")
        result = result + dequantize(other, scale, zero, out_dtype=wide)
    activation = first("attr", "unary_attr", "post_op_name", "unary_post_op") or "none"
    numbers = first("scalars", "unary_scalars", "post_op_args", "unary_post_op_args") or ()
    form = first("algorithm", "unary_algorithm", "post_op_algorithm", "unary_post_op_algorithm")
    settings = {"approximate": form or "none"} if activation == "gelu" else {}
    result = _ACTIVATIONS[activation](result, *(n for n in numbers if n is not None), **settings)
    dtype = given["output_dtype"] or given["qx"].dtype
    if dtype in ORDINARY_FLOATS:
        result = result.to(dtype)
    else:
        scale, zero, limits = given["output_scale"], given["output_zero_point"], torch.iinfo(dtype)
        result = quantize(result, scale, zero, limits.min, limits.max, dtype)
    return given["qaccum"].copy_(result) if "qaccum" in given else result


def _require_none(activation: str) -> None:
    """Inductor fuses activations as it lowers a pattern, which `plain_graph` takes apart."""
    if activation != "none":
        raise NotImplementedError(f"oneDNN's fused {activation}")


QUANTISED: dict[str, Callable[..., torch.Tensor]] = {
    f"onednn.{name}": functools.partial(_quantised, f"onednn.{name}")
    for name in ("qconv_pointwise", "qconv2d_pointwise", "qlinear_pointwise")
}
DEFINITIONS: dict[str, Callable[..., torch.Tensor]] = {
    "mkldnn._convolution_pointwise.default": _convolution,
    "mkldnn._linear_pointwise.default": _linear,
    "mkl._mkl_linear": _mkl_linear,
    **QUANTISED,
}
