"""What is noted about one graph while Inductor lowers it and writes its wrapper."""

import dataclasses
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
from torch import fx

from ...compiler.lowering_names import LineContext, OpOverload, ir, pexpr
from ...tensors.eager_internals import schema
from ..graph_plan import MAIN_FUNCTION, WITHOUT_BIAS, GraphPlan, Holder, Role, Step
from ..wrapper import unplanned_steps
from .attribution import WrittenCall, read_statements, reads_of, with_producers
from .draw_forms import with_its_draws
from .holders import Holders
from .plain_graph import PlainGraph
from .planner import Planner
from .roles import IS_CALLED
from .translation import Translation, left_in


class Recording:
    """`hooks` calls these methods in the order in which they stand here. The last sets `plan`."""

    def __init__(self, graph: Any, parent: "Recording | None" = None) -> None:
        """A subgraph has a `parent`."""
        self.plan: GraphPlan | None = None
        self._is_subgraph = parent is not None
        self._subgraphs: list[Recording] = []
        if parent:
            parent._subgraphs.append(self)
        self._graph = graph
        self._plain = PlainGraph(graph.module)
        self._translation = Translation(self._print_size)
        self._holders = Holders(graph, self._translation.biased, self._print_size)
        self._lowered: dict[fx.Node, Any] = {}
        # For each node that calls an operation whose results are given, that operation.
        self._given: dict[str | None, str] = {}
        self._unclaimed: dict[Any, None] = {}
        self._calls: list[WrittenCall] = []
        self._partitions: list[str] = []
        self._depth = 0
        # The scheduler's node of an external kernel, while its call is being written.
        self._external: Any = None
        self._external_call: WrittenCall | None = None

    def node_lowered(self, node: fx.Node, lowered: Any) -> None:
        if node.graph is not self._graph.module.graph:  # A lowering may have a graph of its own.
            return
        inputs = [self._translation.name_of(self._plain.copies[n]) for n in node.all_input_nodes]
        values: dict[str, fx.Node] = {}
        added = self._plain.add(node)
        called = self._holders.operators_called()
        for plain in added:
            plain.meta[IS_CALLED] = plain.target in called
            if plain.op == "placeholder":  # A subgraph's inputs have its name as a prefix.
                plain.name = self._graph.qualify_name(node.name)
            values |= self._translation.add(plain)
        operations = map(self._translation.operations.get, (plain.name for plain in added))
        if given := next((each for each in operations if each and each.role.is_given), None):
            self._given[self._plain.copies[node].name] = given.name
        self._lowered[self._plain.copies[node]] = lowered
        tensors = {name: self._lowered.get(at) for name, at in values.items()}
        # A user's Triton kernel is lowered to its arguments, which may be copies of the graph's.
        for argument, tensor in lowered.items() if isinstance(lowered, dict) else ():
            if (name := left_in(added[-1], argument)) in self._translation.operations:
                tensors[name] = tensor
        self._holders.note(self._plain.copies[node], inputs, tensors)

    def scheduling_starts(self) -> None:
        self._holders.settle()

    def external_comes(self, node: Any) -> None:
        """Its call lies between `node_scheduled`, after the allocations, and `freeing_starts`."""
        self._external = node

    def node_scheduled(self, node: Any) -> None:
        if not node.node.is_no_op():
            self._unclaimed[node] = None
        if node is self._external:
            kernel = getattr(node.node, "python_kernel_name", None) or type(node.node).__name__
            self.call_starts(kernel, None)
            self._external_call = self._calls[-1]

    def freeing_starts(self) -> None:
        """The call of a subgraph frees buffers on its way too. The last mark is what counts."""
        if self._external_call:
            self._graph.wrapper_code.writeline(LineContext(self._external_call))

    def external_is_written(self) -> None:
        self._depth -= self._external_call is not None
        self._external = self._external_call = None

    def call_starts(self, kernel: str, arguments: Iterable[Any] | None) -> None:
        """`arguments` is None for an external kernel."""
        self._depth += 1
        if self._depth > 1:  # A user's Triton kernel is external, but is called like Inductor's.
            if isinstance(getattr(self._external, "node", None), ir.UserDefinedTritonKernel):
                self._calls[-1].kernel = kernel
            return
        nodes = list(self._unclaimed)
        # Code for several kernels may be generated before the first of them is called.
        words = set(re.findall(r"\w+", " ".join(map(str, arguments or ()))))
        named = [index for index, node in enumerate(nodes) if words & self._buffers_of(node)]
        nodes = with_producers(nodes[: named[-1] + 1], nodes) if named else nodes
        for node in nodes:
            del self._unclaimed[node]
        self._calls.append(WrittenCall(kernel, arguments is not None, nodes))
        self._graph.wrapper_code.writeline(LineContext(self._calls[-1]))

    def call_ends(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._graph.wrapper_code.writeline(LineContext(self._calls[-1]))

    def partition_written(self, name: str, code: Any) -> None:
        """Inductor hands over the functions of subgraphs in the same way, but without marks."""
        if any(mark in self._calls for _, mark in code.line_map if type(mark) is WrittenCall):
            read_statements(code, self._graph.scheduler.name_to_buf)
            self._partitions.append(name)

    def wrapper_written(self, wrapper: Any) -> None:
        read_statements(wrapper, self._graph.scheduler.name_to_buf)
        self.plan = self._make_plan(wrapper.value)

    @staticmethod
    def remove_marks(wrapper: Any) -> None:
        wrapper.line_map = [each for each in wrapper.line_map if type(each[1]) is not WrittenCall]

    def _make_plan(self, source: str) -> GraphPlan:
        operations = self._translation.operations
        plans = {id(each._graph.module): each.plan for each in self._subgraphs}
        for name, module in self._translation.subgraphs.items():
            if plan := plans.get(id(module)):
                operations[name] = dataclasses.replace(operations[name], args=(plan,))
        steps, unaccounted = self._bare_steps()
        given = [
            name for name, each in operations.items() if each.role is Role.INPUT and each.dtype
        ]
        shared = self._shared_and_changed()

        def holders_of(content: str) -> list[Holder]:
            buffer = self._holders.buffer_of.get(content, content)
            holder = None if buffer in shared else self._holders.find(content)
            if holder is None:
                return self._holders.find_folded(content)
            if (whole := holder.value.removesuffix(WITHOUT_BIAS)) != holder.value:
                operations[whole] = self._translation.biased[whole]
            # A loop may return the buffer that it has written to. Nothing could evaluate that.
            later = filter(self._is_part_of_given, self._holders.later_names.get(content, ()))
            return [holder, *(Holder(name, content) for name in later)]

        planner = Planner(operations, holders_of, given, steps)
        every = (*steps, *unaccounted)
        contents = {*given, *(content for step in every for content in step.reads + step.writes)}
        steps = [with_its_draws(planner.complete(s), operations, source) for s in steps]
        lasting = self._lasting_contents((*unaccounted, *steps))
        steps = planner.with_inner_results(steps, lasting)
        if not self._is_subgraph:
            unaccounted += unplanned_steps(source, set(self._statements()))
        return GraphPlan(
            operations,
            self._translation.outputs,
            self._translation.updates,
            (*steps, *unaccounted),
            {content: self._variable(content) for content in contents},
            bool(self._graph.is_backward),
            lasting,
            self._graph.name if self._is_subgraph else MAIN_FUNCTION,
            self._holders.slices(),
            tuple(self._partitions),
            self._visible_outputs(),
        )

    def _visible_outputs(self) -> tuple[int, ...] | None:
        output = self._graph.module.graph.find_nodes(op="output")[0]
        return tuple(output.meta.get("user_visible_output_idxs", ())) or None

    def _lasting_buffers(self) -> set[str]:
        return {*self._parts(self._graph.get_output_names()), *self._graph.graph_inputs}

    def _lasting_contents(self, steps: Iterable[Step]) -> tuple[str, ...]:
        buffer_of, lasting = self._holders.buffer_of, self._lasting_buffers()
        last = {buffer_of.get(each, each): each for step in steps for each in step.writes}
        return tuple(content for buffer, content in last.items() if buffer in lasting)

    def _statements(self) -> Iterable[str]:
        yield from (statement for call in self._calls for statement in call.statements)
        for subgraph in self._subgraphs:
            yield from subgraph._statements() if subgraph.plan else ()

    def _is_part_of_given(self, name: str) -> bool:
        operation = self._translation.operations[name]
        return operation.target is operator.getitem and operation.inputs[0] in self._given.values()

    def _bare_steps(self) -> tuple[list[Step], list[Step]]:
        """The calls that matter, each with what it reads and writes.

        Then come steps that nothing watches, for the buffers that are used but that no call wrote.
        """
        graph, buffer_of = self._graph, self._holders.buffer_of
        changes = self._changes_in_place()
        returned = self._parts(graph.get_output_names(), changes)
        lasting = self._lasting_buffers()
        read_later: set[str] = set()
        accounted: set[str] = set()
        steps = []
        for call in reversed(self._calls):
            accounted.update(own := {n for node in call.nodes for n in node.get_buffer_names()})
            changes = [content for content in changes if content not in own]
            if any(isinstance(node.node, ir.MultiOutput) for node in call.nodes):
                read_later.update(self._parts(reads_of(call.nodes), changes))
                continue
            made = [name for node in call.nodes for name in self._results(node)]
            # Of several contents of one buffer, only the last is there after the call.
            last = {buffer_of.get(content, content): content for content in made}
            writes = [c for buffer, c in last.items() if c in read_later or buffer in lasting]
            reads = [c for c in self._parts(reads_of(call.nodes), changes) if c not in made]
            read_later.update(reads)
            given = (
                None if call.generated or not call.nodes else self._given_by(call.nodes[-1].node)
            )
            if writes or given:
                touched = (tuple(reads), tuple(writes), tuple(last))
                step = Step(call.kernel, call.generated, call.statements, *touched)
                step = dataclasses.replace(step, finishing=call.finishing)
                returned_to = given and call.nodes[-1].node.name
                steps.append(dataclasses.replace(step, given=given, returned=returned_to))
        strays = filter(self._has_content, sorted({*read_later, *returned} - accounted))
        return steps[::-1], [Step(f"for {name}", True, writes=(name,)) for name in strays]

    def _given_by(self, kernel: Any) -> str | None:
        """The operation with given results that this external kernel stands for, if any."""
        if isinstance(kernel, ir.UserDefinedTritonKernel):  # It is no buffer, but changes some.
            makers = (self._holders.maker_of(each.get_name()) for each in kernel.get_outputs())
            return self._given.get(next(makers, None))
        name = self._given.get(self._holders.maker_of(kernel.name))
        if name is None or self._translation.operations[name].role is Role.DELEGATED:
            return name
        # Assertions on the sizes of its results are made along with an operator's call.
        return None if kernel.op_overload is None else name

    def _has_content(self, name: str) -> bool:
        """Whether it is a buffer of this graph, other than fresh memory."""
        buffer = self._graph.name_to_buffer.get(name)
        return isinstance(buffer, ir.Operation) and not buffer.is_no_op()

    def _changes_in_place(self) -> list[str]:
        """The contents that replace an earlier one in its buffer, in the order of their calls."""
        names = (name for c in self._calls for node in c.nodes for name in self._results(node))
        return [name for name in names if name in self._holders.buffer_of]

    def _parts(self, contents: Iterable[str], changes: Sequence[str] = ()) -> list[str]:
        """Kernels write a concatenation slice by slice, so the slices stand for it.

        A slice holds the last of the `changes` that were made to it, as by a scatter.
        """
        parts = []
        for content in contents:
            buffer = self._graph.name_to_buffer.get(content)
            if isinstance(buffer, ir.ConcatKernel):
                latest = {self._holders.buffer_of[change]: change for change in changes}
                slices = map(buffer.input_name, range(len(buffer.inputs)))
                parts += self._parts((latest.get(each, each) for each in slices), changes)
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
            if isinstance(buffer, ir.ExternKernel) and _may_return_an_argument(buffer):
                group = {buffer.get_name(), *buffer.get_inputs_that_alias_output()}
                if len(group) > 1 and group & changed:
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


def _may_return_an_argument(kernel: Any) -> bool:
    if isinstance(kernel, ir.MultiOutput) or not kernel.has_tensor_output():
        return False
    called = kernel.op_overload
    return not isinstance(called, OpOverload) or any(r.alias_info for r in schema(called).returns)
