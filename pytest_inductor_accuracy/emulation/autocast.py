"""Gives the CPU's autocast the policy of CUDA's.

The policy is not restated here. CUDA's own autocast is given stand-ins for a call's tensors, and
the casts that it makes of those are then made of the real ones.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ..compiler.patching import private
from ..core.boundary import called_back, hands_over
from ..tensors.eager_internals import (
    TorchDispatchMode,
    fake_on,
    named_arguments,
    operator_named,
    operators_with_kernel,
    replaced_kernels,
    tensor_arguments,
    tree_map_only,
    without_autocast,
)
from .card import CARD

aten = torch.ops.aten
# The CPU has no kernels for these in half precision, so its own autocast goes on widening them.
_STILL_WIDENED = ("fft_", "stft", "avg_pool3d")
_CASTS = (aten.to.dtype, aten._to_copy.default)


@dataclass(frozen=True)
class _Policy:
    """What autocast makes of one call."""

    # It may be another overload, which takes the dtype of its result.
    operator: Any
    tensors: tuple[torch.dtype, ...]
    result: torch.dtype | None


class _Reached(Exception):
    """Ends a probe, with the call that autocast has made."""


class _Probe(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        named = named_arguments(func, args, kwargs)
        if func in _CASTS:
            return fake_on(CARD, args[0], named["dtype"])
        raise _Reached(func, named)


_policies: dict[Any, _Policy] = {}


@contextlib.contextmanager
def cudas_autocast() -> Iterator[None]:
    # What this sets up may belong to its thread, which must outlive those of the probes.
    private("torch._C", "_ensureCUDADeviceGuardSet")()
    uncast = (n for n in operators_with_kernel("AutocastCPU") if not n.startswith(_STILL_WIDENED))
    kernels: dict[str, Any] = dict.fromkeys(uncast, torch.library.fallthrough_kernel)
    for name in operators_with_kernel("AutocastCUDA"):
        operator = operator_named(f"aten.{name}" + ".default" * ("." not in name))
        kernels[name] = torch.compiler.disable(functools.partial(_cast_and_call, operator))
    device = property(_device_of_region, lambda region, name: vars(region).update(device=name))
    with (
        replaced_kernels("AutocastCPU", kernels),
        mock.patch.object(torch.autocast, "device", device, create=True),
    ):
        yield


def _device_of_region(region: torch.autocast) -> str:
    """A model's own `torch.autocast("cuda")` applies to the tensors that stand in for CUDA's."""
    name: str = vars(region)["device"]
    return "cpu" if name == CARD.type else name


@hands_over
def _cast_and_call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(operator, args, kwargs)
    policy = _policy_for(operator, named)
    dtypes = iter(policy.tensors)
    with without_autocast():
        named = tree_map_only(torch.Tensor, lambda tensor: tensor.to(next(dtypes)), named)
        return policy.operator(**named | ({"dtype": policy.result} if policy.result else {}))


@hands_over  # CUDA's autocast refuses a few operators.
def _policy_for(operator: Any, named: Mapping[str, Any]) -> _Policy:
    dtype = torch.get_autocast_dtype("cpu")
    key = operator, dtype, named.get("dtype"), _dtypes_in(named)
    if key not in _policies:
        # A new thread has none of the modes that trace the call.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            _policies[key] = thread.submit(_probe, operator, named, dtype).result()
    return _policies[key]


@hands_over
def _probe(operator: Any, named: Mapping[str, Any], dtype: torch.dtype) -> _Policy:
    stand_ins = _stand_ins(named)
    torch.set_autocast_enabled(CARD.type, True)
    torch.set_autocast_dtype(CARD.type, dtype)
    try:
        # Without autograd, no operator is taken apart before the probe sees it.
        with torch.inference_mode(), _Probe():
            operator(**stand_ins)
    except _Reached as reached:
        called, given = reached.args
    return _Policy(called, _dtypes_in(given), given.get("dtype"))


def _stand_ins(named: Mapping[str, Any]) -> Any:
    with called_back(), torch.inference_mode():
        mode = private("torch._subclasses.fake_tensor", "FakeTensorMode")()
        like = mode.from_tensor(torch.empty(1))
        named = tree_map_only((torch.SymInt, torch.SymFloat), lambda size: 1, dict(named))
        return tree_map_only(torch.Tensor, lambda t: fake_on(CARD, like, t.dtype), named)


def _dtypes_in(named: Mapping[str, Any]) -> tuple[torch.dtype, ...]:
    return tuple(tensor.dtype for tensor in tensor_arguments((), dict(named)))
