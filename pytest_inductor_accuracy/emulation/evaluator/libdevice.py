"""The functions of NVIDIA's libdevice, and the few lines of inline assembly that we know."""

from collections.abc import Callable, Mapping
from math import inf, nan

import numpy as np
import torch

from . import floats
from .values import Array, tensor_of

Formula = Callable[..., Array]


def _from_torch(function: Callable[..., torch.Tensor]) -> Formula:
    return lambda *xs: function(*map(tensor_of, xs)).numpy()


def _in_float64(function: Formula) -> Formula:
    """For functions that in float32 are inaccurate, or round by a lane's place in the array."""
    return lambda *xs: function(*[x.astype(np.float64) for x in xs])


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    result: Array = whole + np.copysign(np.abs(x - whole) >= 0.5, x)
    return result


def _binary_exponent(x: Array) -> Array:
    limits = np.iinfo(np.int32)
    special = [np.isinf(x), (x == 0) | np.isnan(x)]
    return np.select(special, [limits.max, limits.min], np.frexp(x)[1] - 1)


def _bessel(function: Callable[..., torch.Tensor], below: float, above: float) -> Formula:
    """`below` and `above` are its limits at the two infinities, where torch gives NaN."""
    finite = _from_torch(function)
    return _in_float64(lambda x: np.select([x == -inf, x == inf], [below, above], finite(x)))


# Each of these is for float64 under its name, and for float32 with an "f" after it.
_IN_BOTH_WIDTHS: Mapping[str, Formula] = {
    "acos": _from_torch(torch.acos),
    "acosh": _in_float64(_from_torch(torch.acosh)),
    "asin": _from_torch(torch.asin),
    "asinh": _in_float64(_from_torch(torch.asinh)),
    "atan": _from_torch(torch.atan),
    "atan2": _in_float64(_from_torch(torch.atan2)),
    "atanh": _in_float64(_from_torch(torch.atanh)),
    "cbrt": _in_float64(np.cbrt),
    "ceil": np.ceil,
    "copysign": np.copysign,
    "cos": _from_torch(torch.cos),
    "cosh": _in_float64(np.cosh),
    "cyl_bessel_i0": _bessel(torch.special.i0, inf, inf),
    "cyl_bessel_i1": _bessel(torch.special.i1, -inf, inf),
    "erf": _from_torch(torch.erf),
    "erfc": _from_torch(torch.erfc),
    "erfcx": _in_float64(_from_torch(torch.special.erfcx)),
    "erfinv": _in_float64(_from_torch(torch.erfinv)),
    "exp": _from_torch(torch.exp),
    "exp10": _in_float64(lambda x: np.power(10.0, x)),
    "exp2": _in_float64(_from_torch(torch.exp2)),
    "expm1": _from_torch(torch.expm1),
    "fabs": np.abs,
    "floor": np.floor,
    "fma": floats.fused_multiply_add,
    "fmod": np.fmod,
    "hypot": np.hypot,
    "ilogb": _binary_exponent,
    "j0": _bessel(torch.special.bessel_j0, 0.0, 0.0),
    "j1": _bessel(torch.special.bessel_j1, 0.0, 0.0),
    "ldexp": np.ldexp,
    "lgamma": _in_float64(_from_torch(torch.lgamma)),
    "llrint": lambda x: floats.truncated(np.rint(x), np.dtype(np.int64)),
    "llround": lambda x: floats.truncated(_round_half_away(x), np.dtype(np.int64)),
    "log": _from_torch(torch.log),
    "log10": _from_torch(torch.log10),
    "log1p": _from_torch(torch.log1p),
    "log2": _from_torch(torch.log2),
    "nearbyint": np.rint,
    "nextafter": np.nextafter,
    "pow": _in_float64(_from_torch(torch.pow)),
    "powi": _in_float64(_from_torch(torch.pow)),
    "rint": np.rint,
    "round": _round_half_away,
    "rsqrt": _from_torch(torch.rsqrt),
    "sin": _from_torch(torch.sin),
    "sinh": _in_float64(np.sinh),
    "sqrt": np.sqrt,
    "tan": _from_torch(torch.tan),
    "tanh": _from_torch(torch.tanh),
    "trunc": np.trunc,
    "y0": _bessel(torch.special.bessel_y0, nan, 0.0),
    "y1": _bessel(torch.special.bessel_y1, nan, 0.0),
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
    ("fast_cosf",): _from_torch(torch.cos),
    ("fast_expf",): _from_torch(torch.exp),
    ("fast_log2f",): _from_torch(torch.log2),
    ("fast_logf",): _from_torch(torch.log),
    ("fast_sinf",): _from_torch(torch.sin),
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
