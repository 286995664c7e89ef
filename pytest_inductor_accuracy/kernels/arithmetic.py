"""The precisions in which a plan's operations are evaluated, besides the graph's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ..tensors.eager_internals import in_transform, tree_map_only
from ..tensors.precision import ORDINARY_FLOATS
from .definitions import COMPOUND
from .evaluation import apply
from .folding import fold
from .graph_plan import Operation, Role
from .room import make_for, where_fp64_is

# How far another float32 implementation may land: 32 rounding steps, since a fast approximation or
# a long sum loses several.
_FLOAT32_JITTER = 2.0**-19
_CAST = "prims.convert_element_type.default"
_SUMS = frozenset(
    {"sum", "mean", "var", "var_mean", "cumsum", "mm", "addmm", "bmm", "baddbmm"}
    | {"index_put", "scatter_add", "scatter_reduce"}
)


class _Wide:
    """Works in one precision, or in a wider one where the graph asks for that.

    A value that no arithmetic has touched may stay narrow, which spares copies of weights.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __call__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = where_fp64_is((args, kwargs))
        if operation.role in (Role.EXACT, Role.CONSTANT, Role.DELEGATED):
            return apply(operation, args, kwargs)
        is_cast = operation.target == _CAST and args[1] in ORDINARY_FLOATS
        if is_cast and self._widen(args[0].dtype) == self._widen(args[1]):
            return args[0]
        make_for(args)
        wide_args, wide_kwargs = map_aggregate((args, kwargs), self._widen)
        try:
            return apply(operation, wide_args, dict(wide_kwargs))
        except RuntimeError as error:
            may_lack_fp64 = operation.role is Role.ARITHMETIC and isinstance(operation.target, str)
            if not may_lack_fp64 or isinstance(error, torch.OutOfMemoryError):
                raise
        # Some operators, such as the product with int4 weights, go no further than float32.
        args, kwargs = map_aggregate((wide_args, wide_kwargs), _in_float32)
        return tree_map_only(torch.Tensor, self._widen, apply(operation, args, dict(kwargs)))

    def _widen_tensor(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.is_mkldnn:
            return value
        return value.to(self._widen(value.dtype))

    def _widen(self, value: Any) -> Any:
        if not isinstance(value, torch.dtype):
            return self._widen_tensor(value)
        inexact = value in ORDINARY_FLOATS or value.is_complex
        return torch.promote_types(value, self._dtype) if inexact else value


in_float64 = _Wide(torch.float64)
in_float32 = _Wide(torch.float32)


class Jittered:
    """What another correct kernel might compute. Each `number` gives other results.

    Inexact results move a little in float32. Inductor leaves out a rounding to half precision
    wherever it does not store the value, so this makes all of them, none, or some.
    """

    def __init__(self, number: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(number)
        self._share_rounded = (1.0, 0.0, 0.5)[number % 3]

    def __call__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A rounded copy of its target would lose a write, and vmap allows no random numbers.
        if operation.role is Role.IN_PLACE or in_transform():
            return in_float64(operation, args, kwargs)
        args, kwargs = where_fp64_is((args, kwargs))
        if operation.role is not Role.ARITHMETIC:
            return apply(operation, args, kwargs)
        name = str(operation.target).partition(".")[2].partition(".")[0]
        if name in _SUMS or operation.target in COMPOUND or operation.target is fold:
            # Where terms cancel, the error of a sum follows their size and not its own.
            args = map_aggregate(args, self._jitter)
        rounds = float(self._uniform(torch.Size(), self._generator.device)) < self._share_rounded
        dtype = operation.dtype if rounds else None
        return map_aggregate(in_float64(operation, args, kwargs), lambda v: self._round(v, dtype))

    def _round(self, value: Any, dtype: torch.dtype | None) -> Any:
        if not _is_float(value) or dtype == torch.float64:
            return value
        single = value.float()
        if value.dtype == torch.float64:
            single = torch.where(single == value, single, self._jitter(value).float())
        return single.to(dtype or torch.float32)

    def _jitter(self, value: Any) -> Any:
        if not _is_float(value):
            return value
        steps = 2 * self._uniform(value.shape, value.device).double() - 1
        return value * (1 + _FLOAT32_JITTER * steps)

    def _uniform(self, shape: torch.Size, device: torch.device) -> torch.Tensor:
        generator = self._generator
        return torch.rand(shape, generator=generator, device=generator.device).to(device)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in ORDINARY_FLOATS


def _in_float32(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    return value.float() if _is_float(value) else value
