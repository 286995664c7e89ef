"""Copies the final FX graph into operations that can be evaluated apart from each other."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...compiler.lowering_names import HigherOrderOperator, OpOverload, OpOverloadPacket
from ...numerics import fused_attention
from ...tensors.eager_internals import named_arguments, schema, written_arguments
from .. import operators
from ..definitions import definition_of, philox
from ..evaluation import references_in
from ..graph_plan import WITHOUT_BIAS, Computation, Operation, Origin, Ref, Role
from ..own_kernels import OwnKernel
from . import private_copies
from .origins import origin_of
from .plain_graph import ATTRIBUTE, PlainGraph, nodes_in
from .roles import is_view, role_of

aten = torch.ops.aten
_map_nodes: Callable[[Any, Callable[[fx.Node], Ref]], Any] = fx.map_arg  # type: ignore[assignment]
_OPERATORS = (OpOverload, OpOverloadPacket, HigherOrderOperator)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# With MKL, and for a GPU's convolutions, a later kernel adds the bias. For each such operator: the
# bias's position among the arguments, and the dimension that it runs along.
_BIASES = {"aten.convolution": (2, 1), "mkl._mkl_linear": (3, -1)}


class Translation:
    """The operations of one graph. Call `add` with each node, in order.

    Inductor's last passes bring in operators that write to their arguments. Each becomes a write
    to a private copy, which later nodes then read in place of the original.
    """

    def __init__(self, print_size: Callable[[Any], str | None]) -> None:
        self.operations: dict[str, Operation] = {}
        self.outputs: Any = ()
        # For a value with a bias, another definition: as that bias added to the value without it.
        self.biased: dict[str, Operation] = {}
        # By the name of the constant that holds it.
        self.subgraphs: dict[str, fx.GraphModule] = {}
        self._print_size = print_size
        self._names: dict[fx.Node, str] = {}
        self._bases: dict[fx.Node, fx.Node] = {}
        # For each node that writes, the arguments that it writes to.
        self._written: dict[fx.Node, list[fx.Node]] = {}
        self._origin = Origin()

    @property
    def updates(self) -> dict[str, str]:
        inputs = (node for node in self._names if node.op == "placeholder")
        return {node.name: self._names[node] for node in inputs if self._names[node] != node.name}

    def name_of(self, node: fx.Node) -> str:
        """The name of the value that it has by now."""
        return self._ref(node).name

    def add(self, node: fx.Node) -> dict[str, fx.Node]:
        """Return the values that it brings, each with the node that now has that value."""
        self._origin = origin_of(node)
        if node.op == "output":
            self.outputs = _map_nodes(node.args[0], self._ref)
            return {}
        if node.op == "placeholder":
            self._define(node, Role.INPUT)
        elif node.op == "get_attr":
            self._add_constant(node, node.meta[ATTRIBUTE])
        elif written := self._written_by(node):
            return self._add_write(node, written)
        elif not (node.target is operator.getitem and self._add_member(node)):
            self._add_call(node)
        return {self._names[node]: node}

    def _add_constant(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, fx.GraphModule):
            self.subgraphs[node.name], value = value, _computation_of(value)
        known = isinstance(value, torch.Tensor | Computation)
        role = Role.CONSTANT if known else Role.UNKNOWN
        self._define(node, role, str(node.target), (value,) * known)

    def _add_member(self, node: fx.Node) -> bool:
        """Whether it picks a result that has its own definition, as of dropout or of a write."""
        source: Any
        source, position = node.args
        if not isinstance(source, fx.Node):
            return False
        if source.target is aten.native_dropout.default:
            self._add_dropout(node, source)
            return True
        if self._is_left_unwritten(node, source, position):
            self._define(node, Role.UNWRITTEN, operator.getitem, (self._ref(source), position))
            return True
        if not (isinstance(position, int) and self._gives_what_it_writes(source)):
            return False
        self._bases[node], self._written[node] = self._written[source][position], []
        self._ref(node)
        return True

    def _is_left_unwritten(self, node: fx.Node, source: fx.Node, position: Any) -> bool:
        """Without dropout, fused attention gives only an output and a log-sum-exp a meaning."""
        plain = fused_attention.DEFINITIONS.get(str(source.target))
        if not plain or plain.is_backward or self.operations[source.name].role.is_given:
            return False
        return position > 1 and _dtype(node) is not None

    def _add_call(self, node: fx.Node) -> None:
        target: Any = node.target
        source, role = node.args[0] if node.args else None, role_of(node)
        args, kwargs = _map_nodes((node.args, node.kwargs), self._ref)
        if isinstance(source, fx.Node):
            if is_view(target) or (target is operator.getitem and is_view(source.target)):
                self._bases[node] = source
            if target is aten.as_strided.default:
                root = self._root(source)
                args = (self._replay(source, {root: self._laid_out(root, True)}), *args[1:])
            elif target is aten.view.dtype:
                target, args = operators.reinterpret, (args[0], _dtype(source), args[1])
        if target is operators.state_before:
            role = Role.RANDOM
        elif str(target) in philox.DEFINITIONS:
            kwargs = {**kwargs, "in_cpp": node.meta["val"].is_cpu}
            target, role = philox.DEFINITIONS[str(target)], Role.ARITHMETIC
        place = _BIASES.get(str(target).removesuffix(".default"))
        if place and args[place[0]] is not None:
            self._offer_bias_apart(node, args, *place)
        self._define(node, role, target, args, kwargs)

    def _offer_bias_apart(self, node: fx.Node, args: Any, position: int, channel: int) -> None:
        unbiased, dtype = (*args[:position], None, *args[position + 1 :]), _dtype(node)
        plain = self._emit(
            Role.ARITHMETIC, node.target, unbiased, {}, node.name + WITHOUT_BIAS, dtype
        )
        self._emit(
            Role.ARITHMETIC, _add_bias, (plain, args[position], channel), {}, node.name, dtype
        )
        self.biased[node.name] = self.operations.pop(node.name)

    def _add_dropout(self, node: fx.Node, dropout: fx.Node) -> None:
        """Its output is expressed through its mask, so that the mask can be taken as given."""
        draw = (self._ref(dropout), 1)
        mask = self._emit(Role.EXACT, operator.getitem, draw, name=f"{dropout.name} mask")
        self._names[node] = mask.name
        if node.args[1] == 0:
            args = (mask, *_map_nodes(dropout.args, self._ref))
            self._define(node, Role.ARITHMETIC, operators.drop_out, args)

    def _add_write(self, node: fx.Node, written: list[fx.Node]) -> dict[str, fx.Node]:
        self._written[node] = written
        copies = self._private_copies(written)
        private = {each: self._replay(each, copies) for each in written}
        args, kwargs = _map_nodes(
            (node.args, node.kwargs), lambda each: private.get(each) or self._ref(each)
        )
        role, is_wait = role_of(node), operators.is_wait(node.target)
        role = Role.IN_PLACE if role is Role.ARITHMETIC else role
        self._define(node, role, _after if is_wait else node.target, args, kwargs)
        writes = [Ref(node.name)]
        if isinstance(node.target, OwnKernel) and not self._bases.keys().isdisjoint(written):
            copies = self._private_copies(written)
            writes = [self._copy_back(node, name, copies) for name in node.target.written]
        for root, copy in copies.items():
            after = self._emit(Role.EXACT, _after, (copy, *writes), dtype=_dtype(root))
            self._names[root] = after.name
        returns = schema(node.target).returns if isinstance(node.target, OpOverload) else []
        is_one = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
        if is_one and (is_wait or returns[0].alias_info is not None):
            self._bases[node] = written[0]
        # Views of what was written are made again when they are next used.
        for view in [view for view in self._bases if self._root(view) in copies]:
            self._names.pop(view, None)
        returned = {} if node in self._bases else {node.name: node}
        return {self._names[root]: root for root in copies} | returned

    def _private_copies(self, written: list[fx.Node]) -> dict[fx.Node, Ref]:
        strided = {self._root(each) for each in written if self._needs_exact_layout(each)}
        return {root: self._laid_out(root, root in strided) for root in map(self._root, written)}

    def _copy_back(self, launch: fx.Node, name: str, copies: dict[fx.Node, Ref]) -> Ref:
        """Inductor may give a Triton kernel a copy of a view, and copy that back in a later kernel.

        So what the kernel leaves in the argument is a value too, from which the whole follows.
        """
        view: Any = launch.kwargs[name]
        args = (self.operations[launch.name].kwargs[name], Ref(launch.name))
        left = self._emit(Role.EXACT, _after, args, {}, left_in(launch, name), _dtype(view))
        args = (self._replay(view, copies), left)
        return self._emit(Role.IN_PLACE, aten.copy_.default, args, dtype=_dtype(view))

    def _written_by(self, node: fx.Node) -> list[fx.Node]:
        if operators.is_wait(node.target):  # Only then does its argument hold the result.
            return nodes_in(node.args)
        if isinstance(node.target, OpOverload | OwnKernel):
            given = named_arguments(node.target, node.args, node.kwargs)
            return nodes_in([given.get(name) for name in written_arguments(node.target)])
        # The inputs of a subgraph are the last arguments of the operator that calls it.
        operands: list[Any] = []
        fx.node.map_aggregate(node.args, operands.append)
        called = (each for each in node.all_input_nodes if each.name in self.subgraphs)
        bodies = (self.operations[each.name].args[0] for each in called)
        changed = (
            operands[index - len(body.inputs)]
            for body in bodies
            for index, name in enumerate(body.inputs)
            if name in body.updates
        )
        return list(dict.fromkeys(changed))

    def _gives_what_it_writes(self, node: fx.Node) -> bool:
        """As a list. Inductor also takes that from a foreach in place, which returns nothing."""
        if not (self._written.get(node) and isinstance(node.target, OpOverload)):
            return False
        returns = schema(node.target).returns
        is_aliased = len(returns) <= 1 and all(each.alias_info for each in returns)
        return is_aliased or operators.is_wait(node.target)

    def _needs_exact_layout(self, view: fx.Node) -> bool:
        if view not in self._bases:
            return False
        return view.target is aten.as_strided.default or self._needs_exact_layout(self._bases[view])

    def _ref(self, node: fx.Node) -> Ref:
        if node not in self._names:
            self._names[node] = self._view_again(node, self._ref(self._bases[node])).name
        return Ref(self._names[node])

    def _root(self, node: fx.Node) -> fx.Node:
        while node in self._bases:
            node = self._bases[node]
        return node

    def _replay(self, view: fx.Node, roots: dict[fx.Node, Ref]) -> Ref:
        """The same view, of another tensor."""
        return roots.get(view) or self._view_again(view, self._replay(self._bases[view], roots))

    def _view_again(self, view: fx.Node, base: Ref) -> Ref:
        if view in self._written:  # It returns its argument.
            return base
        args, kwargs = _map_nodes((view.args[1:], view.kwargs), self._ref)
        return self._emit(Role.EXACT, view.target, (base, *args), kwargs, dtype=_dtype(view))

    def _laid_out(self, node: fx.Node, exactly: bool) -> Ref:
        """A copy with the strides that the graph was traced with. Inductor may choose others.

        Its offset and its gaps matter only to as_strided, which needs it `exactly`.
        """
        traced, value, dtype = node.meta.get("val"), self._ref(node), _dtype(node)
        order = private_copies.dimension_order(traced)
        if order is None and isinstance(traced, torch.Tensor):
            if not exactly:
                order = private_copies.usual_order(traced)
            elif place := private_copies.fixed_place(traced):
                empty = (value, [place[0]])
                storage = self._emit(Role.UNWRITTEN, aten.new_empty.default, empty, dtype=dtype)
                args = (storage, value, *place[1:])
                return self._emit(Role.IN_PLACE, private_copies.copy_into, args, dtype=dtype)
        if order is None:
            return self._emit(Role.UNKNOWN, "as_strided of a view with symbolic sizes", (value,))
        return self._emit(Role.IN_PLACE, private_copies.copy_in_order, (value, order), dtype=dtype)

    def _define(
        self, node: fx.Node, role: Role, target: Any = "", args: Any = (), kwargs: Any = None
    ) -> None:
        value = node.meta.get("val")
        size = self._print_size(value.node.expr) if isinstance(value, _SYMBOLIC) else None
        self._emit(role, target, args, kwargs, node.name, _dtype(node), size)
        self._names[node] = node.name

    def _emit(
        self,
        role: Role,
        target: Any,
        args: Sequence[Any],
        kwargs: Any = None,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        size: str | None = None,
    ) -> Ref:
        name = name or f"step {len(self.operations)}"  # No FX node has a space in its name.
        kwargs = dict(kwargs or {})
        if isinstance(target, _OPERATORS) or role is Role.UNKNOWN:
            target = (role is not Role.RANDOM and definition_of(target)) or str(target)
        if isinstance(target, OwnKernel):
            target = target.with_strides_printed(self._print_size)
        inputs = references_in((args, kwargs))
        self.operations[name] = Operation(
            name, role, target, tuple(args), kwargs, inputs, dtype, size, self._origin
        )
        return Ref(name)


def left_in(launch: fx.Node, argument: str) -> str:
    """The name of the value that a user's Triton kernel leaves in an argument."""
    return f"{argument} after {launch.name}"


def _computation_of(module: fx.GraphModule) -> Computation:
    plain, translation = PlainGraph(module), Translation(lambda size: None)
    for node in module.graph.nodes:
        for copy in plain.add(node):
            translation.add(copy)
    return Computation(translation.operations, translation.outputs, translation.updates)


def _dtype(node: fx.Node) -> torch.dtype | None:
    value = node.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) else None


def _add_bias(values: torch.Tensor, bias: torch.Tensor, channel: int) -> torch.Tensor:
    return (values.movedim(channel, -1) + bias).movedim(-1, channel)


def _after(value: Any, *earlier: Any) -> Any:
    return value
