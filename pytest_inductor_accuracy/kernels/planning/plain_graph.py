"""Copies the final FX graph without the nodes that only the compiler can call.

A fused pattern, such as oneDNN's convolution with a ReLU, ends as one such node. The nodes that it
replaced say what it must compute. Another kind merely wraps an operator, to fix its place in time.
"""

import functools
import operator
from typing import Any

from torch import fx

from ...compiler.lowering_names import Match
from ...compiler.patching import misfit

_DEFINITION = "accuracy_definition"


class PlainGraph:
    """Call `add` with each node of the final graph, in order."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}

    def add(self, node: fx.Node) -> list[fx.Node]:
        """Return the plain nodes that take its place."""
        definition, given = self._definition(node)
        if definition is None:
            self.copies[node] = self._graph.node_copy(node, self.copies.__getitem__)
            return [self.copies[node]]
        placeholders = definition.find_nodes(op="placeholder")
        parts = {
            inner: self.copies[outer] for inner, outer in zip(placeholders, given, strict=True)
        }
        self.copies[node] = self._graph.graph_copy(definition, parts)  # type: ignore[assignment]
        return [parts[inner] for inner in definition.nodes if inner.op == "call_function"]

    def _definition(self, node: fx.Node) -> tuple[fx.Graph | None, list[fx.Node]]:
        """A graph that computes the node, and the nodes that its placeholders stand for."""
        definition, given = None, nodes_in((node.args, node.kwargs))
        if isinstance(node.target, functools.partial) and node.target.args:
            match = node.target.args[0]
            if isinstance(match, Match) and not hasattr(match, _DEFINITION):
                raise misfit("Inductor fused a pattern without calling our hook")
            definition = getattr(match, _DEFINITION, None)
        elif getattr(node.target, "__name__", None) == "control_deps":
            body, *given = nodes_in(node.args[1:])
            definition = operator.attrgetter(str(body.target))(self._module).graph
        single = definition is not None and isinstance(definition.output_node().args[0], fx.Node)
        return definition if single else None, given


def remember(match: Any) -> None:
    """Call this before Inductor replaces the nodes of a match, which erases them."""
    setattr(match, _DEFINITION, _copy_of(match))


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _copy_of(match: Any) -> fx.Graph | None:
    graph = fx.Graph()
    given = nodes_in((tuple(match.args), match.kwargs))
    copies = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in sorted(set(match.nodes)):
        if not copies.keys() >= set(node.all_input_nodes):
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[match.nodes[-1]])
    return graph
