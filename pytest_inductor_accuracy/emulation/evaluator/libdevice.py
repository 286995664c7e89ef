"""The functions of NVIDIA's libdevice, and the few lines of inline assembly that we know."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from . import floats
from .values import Array, tensor_of

Formula = Callable[..., Array]


def from_torch(function: Callable[..., torch.Tensor]) -> Formula:
    return lambda *xs: function(*map(tensor_of, xs)).numpy()


def _in_float64(function: Formula) -> Formula:
    """For functions that lose more than a bit or two in float32."""
    return lambda *xs: function(*[x.astype(np.float64) for x in xs])


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    result: Array = whole + np.copysign(np.abs(x - whole) >= 0.5, x)
    return result


def _binary_exponent(x: Array) -> Array:
    limits = np.iinfo(np.int32)
    special = [np.isinf(x), (x == 0) | np.isnan(x)]
    return np.select(special, [limits.max, limits.min], np.frexp(x)[1] - 1)


def _even_bessel(function: Callable[..., torch.Tensor]) -> Formula:
    """At infinity torch gives NaN, where libdevice gives the limit."""
    return _in_float64(lambda x: np.where(np.isinf(x), np.abs(x), from_torch(function)(x)))


def _odd_bessel(function: Callable[..., torch.Tensor]) -> Formula:
    return _in_float64(lambda x: np.where(np.isinf(x), x, from_torch(function)(x)))


def _fading_bessel(function: Callable[..., torch.Tensor], *, both_ways: bool) -> Formula:
    fades = np.isinf if both_ways else np.isposinf
    return _in_float64(lambda x: np.where(fades(x), 0.0, from_torch(function)(x)))


# Each of these is for float64 under its name, and for float32 with an "f" after it.
_IN_BOTH_WIDTHS: Mapping[str, Formula] = {
    "acos": from_torch(torch.acos),
    "acosh": from_torch(torch.acosh),
    "asin": from_torch(torch.asin),
    "asinh": from_torch(torch.asinh),
    "atan": from_torch(torch.atan),
    "atan2": from_torch(torch.atan2),
    "atanh": from_torch(torch.atanh),
    "cbrt": np.cbrt,
    "ceil": np.ceil,
    "copysign": np.copysign,
    "cos": from_torch(torch.cos),
    "cosh": _in_float64(np.cosh),
    "cyl_bessel_i0": _even_bessel(torch.special.i0),
    "cyl_bessel_i1": _odd_bessel(torch.special.i1),
    "erf": from_torch(torch.erf),
    "erfc": from_torch(torch.erfc),
    "erfcx": _in_float64(from_torch(torch.special.erfcx)),
    "erfinv": _in_float64(from_torch(torch.erfinv)),
    "exp": from_torch(torch.exp),
    "exp10": _in_float64(lambda x: np.power(10.0, x)),
    "exp2": from_torch(torch.exp2),
    "expm1": from_torch(torch.expm1),
    "fabs": np.abs,
    "floor": np.floor,
    "fma": floats.fused_multiply_add,
    "fmod": np.fmod,
    "hypot": np.hypot,
    "ilogb": _binary_exponent,
    "j0": _fading_bessel(torch.special.bessel_j0, both_ways=True),
    "j1": _fading_bessel(torch.special.bessel_j1, both_ways=True),
    "ldexp": np.ldexp,
    "lgamma": _in_float64(from_torch(torch.lgamma)),
    "llrint": lambda x: floats.truncated(np.rint(x), np.dtype(np.int64)),
    "llround": lambda x: floats.truncated(_round_half_away(x), np.dtype(np.int64)),
    "log": from_torch(torch.log),
    "log10": from_torch(torch.log10),
    "log1p": from_torch(torch.log1p),
    "log2": from_torch(torch.log2),
    "nearbyint": np.rint,
    "nextafter": np.nextafter,
    "pow": np.power,
    "powi": _in_float64(np.power),
    "rint": np.rint,
    "round": _round_half_away,
    "rsqrt": from_torch(torch.rsqrt),
    "sin": from_torch(torch.sin),
    "sinh": _in_float64(np.sinh),
    "sqrt": np.sqrt,
    "tan": from_torch(torch.tan),
    "tanh": from_torch(torch.tanh),
    "trunc": np.trunc,
    "y0": _fading_bessel(torch.special.bessel_y0, both_ways=False),
    "y1": _fading_bessel(torch.special.bessel_y1, both_ways=False),
}
_NAMED_OTHERWISE: Mapping[tuple[str, ...], Formula] = {
    ("fadd_rn", "dadd_rn"): np.add,
    ("fsub_rn", "dsub_rn"): np.subtract,
    ("fmul_rn", "dmul_rn"): np.multiply,
    ("fdiv_rn", "ddiv_rn", "fast_fdividef"): np.divide,
    ("frcp_rn", "drcp_rn"): np.reciprocal,
    ("fsqrt_rn", "dsqrt_rn"): np.sqrt,
    ("fmaf_rn", "fma_rn"): floats.fused_multiply_add,
    ("finitef", "isfinited"): np.isfinite,
    ("isinff", "isinfd"): np.isinf,
    ("isnanf", "isnand"): np.isnan,
    ("signbitf", "signbitd"): np.signbit,
    ("fast_cosf",): from_torch(torch.cos),
    ("fast_expf",): from_torch(torch.exp),
    ("fast_log2f",): from_torch(torch.log2),
    ("fast_logf",): from_torch(torch.log),
    ("fast_sinf",): from_torch(torch.sin),
}
FUNCTIONS: Mapping[str, Formula] = {
    **{f"__nv_{name}": formula for name, formula in _IN_BOTH_WIDTHS.items()},
    **{f"__nv_{name}f": formula for name, formula in _IN_BOTH_WIDTHS.items()},
    **{f"__nv_{name}": formula for names, formula in _NAMED_OTHERWISE.items() for name in names},
}

# Inductor writes the first two for atan. The others order one launch after another, as ours are.
ASSEMBLY: Mapping[str, Formula] = {
    "fma.rn.f32 $0, $1, $2, $3;": floats.fused_multiply_add,
    "rcp.approx.ftz.f32 $0, $1;": np.reciprocal,
    "griddepcontrol.wait; // dummy $0": lambda: np.zeros((1, 1, 1)),
    "griddepcontrol.launch_dependents; // dummy $0": lambda: np.zeros((1, 1, 1)),
}
