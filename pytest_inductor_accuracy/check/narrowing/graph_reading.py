"""Turns an FX graph and the arguments of its calls into a snippet."""

import ast
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .arguments import Argument
from .snippet import Output, Snippet, Statement, names_read

# Python's operators whose names are not ATen's.
_ATEN_NAMES = {
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "setitem": "copy_"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "getitem": "index"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"},
}


def snippet_of(
    module: fx.GraphModule, calls: Sequence[Sequence[Argument]], prefix: str = "body"
) -> Snippet:
    """Sizes are read from the tensors that have them, as the model did.

    Subgraphs become functions whose names have the `prefix`. Dynamo could not reuse its own names.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    given: dict[str, Sequence[Argument]] = {}
    subgraphs: dict[str, Any] = {}
    placeholders = module.graph.find_nodes(op="placeholder")
    sizes = dict(_sizes_among(placeholders))
    for position, node in enumerate(placeholders):
        if node not in sizes:
            copies[node] = _placeholder(graph, node, f"input{position}")
            values = [call[position] for call in calls]
            if _is_python_float(node):
                values = [Argument(each.value.item()) for each in values]
                copies |= dict.fromkeys(node.users, copies[node])
            given[copies[node].name] = values
    for position, node in enumerate(module.graph.find_nodes(op="get_attr")):
        copies[node] = _placeholder(graph, node, f"{prefix}{position}")
        if isinstance(value := operator.attrgetter(str(node.target))(module), fx.GraphModule):
            subgraphs[copies[node].name] = _subgraph(value, f"{copies[node].name}_body")
        else:
            given[copies[node].name] = [Argument.copy_of(value)] * len(calls)
    for node, (tensor, dim) in sizes.items():
        if node.users:
            copies[node] = graph.call_method("size", (copies[tensor], dim))
    regions = {}
    for node, around in _with_regions(module.graph):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].type, regions[copies[node]] = None, around
    returned: list[Output] = []
    fx.map_arg(module.graph.output_node().args, lambda x: returned.append(Output(copies[x].name)))
    work = [node for node in graph.nodes if node.op != "placeholder"]
    code, namespace = _code_of(graph, work)
    statements = (
        Statement(
            node.name,
            code[node.name],
            tuple(each.name for each in node.all_input_nodes),
            _operator_of(node),
            regions.get(node, ()),
            _dynamic_dimensions(node),
        )
        for node in work
    )
    return Snippet(
        tuple(statements),
        tuple(returned),
        tuple({name: values[n] for name, values in given.items()} for n in range(len(calls))),
        namespace | subgraphs,
        {node.name: _dynamic_dimensions(node) for node in graph.find_nodes(op="placeholder")},
    )


def _subgraph(module: fx.GraphModule, prefix: str) -> Snippet:
    """It keeps every parameter, since its caller passes them by position."""
    bare = fx.GraphModule(module, graph := fx.Graph())
    graph.output(graph.graph_copy(module.graph, {}))
    placeholders = graph.find_nodes(op="placeholder")
    for node in placeholders:
        node.meta.pop("example_value", None)
    for node in module.graph.find_nodes(op="get_attr"):
        setattr(bare, str(node.target), getattr(module, str(node.target)))
    return snippet_of(bare, [[Argument(None)] * len(placeholders)], prefix)


def _placeholder(graph: fx.Graph, like: fx.Node, name: str) -> fx.Node:
    node = graph.placeholder(name)
    node.meta.update(like.meta)
    return node


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _sizes_among(inputs: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, tuple[fx.Node, int]]]:
    places = {
        str(_example(node).shape[dim]): (node, dim)
        for node in reversed(inputs)
        for dim in _dynamic_dimensions(node)
    }
    for node in inputs:
        if isinstance(_example(node), torch.SymInt) and str(_example(node)) in places:
            yield node, places[str(_example(node))]


def _dynamic_dimensions(node: fx.Node) -> tuple[int, ...]:
    example = _example(node)
    shape = example.shape if isinstance(example, torch.Tensor) and not example.is_nested else ()
    return tuple(dim for dim, size in enumerate(shape) if isinstance(size, torch.SymInt))


def _is_python_float(node: fx.Node) -> bool:
    """Dynamo passes a float that changes between calls in a tensor."""
    example = _example(node)
    is_double = isinstance(example, torch.Tensor) and example.dtype == torch.float64
    return is_double and not example.ndim and {user.target for user in node.users} == {"item"}


def _with_regions(graph: fx.Graph) -> Iterator[tuple[fx.Node, tuple[str, ...]]]:
    """The calls, without those that switch autocast or gradients. A cut could part such a pair."""
    autocasts: list[str] = []
    gradients: bool | None = None
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "_enter_autocast":
            autocasts.append(f"torch.autocast({', '.join(map(repr, node.args[:3]))})")
        elif name == "_exit_autocast":
            del autocasts[-1:]
        elif name == "_set_grad_enabled":
            # A switch to the opposite of the last one only undoes that.
            gradients = bool(node.args[0]) if gradients in (None, node.args[0]) else None
        elif node.op.startswith("call"):
            switch = {None: [], True: ["torch.enable_grad()"], False: ["torch.no_grad()"]}
            yield node, (*autocasts, *switch[gradients])


def _operator_of(node: fx.Node) -> str:
    target = node.target
    if packet := getattr(target, "overloadpacket", None):
        return str(packet)
    name = target if isinstance(target, str) else getattr(target, "__name__", str(target))
    source = node.args[0] if node.args else None
    of_tensor = isinstance(source, fx.Node) and isinstance(_example(source), torch.Tensor)
    if name in ("size", "stride") or (target is operator.getitem and not of_tensor):
        return ""
    if isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool):
        return name
    if name == "getitem" and not node.all_input_nodes[1:]:
        return "aten.slice"
    name = _ATEN_NAMES.get(name, name)
    return f"aten.{name}" if hasattr(torch.ops.aten, name) else name


def _code_of(graph: fx.Graph, work: Sequence[fx.Node]) -> tuple[dict[str, str], dict[str, Any]]:
    """FX's own Python for each node, and the globals that it uses."""
    graph.output(None)
    python = graph.python_code("self")
    (function,) = (n for n in ast.parse(python.src).body if isinstance(n, ast.FunctionDef))
    lines: dict[int, list[ast.stmt]] = {}
    for statement in function.body:
        # FX drops each value after its last use, by assigning None to its name.
        is_drop = re.fullmatch(r"(\w+ = )+None", ast.unparse(statement))
        if isinstance(statement, ast.Assign | ast.AugAssign) and not is_drop:
            lines.setdefault(statement.lineno, []).append(statement)
    code = {}
    for statements in lines.values():
        last = statements[-1]
        assert isinstance(last, ast.Assign)
        texts = (ast.unparse(_AsPeopleWrite().visit(each)) for each in statements)
        code[ast.unparse(last.targets[0])] = "\n".join(texts)
    used = {name for node in work for name in names_read(code[node.name])}
    return code, {name: value for name, value in python.globals.items() if name in used}


class _AsPeopleWrite(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Tuple):
            node.slice.elts = list(map(_as_index, node.slice.elts))
        node.slice = _as_index(node.slice)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Such as torch._C._nn.gelu, which is also torch.nn.functional.gelu."""
        public = getattr(torch.nn.functional, node.attr, None)
        is_same = getattr(public, "__module__", None) == ast.unparse(node.value)
        # Dynamo traces into `pad`, which only passes its arguments on.
        if is_same or (node.attr == "pad" and ast.unparse(node.value).endswith("._nn")):
            return ast.parse(f"torch.nn.functional.{node.attr}", mode="eval").body
        return self.generic_visit(node)


def _as_index(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Name) and node.id == "Ellipsis":
        return ast.Constant(...)
    if not (isinstance(node, ast.Call) and ast.unparse(node.func) == "slice"):
        return node
    lower, upper, step = (None if ast.unparse(each) == "None" else each for each in node.args)
    return ast.Slice(lower, upper, step)
