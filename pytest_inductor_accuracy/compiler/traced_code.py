"""Looks on as Dynamo reads bytecode and as Inductor takes a graph, for a footprint."""

import dis
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from .patches import Patch
from .patching import Original


def note_traced_code(note: Callable[[CodeType], None], probe_name: str) -> None:
    """Dynamo traces some of torch's own functions instead of running them, such as its polyfills.

    `note` gets each traced function. Dynamo sees none of the statements `probe_name[KEY] = None`,
    so it builds the same graph as without them.
    """

    def read(original: Original, code: CodeType) -> Any:
        note(code)
        instructions = original()
        if probe_name in code.co_names:
            _blank_out_probes(instructions, probe_name)
        return instructions

    Patch.READ_BYTECODE.hook_for_good(read)


def _blank_out_probes(instructions: Sequence[Any], probe_name: str) -> None:
    """A probe loads None, its name and its key, and then stores. Jumps may lead to its start."""
    working = [instruction for instruction in instructions if instruction.opname != "NOP"]
    for index, instruction in enumerate(working):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == probe_name:
            for part in working[index - 1 : index + 3]:
                part.opname, part.opcode = "NOP", dis.opmap["NOP"]
                part.arg = part.argval = None


def note_operators(note: Callable[[str], None]) -> None:
    """`note` gets each operator that Inductor lowers, and the one that it was decomposed from."""

    def lower(original: Original, lowering: Any) -> Any:
        for node in lowering.module.graph.nodes:
            for operator in (node.target, node.meta.get("original_aten")):
                if packet := getattr(operator, "overloadpacket", None):
                    note(str(packet))
        return original()

    Patch.LOWER_GRAPH.hook_for_good(lower)
