"""Acts as if torch's default dtype were wider, in this thread alone.

`torch.set_default_dtype` would also change what the user's other threads make meanwhile.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..tensors.eager_internals import (
    Onlooker,
    TorchDispatchMode,
    call_with_modes_inside,
    schema,
    tensor_arguments,
    tree_map_only,
)

NARROW = (torch.float32, torch.bfloat16, torch.float16)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


class WideDefault(Onlooker):
    """Widens what takes the default dtype, such as `arange(0, 1, 0.1)` or `positions / 7`.

    A dtype that a call names is kept: a custom operator's kernel may rely on it.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.wider = dict.fromkeys(NARROW, dtype)
        self.wider |= dict.fromkeys((torch.complex32, torch.complex64), dtype.to_complex())

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        narrow = tensor.dtype in self.wider and not tensor.is_mkldnn
        return tensor.to(self.wider[tensor.dtype]) if narrow else tensor

    def missed_dtype(self, result: Any) -> torch.dtype | None:
        """The wide dtype that an operator's result should have had, if it came out narrower."""
        parts = result if isinstance(result, list | tuple) else [result]
        dtypes = (part.dtype for part in parts if isinstance(part, torch.Tensor))
        return next((self.wider[d] for d in dtypes if self.wider.get(d, d) != d), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {}, self)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], mode: TorchDispatchMode) -> Any:
        """If the operator is made of others, and has to be taken apart, they run under `mode`."""
        is_custom = func.namespace != "aten"
        is_wider = self._dtype != torch.get_default_dtype()
        if is_custom and is_wider and _are_plain_floats(tensor_arguments(args, kwargs)):
            with self, WideConstructors(self):
                return call_with_modes_inside(func, args, kwargs)
        result = func(*args, **kwargs)
        if not ((dtype := self.missed_dtype(result)) and _takes_default(func, args, kwargs)):
            return result
        # A second call would draw again, or might repeat a side effect.
        if not is_custom and torch.Tag.nondeterministic_seeded not in func.tags:
            result = self._repeat_in(dtype, func, args, kwargs, mode)
        return tree_map_only(torch.Tensor, self.widen, result)

    def _repeat_in(
        self,
        dtype: torch.dtype,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        mode: TorchDispatchMode,
    ) -> Any:
        with mode:
            whole = func.decompose(*args, **kwargs)
        if whole is not NotImplemented:
            return whole
        if has_dtype_argument(func):
            return func(*args, **{**kwargs, "dtype": dtype})
        return func(*tree_map_only(torch.Tensor, lambda t: t.to(self._dtype), args), **kwargs)


class WideConstructors(TorchFunctionMode):
    """torch rounds Python's numbers to the default dtype before a dispatch mode can see them."""

    def __init__(self, default: WideDefault) -> None:
        super().__init__()
        self.default = default

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _converts_numbers(func, args, kwargs) and (dtype := self.default.missed_dtype(result)):
            return func(*args, **{**kwargs, "dtype": dtype})
        return result


def has_dtype_argument(func: Any) -> bool:
    return any(argument.name == "dtype" for argument in schema(func).arguments)


def _are_plain_floats(tensors: list[torch.Tensor]) -> bool:
    """Whether some are floats, and none is of a subclass, which has to handle the call itself."""
    is_plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
    return is_plain and any(map(_is_inexact, tensors))


def _takes_default(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether nothing in the call says which floating-point dtype its result should have."""
    given = [*args, *kwargs.values()]
    if schema(func).is_mutable or any(isinstance(value, torch.dtype) for value in given):
        return False
    return not any(map(_is_inexact, tensor_arguments(args, kwargs)))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized


def _converts_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call makes a tensor of Python's numbers, and names no dtype for it."""
    if func not in _CONSTRUCTORS or len(args) != 1 or kwargs.get("dtype") is not None:
        return False
    return isinstance(args[0], float | complex | list | tuple)
