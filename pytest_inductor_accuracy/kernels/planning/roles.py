"""Decides from a node of the final graph how its operation can be evaluated."""

import operator
from typing import Any

import torch
from torch import fx

from ...compiler.lowering_names import HigherOrderOperator, OpOverload, OpOverloadPacket
from ...numerics import fused_attention
from .. import operators
from ..definitions import control_flow, definition_of, onednn
from ..graph_plan import Role
from ..own_kernels import OwnKernel
from . import plain_graph

# In a node's meta data: whether it was lowered to a call of its own operator.
IS_CALLED = "accuracy_is_called"
aten = torch.ops.aten
# These only select elements. Leaving them narrow spares a float64 copy of a whole table.
_SELECTIONS = (aten.embedding.default, aten.index.Tensor, operator.getitem)
# Arithmetic on sizes uses Python's own functions, and a few such as torch.sym_max.
_PLAIN_MODULES = ("_operator", "math", "builtins", "torch", plain_graph.__name__)


def role_of(node: fx.Node) -> Role:
    if isinstance(node.target, OwnKernel):
        return Role.FOREIGN
    if operators.is_empty(node.target):
        sizes = getattr(node.meta.get("val"), "shape", ())
        has_no_element = any(type(size) is int and size == 0 for size in sizes)
        return Role.EXACT if has_no_element else Role.UNWRITTEN
    return _role(node.target, node)


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def _role(target: Any, node: fx.Node) -> Role:
    if target in _SELECTIONS or is_view(target):
        return Role.EXACT
    if str(target) in control_flow.WITH_OWN_FUNCTIONS or operators.is_wait(target):
        return Role.DELEGATED
    if definition_of(target) and not fused_attention.drops_out(target, node.args, node.kwargs):
        return Role.ARITHMETIC
    if isinstance(target, OpOverloadPacket):  # Some passes leave the choice of overload open.
        roles = {_role(getattr(target, name), node) for name in target.overloads()}
        is_clear = roles <= {Role.ARITHMETIC} or roles <= {Role.EXACT}
        return roles.pop() if is_clear and not str(target).endswith("_") else Role.UNKNOWN
    if isinstance(target, HigherOrderOperator):
        return Role.UNKNOWN
    if not isinstance(target, OpOverload):
        return Role.EXACT if getattr(target, "__module__", None) in _PLAIN_MODULES else Role.UNKNOWN
    if target.namespace in onednn.NAMESPACES:
        return Role.UNKNOWN
    if operators.is_foreign(target, is_called=bool(node.meta.get(IS_CALLED))):
        return Role.FOREIGN
    return Role.RANDOM if operators.is_random(target, node.args, node.kwargs) else Role.ARITHMETIC
