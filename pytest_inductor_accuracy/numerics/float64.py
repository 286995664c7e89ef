"""Runs a model in float64 operator by operator, with the random numbers that eager drew."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..tensors.eager_internals import TorchDispatchMode, schema, tree_map_only
from ..tensors.subclasses import is_wrapper
from . import fused_attention, mixed_products, quantised
from .default_dtype import NARROW, WideConstructors, WideDefault, has_dtype_argument
from .fused_dropout import FusedDropout
from .randomness import DRAWN_IN_EAGERS_DTYPE, RANDOM_FILLS

aten = torch.ops.aten
_NO_FP64_KERNEL = re.compile(r"\b(Double|[fF]loat64|FP64)\b")
_PLAIN_WHEN_WIDE: dict[str, Any] = {**fused_attention.DEFINITIONS, **mixed_products.DEFINITIONS}
# What attention in fp64 drops its weights with, on a GPU and on the CPU.
_DROPOUTS = (aten.native_dropout, aten.bernoulli_)
_CONVOLUTIONS = tuple(
    getattr(owner, f"conv{kind}{dims}d")
    for owner in (torch, aten)  # An exported model calls ATen's.
    for kind in ("", "_transpose")
    for dims in (1, 2, 3)
)


class Float64(TorchDispatchMode):
    """Runs every operator in float64, whatever dtype the weights have or the model asks for.

    With float32 as `dtype`, it runs them all in that instead.

    With `keeps_casts`, a cast to a dtype below float32 still rounds.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        random_dtypes: Iterable[torch.dtype | FusedDropout],
        dtype: torch.dtype = torch.float64,
        keeps_casts: bool = False,
    ) -> None:
        super().__init__()
        self.keeps_casts = keeps_casts
        self.met_a_cast = False
        self.dtype = dtype
        self.default = WideDefault(dtype)
        self._wider, self.widen = self.default.wider, self.default.widen
        self._random_dtypes = iter(random_dtypes)
        self.narrow_operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):
            raise NotImplementedError(f"the body of {func.__name__} cannot be forced to float64")
        kwargs = dict(kwargs or {})
        if any(isinstance(arg, torch.Tensor) and _is_quantized_wrapper(arg) for arg in args):
            return NotImplemented  # It turns the call into plain operators, which come back here.
        if func is aten.view.dtype and args[0].dtype in self._wider.values():
            raise NotImplementedError("the model reinterprets the bits of a float")
        if func.overloadpacket is aten.to:  # In inference mode a cast arrives whole, as a view.
            with self:
                return func.decompose(*args, **kwargs)
        if plain := quantised.DEFINITIONS.get(str(func.overloadpacket)):
            with self:
                return plain(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if _is_narrowing_cast(func, args, kwargs):
            self.met_a_cast = True
            if self.keeps_casts:
                return self.widen(func(args[0], **kwargs))
        if func.overloadpacket in DRAWN_IN_EAGERS_DTYPE:
            dtype = next(self._random_dtypes, None)
            if isinstance(dtype, FusedDropout):
                if func.overloadpacket in _DROPOUTS and dtype.fits(args[0]):
                    return _dropped_by(dtype.draw(args[0]), func, args)
            elif dtype in NARROW:
                return self._draw_as_eager_did(func, args, kwargs, dtype)
        if kwargs.get("dtype") in self._wider:
            kwargs["dtype"] = self._wider[kwargs["dtype"]]
        if func is aten.embedding.default:  # Spares a float64 copy of the whole table.
            return self.widen(func(*args, **kwargs))
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, self.widen, (args, kwargs))
        plain = _PLAIN_WHEN_WIDE.get(str(func))
        if plain and not fused_attention.drops_out(func, args, kwargs):
            return plain(*wide_args, **wide_kwargs)
        try:
            result = self.default.call(func, wide_args, wide_kwargs, self)
        except RuntimeError as error:
            if schema(func).is_mutable or not self.lacks_fp64(error):
                raise
            self.narrow_operators.add(func.overloadpacket.__name__)
            args, kwargs = tree_map_only(torch.Tensor, _to_float32, (args, kwargs))
            return tree_map_only(torch.Tensor, self.widen, func(*args, **kwargs))
        if args and result is wide_args[0] and result is not args[0]:
            return args[0].copy_(result)  # An in-place operator, on a tensor that stayed narrow.
        return result

    def lacks_fp64(self, error: RuntimeError) -> bool:
        return bool(_NO_FP64_KERNEL.search(str(error)))

    def _draw_as_eager_did(
        self, func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Any:
        narrow = tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args
        )
        if func.overloadpacket in RANDOM_FILLS:
            return args[0].copy_(func(*narrow, **kwargs))
        if func.overloadpacket is aten.native_dropout:
            _, mask = func(*narrow, **kwargs)
            kept = 1 if args[2] is False else 1 - args[1]
            return self.widen(args[0]) * mask / (kept or 1), mask
        if has_dtype_argument(func):
            kwargs["dtype"] = dtype
        return self.widen(func(*narrow, **kwargs))


class _WideConvolutions(WideConstructors):
    """Widens a convolution's arguments early: torch rejects mixed dtypes before it dispatches."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", func) in _CONVOLUTIONS:
            args, kwargs = tree_map_only(torch.Tensor, self.default.widen, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)


@contextlib.contextmanager
def in_float64(mode: Float64) -> Iterator[None]:
    with mode, _WideConvolutions(mode.default):
        yield


def _dropped_by(mask: torch.Tensor, func: Any, args: Any) -> Any:
    if func.overloadpacket is aten.bernoulli_:
        return args[0].copy_(mask)
    return args[0] * mask / (1 - args[1] or 1), mask


def _is_narrowing_cast(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    dtype = kwargs.get("dtype")
    if func is not aten._to_copy.default or dtype is None or not dtype.is_floating_point:
        return False
    return bool(dtype.itemsize < torch.float32.itemsize and args[0].dtype == torch.float64)


def _is_quantized_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a tensor subclass that could not be converted to float64 as a whole."""
    return tensor.dtype in NARROW and is_wrapper(tensor)


def _to_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
