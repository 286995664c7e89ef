"""Turns Triton's module into plain data, and refuses what the evaluator cannot run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import ir

from . import floats
from .atomics import CHANGES
from .batch import INSTRUCTIONS
from .dataflow import ATOMICS, LOADS, STORES
from .elementwise import FLOAT_COMPARISONS, INTEGER_COMPARISONS
from .faults import Unsupported
from .libdevice import ASSEMBLY, FUNCTIONS
from .ttir import (
    DESCRIPTOR,
    DTYPES,
    POINTER,
    Block,
    Function,
    Instruction,
    Region,
    ValueType,
    walk,
)
from .values import bits_of


def read(module: Any) -> Function:
    """`module` is what the backend's `make_ttir` gives."""
    if not hasattr(ir.operation, "get_int_attr"):
        raise Unsupported(
            f"Triton {triton.__version__}, whose bindings do not give an instruction's attributes"
        )
    return _ModuleReader(module).entry()


_Getter = Callable[[Any, str], Any]


def _integer(operation: Any, name: str) -> Any:
    return operation.get_int_attr(name)


def _flag(operation: Any, name: str) -> bool:
    return bool(operation.get_bool_attr(name))


def _text(operation: Any, name: str) -> Any:
    return operation.get_str_attr(name)


def _member(enum: Any, default: str | None = None) -> _Getter:
    def get(operation: Any, name: str) -> str | None:
        number = operation.get_int_attr(name)
        return default if number is None else str(enum(number).name)

    return get


def _numbered(table: Mapping[str, object]) -> _Getter:
    return lambda operation, name: list(table)[operation.get_int_attr(name)]


_ATTRIBUTES: Mapping[str, Mapping[str, _Getter]] = {
    "arith.cmpf": {"predicate": _numbered(FLOAT_COMPARISONS)},
    "arith.cmpi": {"predicate": _numbered(INTEGER_COMPARISONS)},
    "tt.assert": {"message": _text},
    "tt.atomic_cas": {"sem": _member(ir.MEM_SEMANTIC)},
    "tt.atomic_rmw": {"sem": _member(ir.MEM_SEMANTIC), "atomic_rmw_op": _member(ir.ATOMIC_OP)},
    "tt.clampf": {"propagateNan": _member(ir.PROPAGATE_NAN)},
    "tt.elementwise_inline_asm": {"asm_string": _text},
    "tt.expand_dims": {"axis": _integer},
    "tt.extern_elementwise": {"symbol": _text},
    "tt.fp_to_fp": {"rounding": _member(ir.ROUNDING_MODE, "RTNE")},
    "tt.gather": {"axis": _integer},
    "tt.get_num_programs": {"axis": _integer},
    "tt.get_program_id": {"axis": _integer},
    "tt.load": {"isVolatile": _flag},
    "tt.make_range": {"start": _integer},
    "tt.make_tensor_descriptor": {"padding": _member(ir.PADDING_OPTION, "PAD_ZERO")},
    "tt.reduce": {"axis": _integer},
    "tt.scan": {"axis": _integer, "reverse": _flag},
}
# The attributes that choose an entry of a table, and what to call one that the table lacks.
_CHOICES: Mapping[str, tuple[Mapping[str, object], str]] = {
    "symbol": (FUNCTIONS, "the libdevice function {}"),
    "asm_string": (ASSEMBLY, "the inline assembly {!r}"),
    "atomic_rmw_op": (CHANGES, "tt.atomic_rmw {}"),
}


def _constant(line: str, types: tuple[ValueType, ...]) -> dict[str, Any]:
    # Hints such as tl.multiple_of come first, in braces.
    found = re.match(r"(?:\{.*\} )?(?:dense<)?([-+.\w]+)(?:>| |$)", line)
    if found is None:
        raise Unsupported("arith.constant whose lanes differ")
    literal, element = found[1], types[0].element
    if floats.is_float(element) and not literal.startswith("0x"):
        return {"bits": bits_of(floats.rounded(np.array([float(literal)]), element)).item()}
    return {"bits": int({"true": "1", "false": "0"}.get(literal, literal), 0)}


def _order(line: str, _: object) -> dict[str, Any]:
    listed = line.partition("order = array<i32:")[2].partition(">")[0]
    return {"order": tuple(map(int, listed.split(",")))}


def _successors(line: str, _: object) -> dict[str, Any]:
    return {"successors": tuple(map(int, re.findall(r"\^bb(\d+)", line)))}


# The bindings give no float, no array and no block that a branch leads to. These alone are taken
# from the instruction's printed line. None of the four has regions, so the walk meets those of one
# name in the order in which they are printed.
_PRINTED: Mapping[str, Callable[[str, tuple[ValueType, ...]], dict[str, Any]]] = {
    "arith.constant": _constant,
    "tt.trans": _order,
    "cf.br": _successors,
    "cf.cond_br": _successors,
}


