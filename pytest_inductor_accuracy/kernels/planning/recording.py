"""What is noted about one graph while Inductor lowers it and writes its wrapper."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from ...compiler.lowering_names import LineContext, dependencies, ir, pexpr
from ..graph_plan import WITHOUT_BIAS, GraphPlan, Holder, Role, Step
from ..wrapper import unplanned_steps
from .holders import Holders
from .plain_graph import PlainGraph
from .planner import Planner
from .translation import Translation


@dataclass(eq=False)
class _Call:
    """A kernel call. It also marks its first and last line in the wrapper's map of lines."""

    kernel: str
    generated: bool
    # The scheduler's nodes that it runs.
    nodes: Sequence[Any]
    statements: tuple[str, ...] = ()


class Recording:
    """`hooks` calls these methods in the order in which they stand here. The last sets `plan`."""

    def __init__(self, graph: Any) -> None:
        self.plan: GraphPlan | None = None
        self._graph = graph
        self._plain = PlainGraph(graph.module)
        self._translation = Translation(graph.module, self._print_size)
        self._holders = Holders(graph, self._translation.biased, self._print_size)
        self._lowered: dict[fx.Node, Any] = {}
        self._unclaimed: dict[Any, None] = {}
        self._calls: list[_Call] = []
        self._depth = 0
        # The scheduler's node of an external kernel, while its call is being written.
        self._external: Any = None

    def node_lowered(self, node: fx.Node, lowered: Any) -> None:
        if node.graph is not self._graph.module.graph:  # A lowering may have a graph of its own.
            return
        inputs = [self._translation.name_of(self._plain.copies[n]) for n in node.all_input_nodes]
        values: dict[str, fx.Node] = {}
        for plain in self._plain.add(node):
            values |= self._translation.add(plain)
        self._lowered[self._plain.copies[node]] = lowered
        tensors = {name: self._lowered.get(at) for name, at in values.items()}
        self._holders.note(self._plain.copies[node], inputs, tensors)

    def scheduling_starts(self) -> None:
        self._holders.settle()

    def external_comes(self, node: Any) -> None:
        """Its call lies between `node_scheduled`, after the allocations, and `freeing_starts`."""
        self._external = node

    def node_scheduled(self, node: Any) -> None:
        if not isinstance(node.node, ir.NopKernel):
            self._unclaimed[node] = None
        if node is self._external:
            kernel = getattr(node.node, "python_kernel_name", None) or type(node.node).__name__
            self.call_starts(kernel, None)

    def freeing_starts(self) -> None:
        if self._external is not None:
            self._external = None
            self.call_ends()

    def call_starts(self, kernel: str, arguments: Iterable[Any] | None) -> None:
        """`arguments` is None for an external kernel."""
        self._depth += 1
        if self._depth > 1:  # A user's Triton kernel is external, but is called like Inductor's.
            return
        nodes = list(self._unclaimed)
        # Code for several kernels may be generated before the first of them is called.
        words = set(re.findall(r"\w+", " ".join(map(str, arguments or ()))))
        named = [index for index, node in enumerate(nodes) if words & self._buffers_of(node)]
        nodes = nodes[: named[-1] + 1] if named else nodes
        for node in nodes:
            del self._unclaimed[node]
        self._calls.append(_Call(kernel, arguments is not None, nodes))
        self._graph.wrapper_code.writeline(LineContext(self._calls[-1]))

    def call_ends(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._graph.wrapper_code.writeline(LineContext(self._calls[-1]))

    def wrapper_written(self, wrapper: Any) -> None:
        lines = wrapper.value.split("\n")
        starts: dict[_Call, int] = {}
        for number, call in wrapper.line_map:
            if isinstance(call, _Call):
                stripped = map(str.strip, lines[starts.setdefault(call, number) - 1 : number - 1])
                call.statements = tuple(line for line in stripped if line and line[0] != "#")
        known = {statement for call in self._calls for statement in call.statements}
        self.plan = self._make_plan(unplanned_steps(wrapper.value, known))

    @staticmethod
    def remove_marks(wrapper: Any) -> None:
        wrapper.line_map = [entry for entry in wrapper.line_map if type(entry[1]) is not _Call]

    def _make_plan(self, unplanned: Sequence[Step]) -> GraphPlan:
        operations = self._translation.operations
        steps = self._bare_steps()
        given = [
            name for name, each in operations.items() if each.role is Role.INPUT and each.dtype
        ]
        shared = self._shared_and_changed()

        def find_holder(content: str) -> Holder | None:
            buffer = self._holders.buffer_of.get(content, content)
            holder = None if buffer in shared else self._holders.find(content)
            if holder and (whole := holder.value.removesuffix(WITHOUT_BIAS)) != holder.value:
                operations[whole] = self._translation.biased[whole]
            return holder

        planner = Planner(operations, find_holder, given, steps)
        contents = {*given, *(content for step in steps for content in step.reads + step.writes)}
        return GraphPlan(
            operations,
            self._translation.outputs,
            self._translation.updates,
            (*map(planner.complete, steps), *unplanned),
            {content: self._variable(content) for content in contents},
            bool(self._graph.is_backward),
        )

    def _bare_steps(self) -> list[Step]:
        """The calls that leave something behind, each with what it reads and writes."""
        graph, buffer_of = self._graph, self._holders.buffer_of
        lasting = {*self._parts(graph.get_output_names()), *graph.graph_inputs}
        read_later: set[str] = set()
        steps = []
        for call in reversed(self._calls):
            if any(isinstance(node.node, ir.MultiOutput) for node in call.nodes):
                read_later.update(self._parts(self._reads(call)))
                continue
            made = [name for node in call.nodes for name in self._results(node)]
            # Of several contents of one buffer, only the last is there after the call.
            last = {buffer_of.get(content, content): content for content in made}
            writes = [c for buffer, c in last.items() if c in read_later or buffer in lasting]
            reads = [c for c in self._parts(self._reads(call)) if c not in made]
            read_later.update(reads)
            if writes:
                touched = (tuple(reads), tuple(writes), tuple(last))
                steps.append(Step(call.kernel, call.generated, call.statements, *touched))
        return steps[::-1]

    def _reads(self, call: _Call) -> Iterable[str]:
        reads = (read for node in call.nodes for read in node.read_writes.reads)
        return (read.name for read in reads if not isinstance(read, dependencies.WeakDep))

    def _parts(self, contents: Iterable[str]) -> list[str]:
        """Kernels write a concatenation slice by slice, so the slices stand for it."""
        parts = []
        for content in contents:
            buffer = self._graph.name_to_buffer.get(content)
            if isinstance(buffer, ir.ConcatKernel):
                parts += self._parts(map(buffer.input_name, range(len(buffer.inputs))))
            else:
                parts.append(content)
        return list(dict.fromkeys(parts))

    def _results(self, node: Any) -> Iterable[str]:
        """The tensors that a scheduler's node gives. Those of a tuple are picked out later."""
        for output in node.get_outputs():
            members = [u.node for u in output.users if _is_member(u.node, output.get_name())]
            for member in dict.fromkeys(members):
                yield from self._results(member)
            if not members and (output.get_mutations() or output.node.has_tensor_output()):
                yield output.get_name()

    def _buffers_of(self, node: Any) -> set[str]:
        return {self._holders.buffer_of.get(name, name) for name in node.get_buffer_names()}

    def _shared_and_changed(self) -> set[str]:
        """Buffers whose contents cannot be told apart, as they change under two names."""
        changed, shared = set(self._holders.buffer_of.values()), set()
        for buffer in self._graph.buffers:
            if isinstance(buffer, ir.ExternKernel):
                group = {buffer.get_name(), *buffer.get_inputs_that_alias_output()}
                if len(group) > 1 and not isinstance(buffer, ir.MultiOutput) and group & changed:
                    shared |= group
        return shared

    def _variable(self, content: str) -> str:
        name = self._holders.buffer_of.get(content, content)
        buffer = self._graph.name_to_buffer.get(name)
        if isinstance(buffer, ir.MultiOutput) and name == content:
            whole = self._variable(buffer.input_name(0))
            return whole + "".join(f"[{index!r}]" for _, index in buffer.indices)
        return name

    def _print_size(self, expression: Any) -> str:
        return str(pexpr(self._graph.sizevars.simplify(sympy.sympify(expression))))


def _is_member(user: Any, whole: str) -> bool:
    node: Any = getattr(user, "node", None)
    return isinstance(node, ir.MultiOutput) and node.input_name(0) == whole
