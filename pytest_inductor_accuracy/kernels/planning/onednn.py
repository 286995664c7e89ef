"""Plain versions of the oneDNN and MKL operators that freezing brings in, which have no float64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

NAMESPACES = ("mkldnn", "mkl", "onednn")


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


def _require_none(activation: str) -> None:
    """Inductor fuses activations as it lowers a pattern, which `plain_graph` takes apart."""
    if activation != "none":
        raise NotImplementedError(f"oneDNN's fused {activation}")


PLAIN_VERSIONS: dict[str, Callable[..., torch.Tensor]] = {
    "mkldnn._convolution_pointwise.default": _convolution,
    "mkldnn._linear_pointwise.default": _linear,
    "mkl._mkl_linear.default": _mkl_linear,
    "mkl._mkl_linear": _mkl_linear,
}
