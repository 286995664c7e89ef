"""Copies the final FX graph into operations that can be evaluated apart from each other."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compiler.lowering_names import OpOverload, OpOverloadPacket
from ...tensors.eager_internals import schema
from ...tensors.precision import ORDINARY_FLOATS
from ..evaluation import references_in
from ..graph_plan import WITHOUT_BIAS, Operation, Origin, Ref, Role
from . import onednn
from .origins import origin_of
from .plain_graph import nodes_in

aten = torch.ops.aten
_map_nodes: Callable[[Any, Callable[[fx.Node], Ref]], Any] = fx.map_arg  # type: ignore[assignment]
_OWN_NAMESPACES = ("aten", "prims", "inductor")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These only select elements. Leaving them narrow spares a float64 copy of a whole table.
_SELECTIONS = (aten.embedding.default, aten.index.Tensor, operator.getitem)
# With MKL, and for a GPU's convolutions, a later kernel adds the bias. For each such operator: the
# bias's position among the arguments, and the dimension that it runs along.
_BIASES = {"aten.convolution": (2, 1), "mkl._mkl_linear": (3, -1)}


class Translation:
    """The operations of one graph. Call `add` with each node, in order.

    Inductor's last passes bring in operators that write to their arguments. Each becomes a write
    to a private copy, which later nodes then read in place of the original.
    """

    def __init__(self, module: fx.GraphModule, print_size: Callable[[Any], str]) -> None:
        self.operations: dict[str, Operation] = {}
        self.outputs: Any = ()
        # For a value with a bias, another definition: as that bias added to the value without it.
        self.biased: dict[str, Operation] = {}
        self._module = module
        self._print_size = print_size
        self._names: dict[fx.Node, str] = {}
        self._bases: dict[fx.Node, fx.Node] = {}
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
            value = operator.attrgetter(str(node.target))(self._module)
            known = isinstance(value, torch.Tensor)
            role = Role.CONSTANT if known else Role.UNKNOWN
            self._define(node, role, str(node.target), (value,) * known)
        elif written := _written_by(node):
            return self._add_write(node, written)
        else:
            self._add_call(node)
        return {self._names[node]: node}

    def _add_call(self, node: fx.Node) -> None:
        target, source = node.target, node.args[0] if node.args else None
        args, kwargs = _map_nodes((node.args, node.kwargs), self._ref)
        if isinstance(source, fx.Node):
            if _is_view(target) or (target is operator.getitem and _is_view(source.target)):
                self._bases[node] = source
            if target is aten.as_strided.default:
                root = self._root(source)
                args = (self._replay(source, {root: self._laid_out(root)}), *args[1:])
            elif target is aten.view.dtype:
                args = (self._emit(Role.EXACT, aten.to.dtype, (args[0], _dtype(source))), args[1])
            elif target is operator.getitem and source.target is aten.native_dropout.default:
                self._add_dropout(node, source)
                return
        place = _BIASES.get(str(target).removesuffix(".default"))
        if place and args[place[0]] is not None:
            self._offer_bias_apart(node, args, *place)
        role = _role(target)
        if role is Role.ARITHMETIC and "empty" in str(target):
            # Integers have no NaN to mark them with.
            role = Role.UNWRITTEN if _dtype(node) in ORDINARY_FLOATS else Role.FOREIGN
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
            self._define(node, Role.ARITHMETIC, _drop_out, args)

    def _add_write(self, node: fx.Node, written: list[fx.Node]) -> dict[str, fx.Node]:
        copies = {root: self._laid_out(root) for root in map(self._root, written)}
        private = {each: self._replay(each, copies) for each in written}
        args, kwargs = _map_nodes(
            (node.args, node.kwargs), lambda each: private.get(each) or self._ref(each)
        )
        role = _role(node.target)
        self._define(
            node, Role.IN_PLACE if role is Role.ARITHMETIC else role, node.target, args, kwargs
        )
        for root, copy in copies.items():
            after = self._emit(Role.EXACT, _after, (copy, Ref(node.name)), dtype=_dtype(root))
            self._names[root] = after.name
        returns = schema(node.target).returns
        if len(returns) == 1 and returns[0].alias_info is not None:
            self._bases[node] = written[0]
        # Views of what was written are made again when they are next used.
        for view in [view for view in self._bases if self._root(view) in copies]:
            self._names.pop(view, None)
        return {self._names[root]: root for root in copies}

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
        if _written_by(view):  # It returns its argument.
            return base
        args, kwargs = _map_nodes((view.args[1:], view.kwargs), self._ref)
        return self._emit(Role.EXACT, view.target, (base, *args), kwargs, dtype=_dtype(view))

    def _laid_out(self, node: fx.Node) -> Ref:
        """A copy with the strides that the graph was traced with. Inductor may choose others."""
        order = _dimension_order(node.meta.get("val"))
        role = Role.UNKNOWN if order is None else Role.IN_PLACE
        return self._emit(role, _copy_in_order, (self._ref(node), order), dtype=_dtype(node))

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
        if isinstance(target, OpOverload | OpOverloadPacket) or role is Role.UNKNOWN:
            target = onednn.PLAIN_VERSIONS.get(str(target), str(target))
        inputs = references_in((args, kwargs))
        self.operations[name] = Operation(
            name, role, target, tuple(args), kwargs, inputs, dtype, size, self._origin
        )
        return Ref(name)


def _role(target: Any) -> Role:
    if target in _SELECTIONS or _is_view(target):
        return Role.EXACT
    if str(target) in onednn.PLAIN_VERSIONS:
        return Role.ARITHMETIC
    if isinstance(target, OpOverloadPacket):  # Some passes leave the choice of overload open.
        roles = {_role(getattr(target, name)) for name in target.overloads()}
        return roles.pop() if len(roles) == 1 and not str(target).endswith("_") else Role.UNKNOWN
    if not isinstance(target, OpOverload):
        # Arithmetic on sizes uses Python's own functions, and a few such as torch.sym_max.
        plain = getattr(target, "__module__", None) in ("_operator", "math", "builtins", "torch")
        return Role.EXACT if plain else Role.UNKNOWN
    if target.namespace not in _OWN_NAMESPACES:
        return Role.FOREIGN if target.namespace not in onednn.NAMESPACES else Role.UNKNOWN
    # Attention is tagged as random whatever its dropout rate. On the CPU that is always zero.
    draws = torch.Tag.nondeterministic_seeded in target.tags and "_for_cpu" not in target.__name__
    return Role.RANDOM if draws else Role.ARITHMETIC


def _is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.is_view


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload):
        return []
    formals = schema(node.target).arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    written = (f.name for f in formals if f.alias_info is not None and f.alias_info.is_write)
    return nodes_in([given.get(name) for name in written])


def _dtype(node: fx.Node) -> torch.dtype | None:
    value = node.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) else None


def _dimension_order(traced: Any) -> tuple[int, ...] | None:
    """Outermost first. None unless the tensor fills its storage from the start, without gaps."""
    if not isinstance(traced, torch.Tensor):
        return None
    if not statically_known_true(traced.storage_offset() == 0):
        return None
    order = [dim for dim, size in enumerate(traced.shape) if statically_known_true(size == 1)]
    span: Any = 1
    while rest := [dim for dim in range(traced.ndim) if dim not in order]:
        inner = [dim for dim in rest if statically_known_true(traced.stride(dim) == span)]
        if not inner:
            return None
        order.insert(0, inner[0])
        span = span * traced.shape[inner[0]]
    return tuple(order)


def _copy_in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


def _add_bias(values: torch.Tensor, bias: torch.Tensor, channel: int) -> torch.Tensor:
    return (values.movedim(channel, -1) + bias).movedim(-1, channel)


def _after(value: Any, *earlier: Any) -> Any:
    return value


def _drop_out(mask: torch.Tensor, values: torch.Tensor, rate: float, training: Any) -> Any:
    return values if training is False else values * mask / ((1 - rate) or 1)
