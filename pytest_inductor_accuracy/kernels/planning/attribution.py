"""Decides which of the scheduler's nodes, and which lines of the wrapper, belong to each call."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...compiler.lowering_names import dependencies
from ..wrapper import is_code

# A line that makes a buffer from a slice of a workspace.
_FROM_WORKSPACE = re.compile(r"(\w+)(?: = |\.copy_\().*?\b(workspace\w*)\[")


@dataclass(eq=False)
class WrittenCall:
    """A kernel call. It also marks its first and last line in the wrapper's map of lines."""

    kernel: str
    generated: bool
    # The scheduler's nodes that it runs.
    nodes: list[Any]
    statements: tuple[str, ...] = ()
    # Those of its statements that make buffers from what the kernel left in a workspace.
    finishing: tuple[str, ...] = ()


def reads_of(nodes: Iterable[Any]) -> list[str]:
    reads = (read for node in nodes for read in node.read_writes.reads)
    return [read.name for read in reads if not isinstance(read, dependencies.WeakDep)]


def with_producers(nodes: Sequence[Any], unclaimed: Iterable[Any]) -> list[Any]:
    """No later call can compute what these nodes read, such as a template's prologue."""
    others = (node for node in unclaimed if node not in nodes)
    producers = {name: node for node in others for name in node.get_buffer_names()}
    claimed, added = list(nodes), nodes
    while added := [producers.pop(name) for name in reads_of(added) if name in producers]:
        claimed[:0] = added
    return list(dict.fromkeys(claimed))


def read_statements(wrapper: Any, buffers: Mapping[str, Any]) -> None:
    """Gives each call its statements. `buffers` are the scheduler's, by name."""
    lines = [line.strip() for line in wrapper.value.split("\n")]
    spans: dict[WrittenCall, list[int]] = {}
    for number, call in wrapper.line_map:
        if isinstance(call, WrittenCall):
            spans.setdefault(call, []).append(number - 1)
    limits = [*(marks[0] for marks in spans.values()), len(lines)][1:]
    for (call, marks), limit in zip(spans.items(), limits, strict=True):
        # A mix-order reduction leaves partial results, which the wrapper itself then sums.
        own = set(re.findall(r"\w+", " ".join(lines[marks[0] : marks[-1]])))
        matches = ((at, _FROM_WORKSPACE.match(lines[at])) for at in range(marks[-1], limit))
        made = {at: m[1] for at, m in matches if m and m[2] in own and m[1] in buffers}
        end = max(made) + 1 if made else marks[-1]
        call.statements = tuple(filter(is_code, lines[marks[0] : end]))
        call.finishing = tuple(lines[at] for at in made)
        if made:
            run = {node for each in spans for node in each.nodes}
            every = (buffer.defining_op for buffer in buffers.values() if buffer.defining_op)
            unrun = [node for node in every if node not in run and not node.node.is_no_op()]
            last = [buffers[name].defining_op for name in made.values()]
            call.nodes += with_producers([node for node in last if node not in run], unrun)
