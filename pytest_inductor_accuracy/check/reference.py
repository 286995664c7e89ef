"""The run in higher precision that eager and compiled are both measured against."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_inductor_accuracy.check.faults import headline, out_of_memory
from pytest_inductor_accuracy.check.internals import TorchDispatchMode, schema, tree_map_only
from pytest_inductor_accuracy.check.observation import Observation, observe
from pytest_inductor_accuracy.check.subject import Subject

log = logging.getLogger(__name__)
aten = torch.ops.aten

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_WIDER = {**dict.fromkeys(_NARROW, torch.float64), torch.complex64: torch.complex128}
_NO_FP64_KERNEL = re.compile(r"\b(Double|[fF]loat64|FP64)\b")
_CONVOLUTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
)
_RANDOM_FILLS = {
    *(aten.bernoulli_, aten.uniform_, aten.normal_, aten.exponential_),
    *(aten.cauchy_, aten.log_normal_, aten.geometric_, aten.random_),
}
_RANDOM = _RANDOM_FILLS | {
    *(aten.rand, aten.randn, aten.rand_like, aten.randn_like),
    *(aten.bernoulli, aten.normal, aten.poisson, aten.native_dropout),
}


@dataclass(frozen=True)
class Reference:
    observation: Observation | None
    name: str
    note: str | None = None


class RandomDtypes(TorchDispatchMode):
    """Notes the dtype of each random draw: one seed gives other numbers in another dtype."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: list[torch.dtype] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "overloadpacket", None) in _RANDOM:
            self.dtypes.append((result[0] if isinstance(result, tuple) else result).dtype)
        return result


class Float64(TorchDispatchMode):
    """Runs every operator in float64, whatever dtype the weights have or the model asks for."""

    def __init__(self, random_dtypes: Iterable[torch.dtype]) -> None:
        super().__init__()
        self._random_dtypes = iter(random_dtypes)
        self.narrow_operators: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is aten.view.dtype and args[0].dtype in _WIDER.values():
            raise NotImplementedError("the model reinterprets the bits of a float")
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in _RANDOM:
            dtype = next(self._random_dtypes, None)
            if dtype in _NARROW:
                return _draw_as_eager_did(func, args, kwargs, dtype)
        if kwargs.get("dtype") in _WIDER:
            kwargs["dtype"] = _WIDER[kwargs["dtype"]]
        if func is aten.embedding.default:  # Spares a float64 copy of the whole table.
            return _widen(func(*args, **kwargs))
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
        try:
            result = func(*wide_args, **wide_kwargs)
        except RuntimeError as error:
            if schema(func).is_mutable or not _NO_FP64_KERNEL.search(str(error)):
                raise
            self.narrow_operators.add(func.overloadpacket.__name__)
            args, kwargs = tree_map_only(torch.Tensor, _to_float32, (args, kwargs))
            return tree_map_only(torch.Tensor, _widen, func(*args, **kwargs))
        if args and result is wide_args[0] and result is not args[0]:
            return args[0].copy_(result)  # An in-place operator, on a tensor that stayed narrow.
        return result


class WideConvolutions(TorchFunctionMode):
    """Convolutions compare their arguments' dtypes before a dispatch mode could widen them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS:
            args, kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def in_float64(mode: Float64) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with mode, WideConvolutions():
            yield
    finally:
        torch.set_default_dtype(default)


def run_reference(subject: Subject, random_dtypes: Sequence[torch.dtype]) -> Reference:
    """The best reference that can be had. Without any, eager stands in for it."""
    note = None
    for name, dtype, device, force in _attempts(subject):
        try:
            # Draws from a generator of the model's own went unrecorded.
            draws = itertools.chain(random_dtypes, itertools.repeat(subject.precision.storage))
            mode = Float64(draws) if force else None
            observation = _run(subject, dtype, device, mode)
            if mode and mode.narrow_operators:
                name += f" but for {', '.join(sorted(mode.narrow_operators))}"
                note = "those operators have no fp64 kernel, and ran in float32"
            return Reference(observation, name, note)
        except Exception as error:
            if out_of_memory(error) and subject.device.is_cpu:
                raise
            log.warning("no %s reference", name, exc_info=True)
            if dtype is not None:
                note = note or f"the fp64 run raised {headline(error)}"
        subject.device.release_memory()
    return Reference(None, "eager", note)


_Attempt = tuple[str, torch.dtype | None, torch.device | None, bool]


def _attempts(subject: Subject) -> Iterator[_Attempt]:
    """(name, dtype of the weights or None to share them, device, whether to force operators)."""
    if subject.device.has_fp64():
        if subject.loaded.read_only_weights and not subject.config.training:
            yield "fp64", None, None, True
        yield "fp64", torch.float64, None, True
    if not subject.device.is_cpu:
        yield "fp64 on cpu", torch.float64, torch.device("cpu"), True
    if subject.device.has_fp64():
        yield "fp64 weights and inputs", torch.float64, None, False
    if subject.precision.compute != torch.float32:
        yield "float32", torch.float32, None, False


def _run(
    subject: Subject,
    dtype: torch.dtype | None,
    device: torch.device | None,
    mode: Float64 | None,
) -> Observation:
    instance = subject.instance(dtype or torch.float64, device, share_weights=dtype is None)
    with in_float64(mode) if mode else contextlib.nullcontext():
        return observe(subject, instance, autocast=False)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def _to_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _draw_as_eager_did(func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    narrow = tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args
    )
    if func.overloadpacket in _RANDOM_FILLS:
        return args[0].copy_(func(*narrow, **kwargs))
    if func.overloadpacket is aten.native_dropout:
        _, mask = func(*narrow, **kwargs)
        kept = 1 if args[2] is False else 1 - args[1]
        return _widen(args[0]) * mask / (kept or 1), mask
    if any(argument.name == "dtype" for argument in schema(func).arguments):
        kwargs["dtype"] = dtype
    return _widen(func(*narrow, **kwargs))
