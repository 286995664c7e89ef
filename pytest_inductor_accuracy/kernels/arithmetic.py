"""The precisions in which a plan's operations are evaluated, besides the graph's own."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ..numerics.sampler import Sampler, floats_in, is_elementwise, is_float
from ..tensors.eager_internals import in_transform, operator_named, tree_map_only
from ..tensors.precision import ORDINARY_FLOATS
from .definitions import COMPOUND
from .evaluation import apply
from .graph_plan import Operation, Role
from .room import make_for, where_fp64_is

_CAST = "prims.convert_element_type.default"
_FILLS = ("aten.full.default", "aten.scalar_tensor.default")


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


class Sampled:
    """What another correct kernel might compute. Each `number` gives other results.

    Inductor leaves out a rounding to half precision wherever it does not store the value, so this
    makes all of them, none, or some.
    """

    def __init__(self, number: int) -> None:
        self._sampler = Sampler(number)
        draw = random.Random(number)
        self._rounds = (lambda: True, lambda: False, lambda: draw.getrandbits(1))[number % 3]

    def __call__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A rounded copy of its target would lose a write, and under vmap no value can be looked at.
        if operation.role is Role.IN_PLACE or in_transform():
            return in_float64(operation, args, kwargs)
        args, kwargs = where_fp64_is((args, kwargs))
        if operation.role is not Role.ARITHMETIC:
            return apply(operation, args, kwargs)
        dtype = operation.dtype if self._rounds() else None
        return map_aggregate(self._result(operation, args, kwargs), lambda v: self._round(v, dtype))

    def _result(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def run(terms: Any) -> Any:
            return in_float64(operation, terms, kwargs)

        target = operation.target
        if target in COMPOUND:
            return run(self._sampler.moved(args))
        plain = run(args)
        if is_elementwise(operator_named(target) if isinstance(target, str) else target):
            return plain
        other = self._sampler.combined(run, args, plain) if floats_in(plain) else None
        return plain if other is None else other

    def _round(self, value: Any, dtype: torch.dtype | None) -> Any:
        if not is_float(value) or dtype == torch.float64:
            return value
        return self._sampler.rounded(value, torch.float32).to(dtype or torch.float32)


class WithFoldedConstants:
    """Float64, but with the constants that another correct folding might have given.

    What the graph itself computes in float64 is rounded another way, as no narrower run shows that.
    """

    def __init__(self, number: int) -> None:
        self._sampler = Sampler(2 * number)  # The opposite errors would be just as large.

    def __call__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value, dtype = in_float64(operation, args, kwargs), operation.dtype
        is_fill = operation.target in _FILLS
        if dtype is None or dtype not in ORDINARY_FLOATS or in_transform():
            return value
        if is_fill or operation.role is Role.CONSTANT:
            return self._sampler.folded(value.to_dense().double(), dtype, alike=is_fill)
        if dtype == torch.float64 and operation.role is Role.ARITHMETIC and is_float(value):
            return self._sampler.rounded_in_float64(value)
        return value


def _in_float32(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    return value.float() if is_float(value) else value
