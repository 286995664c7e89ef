"""A kernel as plain data. Each of its values is known by a number."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

POINTER, DESCRIPTOR = "pointer", "descriptor"
# How each kind of element is held. NumPy lacks most floats below 32 bits, and is slow with the one
# that it has, so those are held as their bits. In TTIR only an instruction is signed or unsigned.
DTYPES: Mapping[str, np.dtype[Any]] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f8E4M3FN": np.dtype(np.int8),
    "f8E5M2": np.dtype(np.int8),
    "f16": np.dtype(np.int16),
    "bf16": np.dtype(np.int16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    POINTER: np.dtype(np.int64),
}


@dataclass(frozen=True)
class ValueType:
    element: str
    shape: tuple[int, ...] = ()
    pointee: str | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.element]


@dataclass(frozen=True, eq=False)
class Instruction:
    """`name` is MLIR's. A call has the body of the function that it calls as its region."""

    name: str
    operands: tuple[int, ...]
    operand_types: tuple[ValueType, ...]
    results: tuple[int, ...]
    result_types: tuple[ValueType, ...]
    attributes: Mapping[str, Any]
    regions: tuple["Region", ...]

    @property
    def type(self) -> ValueType:
        return self.result_types[0]


@dataclass(frozen=True, eq=False)
class Block:
    """Instructions that run in a row. `end` branches to another block, or leaves the region."""

    arguments: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    end: Instruction

    @cached_property
    def last_uses(self) -> tuple[frozenset[int], ...]:
        """For each instruction, those of the block's own values that nothing needs after it."""
        own = {result for instruction in self.instructions for result in instruction.results}
        pending = set() if "successors" in self.end.attributes else own - set(self.end.operands)
        backwards = []
        for instruction in reversed(self.instructions):
            used = {operand for inner in within(instruction) for operand in inner.operands}
            backwards.append(frozenset(pending & used.union(instruction.results)))
            pending -= backwards[-1]
        return tuple(reversed(backwards))


Region: TypeAlias = tuple[Block, ...]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    parameters: tuple[ValueType, ...]
    body: Region


def walk(region: Region) -> Iterator[Instruction]:
    """Every instruction in the region, at any depth."""
    for block in region:
        for instruction in (*block.instructions, block.end):
            yield from within(instruction)


def within(instruction: Instruction) -> Iterator[Instruction]:
    """The instruction, and every one in its regions."""
    yield instruction
    for region in instruction.regions:
        yield from walk(region)
