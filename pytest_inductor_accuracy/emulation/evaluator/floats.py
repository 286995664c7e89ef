"""Conversions to and from floats, and the few operations on them that NumPy defines otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .ttir import DTYPES
from .values import Array, array_of, bits_of, tensor_of, where

_NARROW = {
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}
_BITS = {1: torch.int8, 2: torch.int16}


def is_float(element: str) -> bool:
    return element in _NARROW or DTYPES[element].kind == "f"


def widened(x: Array, element: str) -> Array:
    """Turns the bits of a float below 32 bits into a float32, and leaves anything else alone."""
    if element not in _NARROW:
        return x
    return tensor_of(x).view(_NARROW[element]).float().numpy()


def rounded(x: Array, element: str) -> Array:
    """Converts to the nearest value, with ties to even. The 8-bit floats saturate."""
    if element not in _NARROW:
        return x.astype(DTYPES[element], copy=False)
    dtype = _NARROW[element]
    tensor = tensor_of(x if x.dtype == np.float32 else _rounded_to_odd(x))
    if dtype.itemsize == 1:
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype).view(_BITS[dtype.itemsize]).numpy()


def rounded_towards_zero(x: Array, element: str) -> Array:
    nearest = rounded(x, element)
    overshot = np.abs(widened(nearest, element)) > np.abs(x)
    bits: Array = bits_of(nearest) - overshot
    return bits.view(nearest.dtype)


def _rounded_to_odd(x: Array) -> Array:
    """A float32 that can be rounded again without the error of rounding twice."""
    x = x.astype(np.float64, copy=False)
    cut = rounded_towards_zero(x, "f32")
    bits: Array = bits_of(cut) | (cut != x)
    return bits.view(np.float32)


def truncated(x: Array, dtype: np.dtype[Any]) -> Array:
    """Converts a float to an integer as PTX does: towards zero, and saturating."""
    limits = np.iinfo(dtype)
    if dtype.itemsize == 8 or x.itemsize == 8:
        for_nan = np.array(1 << (limits.bits - 1), f"u{dtype.itemsize}").view(dtype)
    else:
        for_nan = np.array(0, dtype)
    result: Array = np.maximum(x, x.dtype.type(limits.min)).astype(dtype)
    result[x >= x.dtype.type(limits.max + 1)] = limits.max
    result[np.isnan(x)] = for_nan
    return result


def _with_signed_zeros(extreme: np.ufunc, tie: np.ufunc) -> Callable[[Array, Array], Array]:
    """On a GPU -0.0 is less than 0.0, where NumPy may give either."""

    def apply(a: Array, b: Array) -> Array:
        result: Array = extreme(a, b)
        if (tied := a == b).any():
            return array_of(where(tied, tie(bits_of(a), bits_of(b)).view(a.dtype), result))
        return result

    return apply


maximum = _with_signed_zeros(np.maximum, np.bitwise_and)
minimum = _with_signed_zeros(np.minimum, np.bitwise_or)
maximum_ignoring_nan = _with_signed_zeros(np.fmax, np.bitwise_and)
minimum_ignoring_nan = _with_signed_zeros(np.fmin, np.bitwise_or)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """a * b + c as a float64, with the product not rounded."""
    product: Array = np.multiply(a, b, dtype=np.float64)
    total: Array = product + c
    if a.dtype != np.float64:
        return total
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost_in_product = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    part_of_c = total - product
    lost = (product - (total - part_of_c)) + (c - part_of_c) + lost_in_product
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's split of a float64, into two whose products with other such halves are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
