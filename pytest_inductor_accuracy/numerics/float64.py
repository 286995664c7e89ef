"""Runs a model in float64 operator by operator, with the random numbers that eager drew."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..tensors.eager_internals import TorchDispatchMode, schema, tree_map_only
from ..tensors.leaves import tensors_in
from ..tensors.subclasses import is_wrapper
from .randomness import DRAWN_IN_EAGERS_DTYPE, RANDOM_FILLS

aten = torch.ops.aten
_NARROW = (torch.float32, torch.bfloat16, torch.float16)
# How far float32 arithmetic may be off ahead of a cast, as a share of the value and of the RMS.
_NUDGE = 8 * torch.finfo(torch.float32).eps
_NO_FP64_KERNEL = re.compile(r"\b(Double|[fF]loat64|FP64)\b")
_CONVOLUTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


class Float64(TorchDispatchMode):
    """Runs every operator in float64, whatever dtype the weights have or the model asks for.

    With float32 as `dtype`, it runs them all in that instead. torch's default dtype is left alone,
    because the user's other threads share it.

    With `keeps_casts`, a cast to a dtype below float32 still rounds. `nudge`, 1 or -1, then moves
    the value a little before that, to where a correct float32 run might have had it.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        random_dtypes: Iterable[torch.dtype],
        dtype: torch.dtype = torch.float64,
        keeps_casts: bool = False,
        nudge: int = 0,
    ) -> None:
        super().__init__()
        self.keeps_casts, self._nudge = keeps_casts, nudge
        self.met_a_cast = False
        self.dtype = dtype
        self._wider = {**dict.fromkeys(_NARROW, dtype), torch.complex64: dtype.to_complex()}
        self._random_dtypes = iter(random_dtypes)
        self.narrow_operators: set[str] = set()

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        narrow = tensor.dtype in self._wider and not tensor.is_mkldnn
        return tensor.to(self._wider[tensor.dtype]) if narrow else tensor

    def missed_dtype(self, result: Any) -> torch.dtype | None:
        """The wide dtype that an operator's result should have had, if it came out narrower."""
        parts = result if isinstance(result, list | tuple) else [result]
        dtypes = (part.dtype for part in parts if isinstance(part, torch.Tensor))
        return next((self._wider[d] for d in dtypes if self._wider.get(d, d) != d), None)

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
        if func.is_view:
            return func(*args, **kwargs)
        if _is_narrowing_cast(func, args, kwargs):
            self.met_a_cast = True
            if self.keeps_casts:
                return self.widen(func(self._nudged(args[0]), **kwargs))
        if func.overloadpacket in DRAWN_IN_EAGERS_DTYPE:
            dtype = next(self._random_dtypes, None)
            if dtype in _NARROW:
                return self._draw_as_eager_did(func, args, kwargs, dtype)
        if kwargs.get("dtype") in self._wider:
            kwargs["dtype"] = self._wider[kwargs["dtype"]]
        if func is aten.embedding.default:  # Spares a float64 copy of the whole table.
            return self.widen(func(*args, **kwargs))
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, self.widen, (args, kwargs))
        try:
            result = func(*wide_args, **wide_kwargs)
        except RuntimeError as error:
            if schema(func).is_mutable or not _NO_FP64_KERNEL.search(str(error)):
                raise
            self.narrow_operators.add(func.overloadpacket.__name__)
            args, kwargs = tree_map_only(torch.Tensor, _to_float32, (args, kwargs))
            return tree_map_only(torch.Tensor, self.widen, func(*args, **kwargs))
        if args and result is wide_args[0] and result is not args[0]:
            return args[0].copy_(result)  # An in-place operator, on a tensor that stayed narrow.
        if (dtype := self.missed_dtype(result)) and _takes_default_dtype(func, args, kwargs):
            if func.namespace == "aten" and torch.Tag.nondeterministic_seeded not in func.tags:
                return self._repeat_in(dtype, func, args, kwargs)
            # A second call would draw again, or might repeat a side effect.
            return tree_map_only(torch.Tensor, self.widen, result)
        return result

    def _repeat_in(self, dtype: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What a call such as `arange(0, 1, 0.1)` or `positions / 7` gives with a wide default."""
        with self:
            whole = func.decompose(*args, **kwargs)
        if whole is not NotImplemented:
            return whole
        if any(argument.name == "dtype" for argument in schema(func).arguments):
            return func(*args, **{**kwargs, "dtype": dtype})
        return func(*tree_map_only(torch.Tensor, lambda t: t.to(self.dtype), args), **kwargs)

    def _nudged(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._nudge:
            return tensor
        size = tensor.abs().nan_to_num(0.0, 0.0)
        moved = tensor + self._nudge * _NUDGE * (size + size.square().mean().sqrt())
        return torch.where(tensor.float() == tensor, tensor, moved)  # Exact values are inputs.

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
        if any(argument.name == "dtype" for argument in schema(func).arguments):
            kwargs["dtype"] = dtype
        return self.widen(func(*narrow, **kwargs))


class _BeforeDispatch(TorchFunctionMode):
    """Widens what `Float64` would see too late.

    Before it dispatches, torch rejects a convolution of mixed dtypes, and rounds Python's numbers
    to the default dtype when it makes a tensor of them.
    """

    def __init__(self, mode: Float64) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS:
            args, kwargs = tree_map_only(torch.Tensor, self._mode.widen, (args, kwargs))
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _converts_numbers(func, args, kwargs) and (dtype := self._mode.missed_dtype(result)):
            return func(*args, **{**kwargs, "dtype": dtype})
        return result


@contextlib.contextmanager
def in_float64(mode: Float64) -> Iterator[None]:
    with mode, _BeforeDispatch(mode):
        yield


def _takes_default_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether nothing in the call says which floating-point dtype its result should have."""
    tensors = [tensor for _, tensor in tensors_in([args, kwargs])]
    inexact = any(t.is_floating_point() or t.is_complex() or t.is_quantized for t in tensors)
    return not inexact and not schema(func).is_mutable


def _converts_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call makes a tensor of Python's numbers, and names no dtype for it."""
    if func not in _CONSTRUCTORS or len(args) != 1 or kwargs.get("dtype") is not None:
        return False
    return isinstance(args[0], float | complex | list | tuple)


def _is_narrowing_cast(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    dtype = kwargs.get("dtype")
    if func is not aten._to_copy.default or dtype is None or not dtype.is_floating_point:
        return False
    return bool(dtype.itemsize < torch.float32.itemsize and args[0].dtype == torch.float64)


def _is_quantized_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a tensor subclass that could not be converted to float64 as a whole."""
    return tensor.dtype in _NARROW and is_wrapper(tensor)


def _to_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
