"""Halves the memory of a backward pass in float64, by keeping what it needs in float32."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..tensors.eager_internals import plain_eager, version_of
from .evaluation import references_in
from .graph_plan import GraphPlan
from .watching.memory import address_of

_FEWEST_BYTES = 1 << 15


class _Narrowed(NamedTuple):
    values: torch.Tensor
    version: int | None


def saving_narrowly(inputs: Collection[Any]) -> contextlib.AbstractContextManager[Any]:
    """The memory of the `inputs` is held anyway, so what lies in it is left as it is."""
    held, narrowed = set(map(address_of, inputs)), WeakIdKeyDictionary()

    def pack(tensor: torch.Tensor) -> Any:
        with plain_eager():
            if not _is_worth_it(tensor) or address_of(tensor) in held:
                return tensor.detach()
            if tensor not in narrowed or narrowed[tensor].version != version_of(tensor):
                narrowed[tensor] = _Narrowed(tensor.float(), version_of(tensor))
            return narrowed[tensor]

    def unpack(packed: Any) -> Any:
        with plain_eager():
            return packed.values.double() if isinstance(packed, _Narrowed) else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def narrowing_kept_outputs(plan: GraphPlan, inputs: Collection[Any]) -> Callable[[str, Any], Any]:
    """The same for `evaluate_graph`. A backward graph widens them again as it uses them."""
    held, visible = set(map(address_of, inputs)), plan.visible or range(len(plan.outputs))
    exact = {*references_in([plan.outputs[at] for at in visible]), *plan.updates.values()}

    def keep(name: str, value: Any) -> Any:
        is_kept = name not in exact and not plan.backward and _is_worth_it(value)
        return value.float() if is_kept and address_of(value) not in held else value

    return keep


def _is_worth_it(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.dtype != torch.float64:
        return False
    return bool(_FEWEST_BYTES <= tensor.nbytes <= tensor.untyped_storage().nbytes())
