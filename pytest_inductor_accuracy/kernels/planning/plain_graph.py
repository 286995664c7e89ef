"""Copies the final FX graph without the nodes that only the compiler can call.

A fused pattern, such as oneDNN's convolution with a ReLU, ends as one such node. The nodes that it
replaced say what it must compute. Other kinds merely wrap an operator, to fix its place in time, or
to save or restore the generator's state around it. One more launches a user's Triton kernel.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...compiler.lowering_names import HigherOrderOperator, Match
from ...compiler.patching import misfit
from ...compiler.triton_launches import is_launch
from ..operators import SAVED_STATE, is_random, state_before
from ..own_kernels import read_node

_DEFINITION = "accuracy_definition"
_NO_STATE = "a state that nothing draws from"
# In the meta data of a get_attr node, the tensor or the subgraph that it gets.
ATTRIBUTE = "accuracy_attribute"
_map_nodes: Callable[[Any, Callable[[fx.Node], Any]], Any] = fx.map_arg


class PlainGraph:
    """Call `add` with each node of the final graph, in order."""

    def __init__(self, module: torch.nn.Module, into: fx.Graph | None = None) -> None:
        self._module = module
        self._graph = into or fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}

    def add(self, node: fx.Node) -> list[fx.Node]:
        """Return the plain nodes that take its place."""
        if unwrapped := self._unwrap(node):
            self.copies[node] = unwrapped[-1]
            return unwrapped
        if member := self._nested_member(node):
            self.copies[node] = member
            return []
        definition, given = self._definition(node)
        if definition is None:
            self.copies[node] = self._graph.node_copy(node, self.copies.__getitem__)
            if node.op == "get_attr":
                self.copies[node].meta[ATTRIBUTE] = self._attribute(node)
            return [self.copies[node]]
        inner = PlainGraph(definition.owning_module or self._module, self._graph)
        placeholders = definition.find_nodes(op="placeholder")
        inner.copies = dict(zip(placeholders, map(self.copies.__getitem__, given), strict=True))
        work = (each for each in definition.nodes if each.op not in ("placeholder", "output"))
        added = [plain for each in work for plain in inner.add(each)]
        result = _map_nodes(definition.output_node().args[0], inner.copies.__getitem__)
        if not isinstance(result, fx.Node):
            added.append(result := self._call(node, _bundle, *result))
        self.copies[node] = result
        return added

    def _unwrap(self, node: fx.Node) -> list[fx.Node] | None:
        wrapper = str(node.target) if isinstance(node.target, HigherOrderOperator) else None
        args, kwargs = _map_nodes((node.args, node.kwargs), self.copies.__getitem__)
        traced = node.meta.get("val")
        if is_launch(node.target):
            kernel, arguments = read_node(node)
            return [self._call(node, kernel, **_map_nodes(arguments, self.copies.__getitem__))]
        # Some releases also save the state around attention without dropout, which draws nothing.
        if wrapper == "run_with_rng_state":
            saved = {SAVED_STATE: args[0]} if is_random(args[1], args[2:], kwargs) else {}
            return [self._call(node, *args[1:], **kwargs, **saved)]
        if wrapper == "run_and_save_rng_state":
            draw = self._call(node, *args, **kwargs)
            if not is_random(args[0], args[1:], kwargs):
                draw.meta["val"] = traced and traced[1]
                return [draw, self._call(node, _bundle, _NO_STATE, draw)]
            state = self._call(node, state_before, draw)
            state.meta["val"], draw.meta["val"] = traced or (None, None)
            return [draw, state, self._call(node, _bundle, state, draw)]
        is_member = node.target is operator.getitem and getattr(args[0], "target", None) is _bundle
        if is_member and args[0].args[args[1]] == _NO_STATE:
            return [self._call(node, torch.ops.aten.empty.memory_format, [0], dtype=torch.uint8)]
        if wrapper == "with_effects":
            call = self._call(node, *args[1:], **kwargs)
            is_single = traced is not None and len(traced) == 2
            call.meta["val"] = traced and (traced[1] if is_single else traced[1:])
            return [call, self._call(node, _bundle if is_single else _prepend, args[0], call)]
        return None

    def _nested_member(self, node: fx.Node) -> fx.Node | None:
        """For a node that picks a tuple out of a bundle, the node that made that tuple."""
        if node.target is not operator.getitem or isinstance(node.meta.get("val"), torch.Tensor):
            return None
        whole: Any = self.copies[node.all_input_nodes[0]]
        member = whole.args[node.args[1]] if whole.target is _bundle else None
        return member if isinstance(member, fx.Node) else None

    def _call(self, place: fx.Node, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        call = self._graph.call_function(target, args, kwargs)
        call.meta.update(place.meta)
        return call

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
            definition = self._attribute(body).graph
        return definition, given

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self._module)


def _bundle(*members: Any) -> tuple[Any, ...]:
    return members


def _prepend(first: Any, rest: Any) -> tuple[Any, ...]:
    return (first, *rest)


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