def _printed_lines(module: Any) -> dict[str, Iterator[str]]:
    """For each of those names, what follows it on each of its lines."""
    lines = defaultdict(list)
    for line in module.str_nodebug().splitlines():
        line = line.strip()
        name, _, rest = (line.partition(" = ")[2] if line[:1] == "%" else line).partition(" ")
        lines[name].append(rest)
    return {name: iter(lines[name]) for name in _PRINTED}


def _type_of(value: Any) -> ValueType:
    """The bindings show a type only as text."""
    text = str(value.get_type())
    if found := re.fullmatch(r"!tt\.tensordesc<(?:\d+x)+[su]?(\w+)>", text):
        type = ValueType(DESCRIPTOR, (), found[1])
    elif found := re.fullmatch(r"(?:tensor<((?:\d+x)+))?(?:!tt\.ptr<(\w+)>|(\w+))>?", text):
        shape = tuple(map(int, re.findall(r"\d+", found[1] or "")))
        type = ValueType(found[3] or POINTER, shape, found[2])
    if found is None or (type.pointee or type.element) not in DTYPES:
        raise Unsupported(f"the type {text}")
    return type


class _ModuleReader:
    def __init__(self, module: Any) -> None:
        self._entry_name: str = module.get_entry_func_name()
        self._functions: dict[str, Any] = {}
        self._bodies: dict[str, Region] = {}
        # By the id of a region and then of a block: the block, and its operations with their lines.
        self._blocks: dict[int, dict[int, tuple[Any, list[tuple[Any, str]]]]] = defaultdict(dict)
        self._numbers: dict[int, int] = {}
        operations: list[Any] = []
        module.walk(operations.append)
        lines = _printed_lines(module)
        for operation in operations:
            name = operation.get_name()
            if name == "tt.func":
                self._functions[operation.get_str_attr("sym_name")] = operation
            elif name != "builtin.module":
                block = operation.get_block()
                siblings = self._blocks[block.get_parent().id()]
                line = next(lines[name]) if name in lines else ""
                siblings.setdefault(block.id(), (block, []))[1].append((operation, line))

    def entry(self) -> Function:
        region = self._functions[self._entry_name].get_region(0)
        first, _ = next(iter(self._blocks[region.id()].values()))
        parameters = tuple(_type_of(first.arg(i)) for i in range(first.get_num_arguments()))
        if any(type.element == DESCRIPTOR for type in parameters):
            raise Unsupported("a tensor descriptor that is made on the host")
        return Function(self._entry_name, parameters, self._body(self._entry_name))

    def _body(self, name: str) -> Region:
        if name not in self._bodies:
            self._bodies[name] = self._region(self._functions[name].get_region(0))
        return self._bodies[name]

    def _region(self, region: Any) -> Region:
        blocks = []
        for block, operations in self._blocks[region.id()].values():
            arguments = self._number([block.arg(i) for i in range(block.get_num_arguments())])
            *instructions, end = (self._instruction(*each) for each in operations)
            blocks.append(Block(arguments, tuple(instructions), end))
        return tuple(blocks)

    def _number(self, values: list[Any]) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(each.id(), len(self._numbers)) for each in values)

    def _instruction(self, operation: Any, line: str) -> Instruction:
        name = operation.get_name()
        if name not in INSTRUCTIONS:
            raise Unsupported(f"the instruction {name}")
        operands = [operation.get_operand(i) for i in range(operation.get_num_operands())]
        results = [operation.get_result(i) for i in range(operation.get_num_results())]
        result_types = tuple(map(_type_of, results))
        attributes = {key: get(operation, key) for key, get in _ATTRIBUTES.get(name, {}).items()}
        if name in _PRINTED:
            attributes |= _PRINTED[name](line, result_types)
        regions = [
            self._region(operation.get_region(i)) for i in range(operation.get_num_regions())
        ]
        if name == "tt.call":
            regions = [self._body(operation.get_flat_symbol_ref_attr("callee"))]
        instruction = Instruction(
            name,
            self._number(operands),
            tuple(map(_type_of, operands)),
            self._number(results),
            result_types,
            attributes,
            tuple(regions),
        )
        _require_supported(instruction)
        return instruction


def _require_supported(instruction: Instruction) -> None:
    name = instruction.name
    for key, choice in instruction.attributes.items():
        if key in _CHOICES and choice not in _CHOICES[key][0]:
            raise Unsupported(_CHOICES[key][1].format(choice))
    if name == "tt.elementwise_inline_asm" and instruction.operands:
        types = (*instruction.operand_types, *instruction.result_types)
        if {type.element for type in types} != {"f32"}:
            assembly = instruction.attributes["asm_string"]
            raise Unsupported(f"the inline assembly {assembly!r} on anything but float32")
    if name in ("tt.reduce", "tt.scan"):
        for inner in walk(instruction.regions[0]):
            has_tiles = any(type.shape for type in (*inner.operand_types, *inner.result_types))
            if has_tiles or inner.name in LOADS | STORES | ATOMICS:
                raise Unsupported(f"{inner.name} inside the combining function of {name}")
