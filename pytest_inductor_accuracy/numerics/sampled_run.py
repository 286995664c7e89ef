"""Runs a model in eager as another correct implementation might. Each tensor keeps its dtype."""

import functools
from typing import Any

import torch

from ..tensors.calls import invoke_with
from ..tensors.eager_internals import (
    Onlooker,
    is_faking,
    is_unstored_zero,
    named_arguments,
    tensor_arguments,
    tree_leaves,
    tree_map_only,
    without_autocast,
    written_arguments,
)
from ..tensors.subclasses import has_plain_storage, is_wrapper
from . import tie_orders
from .sampler import Sampler, floats_in, is_elementwise, is_float

_HALVES = (torch.bfloat16, torch.float16)
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")


class SampledRun(Onlooker):
    """Each operator runs as it is, and then its results are replaced by the sampler's.

    `compute` is the dtype that the model computes in.
    """

    def __init__(self, sampler: Sampler, compute: torch.dtype, has_fp64: bool) -> None:
        super().__init__()
        self._sampler, self._compute = sampler, compute
        self._widest = torch.float64 if has_fp64 else torch.float32

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(func) in _CONTROL_FLOW:
            return invoke_with(func, [self._sampling_in(arg) for arg in args], kwargs)
        tensors = tensor_arguments(args, kwargs)
        if hasattr(func, "overloadpacket") and any(map(is_wrapper, tensors)):
            return NotImplemented  # It turns the call into plain operators, which come back here.
        if is_faking() or not (_may_run_twice(func) and all(map(has_plain_storage, tensors))):
            return invoke_with(func, args, kwargs)
        if tie_orders.is_unforeseeable(func, kwargs):
            order = tie_orders.shuffled(self._sampler.number)
            return tie_orders.Reordered(str(func), order)(*args, **kwargs)
        given = args, kwargs
        if written_arguments(func):
            given = tree_map_only(torch.Tensor, torch.clone, given)
        result = invoke_with(func, args, kwargs)
        plain = _results(func, args, kwargs, result)
        if (floats := floats_in(plain)) and not any(map(is_unstored_zero, floats)):
            with without_autocast():
                self._replace(plain, self._other_results(func, given, plain), func)
        return result

    def _sampling_in(self, body: Any) -> Any:
        if not callable(body):
            return body

        def sampled(*args: Any) -> Any:
            with self:
                return invoke_with(body, args, {})

        return sampled

    def _other_results(self, func: Any, given: Any, plain: list[Any]) -> list[Any] | None:
        def run(arguments: Any, dtype: torch.dtype) -> list[Any]:
            widen = functools.partial(_widened, dtype)
            args, kwargs = tree_map_only((torch.Tensor, torch.dtype), widen, arguments)
            return _results(func, args, kwargs, func(*args, **kwargs))

        try:
            if is_elementwise(func):
                is_half = all(each.dtype in _HALVES for each in floats_in(plain))
                return run(given, torch.float32 if is_half else self._widest)
            in_float32 = functools.partial(run, dtype=torch.float32)
            other: list[Any] | None = self._sampler.combined(in_float32, given, plain)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return None  # It has no wider form, or refuses terms that have left its domain.
        return other

    def _replace(self, plain: list[Any], others: list[Any] | None, func: Any) -> None:
        for own, other in zip(plain, others or (), strict=False):
            if not isinstance(own, torch.Tensor) or own.shape != getattr(other, "shape", None):
                continue
            if not has_plain_storage(own) or 0 in own.stride():
                continue
            if is_float(own) and other.dtype != own.dtype:
                other = self._sampler.rounded(other, own.dtype, self._reach(own.dtype, func))
            own.copy_(other)

    def _reach(self, dtype: torch.dtype, func: Any) -> float | None:
        """None leaves it to the sampler."""
        # The compiler leaves out roundings to half precision, which no run in these dtypes can. So
        # such a result goes to either of its neighbours. A float32 model's own casts are exact.
        if dtype in _HALVES and self._compute in _HALVES:
            return torch.finfo(dtype).eps / 4
        # An update in place, as an optimizer makes, is rounded once by any implementation.
        return torch.finfo(torch.float32).eps if written_arguments(func) else None


def _may_run_twice(func: Any) -> bool:
    """Whether it is a function of its arguments' values alone, and has results of its own."""
    if getattr(func, "namespace", None) != "aten" or func.is_view or "as_strided" in str(func):
        return False
    return {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}.isdisjoint(func.tags)


def _results(func: Any, args: Any, kwargs: dict[str, Any], returned: Any) -> list[Any]:
    names = written_arguments(func)
    if names and returned is None:
        returned = list(map(named_arguments(func, args, kwargs).get, names))
    return list(tree_leaves(returned))


def _widened(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.promote_types(value, dtype) if value in (torch.float32, *_HALVES) else value
    return value.to(torch.promote_types(value.dtype, dtype)) if is_float(value) else value
