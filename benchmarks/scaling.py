"""Which nodes of a final graph can be scaled so that its results really change."""

from typing import Any

import torch
from torch.fx import Node

_REWRITTEN = ("mm", "addmm", "bmm", "convolution", "add", "mul", "div", "sub", "erf", "tanh")
_PASS_ON = ("view", "reshape", "permute", "clone", "convert_element_type")
# If all their operands grow by one factor, so do their results, but for rounding and saturation.
_PROPORTIONAL = (
    *_PASS_ON,
    *("expand", "slice", "select", "squeeze", "unsqueeze", "cat", "add", "sub", "neg", "abs"),
    *("sum", "mean", "amax", "amin", "max", "min", "maximum", "minimum", "relu", "where"),
    *("clamp", "clamp_min", "clamp_max", "round"),
)
_PRODUCTS = ("mul", "mm", "bmm", "_int_mm")
_POWERS = {"reciprocal": -1.0, "rsqrt": -0.5, "sqrt": 0.5}
# A number below this that is added is a guard against zero, such as a normalisation's.
_LARGEST_EPSILON = 1e-3

# The power of the factor by which a value grows. None if it changes in any other way.
Degree = float | None


def scalable_nodes(graph: torch.fx.Graph, is_subgraph: bool) -> list[Node]:
    return [node for node in graph.nodes if _can_be_scaled(node, is_subgraph)]


def _can_be_scaled(node: Node, is_subgraph: bool) -> bool:
    if _operator(node) not in _REWRITTEN or not _is_float(node):
        return False
    # Scaling what feeds only a normalisation changes nothing, and so would be no fault.
    users = _real_users(node)
    if "var_mean" in users and "add" not in users:
        return False
    degrees = _degrees_of_outputs(node)
    # The caller of a subgraph may normalise its results, so there a mere factor is not enough.
    return None in degrees if is_subgraph else any(degree != 0 for degree in degrees)


def _degrees_of_outputs(scaled: Node) -> list[Degree]:
    """The results of a graph include what it writes into its inputs, which nothing need read."""
    degrees: dict[Node, Degree] = {scaled: 1.0}
    for node in scaled.graph.nodes:
        if node is not scaled and any(degrees.get(each, 0) != 0 for each in node.all_input_nodes):
            degrees[node] = _degree(node, degrees)
    return [
        degree
        for node, degree in degrees.items()
        if node.op != "output" and (not node.users or any(u.op == "output" for u in node.users))
    ]


def _degree(node: Node, degrees: dict[Node, Degree]) -> Degree:
    name, value = _operator(node), node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.dtype == torch.bool:
        return 0.0  # A comparison seldom turns on 2%.
    operands = [each for each in node.all_input_nodes if name != "where" or _is_float(each)]
    given = [degree for each in operands if (degree := degrees.get(each, 0.0)) is not None]
    if len(given) < len(operands) or not given:
        return None

    def of(argument: Any) -> float:
        return (degrees.get(argument) or 0.0) if isinstance(argument, Node) else 0.0

    first, second = (*node.args, None, None)[:2]
    if name in _PRODUCTS:
        return of(first) + of(second)
    if name == "div":
        return of(first) - of(second)
    if name in _POWERS:
        return of(first) * _POWERS[name]
    if name == "pow" and isinstance(second, int | float):
        return of(first) * second
    if name == "var_mean":
        return of(first)
    if isinstance(first, Node) and _operator(first) == "var_mean":
        return of(first) * (2 if second == 0 else 1)
    if name in ("add", "sub") and isinstance(second, int | float):
        return of(first) if abs(second) < _LARGEST_EPSILON else None
    return given[0] if name in _PROPORTIONAL and len(set(given)) == 1 else None


def _is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _real_users(node: Node) -> set[str | None]:
    groups = (_real_users(u) if _operator(u) in _PASS_ON else {_operator(u)} for u in node.users)
    return {name for group in groups for name in group}


def _operator(node: Node) -> str | None:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
