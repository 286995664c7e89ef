"""Tells which operators must not be called for the check's sake, and reads their calls."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..compiler import internals
from ..numerics import fused_attention
from ..tensors.aliasing import Aliases, find_aliases
from ..tensors.eager_internals import (
    named_arguments,
    operator_named,
    plain_eager,
    tree_leaves,
    written_arguments,
)
from .definitions import definition_of, onednn
from .graph_plan import Operation
from .own_kernels import OwnKernel

DROPOUT, BERNOULLI = "aten.native_dropout", "aten.bernoulli"
# A keyword that no operator has. It marks a draw that repeats the one which began at this state.
SAVED_STATE = "saved state"
_OWN_NAMESPACES = ("aten", "prims", "inductor", *onednn.NAMESPACES)
_COLLECTIVES = re.compile("c10d|symm_mem|_dtensor")
# Attention and recurrent layers are tagged as random even if one of these turns their dropout off.
_SWITCHES = ("dropout_p", "dropout", "train", "training")


def operator_of(operation: Operation) -> Any:
    """For one whose results are given."""
    target = operation.target
    return target if isinstance(target, OwnKernel) else operator_named(str(target))


def is_foreign(operator: Any, is_called: bool = False) -> bool:
    """Whether it is a collective, or a custom operator that Inductor can only call.

    One that has a lowering is not, unless that is known to end in a call.
    """
    if isinstance(operator, OwnKernel):
        return True
    if operator.namespace in _OWN_NAMESPACES or definition_of(operator):
        return False
    return is_called or is_collective(operator) or not internals.has_lowering(operator)


def is_collective(operator: Any) -> bool:
    return bool(_COLLECTIVES.search(operator.namespace))


def is_empty(operator: Any) -> bool:
    """Whether it gives fresh memory, as torch.empty does."""
    return bool(re.match(r"(aten|prims)\.(new_)?empty", str(operator)))


def is_wait(operator: Any) -> bool:
    """It returns its argument, which is a tensor or a list of them."""
    return bool(re.match(r"_c10d_functional\.wait_tensors?\.", str(operator)))


def is_random(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call draws from torch's generator, or repeats such a draw."""
    if fused_attention.drops_out(operator, args, kwargs):
        return True
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = named_arguments(operator, args, kwargs)
    return not any(
        isinstance(off := given.get(name), int | float) and not off for name in _SWITCHES
    )


def family_of(operator: Any) -> str:
    """The same for an operator's overloads, and for its variants such as `_like` or in place."""
    if isinstance(operator, OwnKernel):
        return operator.name
    namespace, name = str(operator).split(".")[:2]
    return f"{namespace}.{re.sub('(_like|_functional|_out|_)$', '', name)}".replace(
        "_autograd.", "."
    )


def leaves_of_arguments(named: Mapping[str, Any]) -> dict[str, Any]:
    """A list's elements get names such as `weights[2]`."""
    return {
        f"{name}[{index}]" if isinstance(value, list | tuple) else name: leaf
        for name, value in named.items()
        for index, leaf in enumerate(tree_leaves(value))
    }


def written_tensors(operator: Any, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    leaves = leaves_of_arguments({name: named.get(name) for name in written_arguments(operator)})
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def overlaps(operator: Any, named: Mapping[str, Any]) -> Aliases:
    """The pairs of an argument that the operator writes to, and another in the same memory."""
    written, leaves = written_tensors(operator, named), leaves_of_arguments(named)
    read = {name: t for name, t in leaves.items() if torch.is_tensor(t) and name not in written}
    return find_aliases(written, read)


def drop_out(mask: torch.Tensor, values: torch.Tensor, rate: float, training: Any) -> Any:
    """The output of native_dropout, given its mask."""
    return values if training is False else values * mask / ((1 - rate) or 1)


def reinterpret(tensor: torch.Tensor, source: torch.dtype, wanted: torch.dtype) -> torch.Tensor:
    """The bits are those of the graph's own dtype, however wide the evaluation is."""
    with plain_eager():
        return tensor.to(source).view(wanted)


def state_before(draw: Any) -> torch.Tensor:
    """In a plan, stands for the generator's state. `replaying.py` gives it a value."""
    raise NotImplementedError("the state of a generator")
