"""Loads, stores and atomics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import atomics, floats
from .addresses import AddressSpace
from .dataflow import Survey
from .faults import FaultKind
from .lanes import Lanes
from .monitoring import Monitor
from .ttir import Instruction
from .values import GRID_RANK, Array, Shape, Value, array_of, bits_of, common_shape, spread


class Port:
    """Through this, a batch of programs reaches memory."""

    def __init__(
        self,
        survey: Survey,
        space: AddressSpace,
        monitor: Monitor,
        written: frozenset[int],
        programs: Shape,
    ) -> None:
        """`written` are the arguments whose memory may change, also through another argument."""
        self.space, self._survey, self._monitor = space, survey, monitor
        self._written, self._programs = written, programs
        # Inside a branch or a loop that only some programs are in: which.
        self.active: Array | None = None
        # Grows with each access that may have changed memory.
        self.writes = 0

    def masked(self, mask: Array | None, rank: int) -> Array | None:
        if self.active is None:
            return mask
        active = spread(self.active, rank)
        return active if mask is None else active & mask

    def load(
        self,
        instruction: Instruction,
        pointers: Value,
        mask: Array | None = None,
        other: Value | None = None,
    ) -> Value:
        """Without `other`, a lane that is masked off gets 0."""
        access, type = self._survey.accesses[instruction], instruction.type
        rank = len(type.shape)
        result = np.zeros((1,) * (GRID_RANK + rank), type.dtype) if other is None else other
        shape = common_shape(pointers.shape, result.shape)
        if not access.arguments.isdisjoint(self._written):
            shape = self._for_each_program(shape)
        for lanes in self._locate(pointers, mask, shape, type.dtype, FaultKind.STRAY_READ):
            if lanes.argument in self._monitor.watched:
                self._monitor.load(access, lanes)
            picked = lanes.read(self.space.memory(lanes))
            if lanes.argument in self._written and picked.base is not None:
                picked = picked.copy("K")
            result = lanes.selection.put_back(picked, array_of(result))
        return result

    def store(
        self, instruction: Instruction, pointers: Value, value: Value, mask: Array | None = None
    ) -> list[Value]:
        x = array_of(value)
        shape = self._for_each_program(common_shape(pointers.shape, x.shape))
        for lanes in self._locate(pointers, mask, shape, x.dtype, FaultKind.STRAY_WRITE):
            memory, picked = self.space.memory(lanes), lanes.selection.pick(x)
            self.writes += 1
            if lanes.argument in self._monitor.watched:
                self._monitor.store(self._survey.accesses[instruction], lanes, memory, picked)
            else:
                lanes.write(memory, picked)
        return []

    def read_modify_write(
        self, instruction: Instruction, pointers: Value, value: Value, mask: Array | None = None
    ) -> Value:
        kind = instruction.attributes["atomic_rmw_op"]
        return self._atomic(instruction, kind, pointers, [value], mask)

    def compare_and_swap(self, instruction: Instruction, pointers: Value, *values: Value) -> Value:
        return self._atomic(instruction, "CAS", pointers, values, None)

    def _atomic(
        self,
        instruction: Instruction,
        kind: str,
        pointers: Value,
        values: Sequence[Value],
        mask: Array | None,
    ) -> Value:
        type, order = instruction.type, instruction.attributes["sem"]
        is_seen = instruction.results[0] in self._survey.used_values
        shape = self._programs + type.shape
        result = np.zeros((1,) * len(shape), type.dtype)
        for lanes in self._locate(pointers, mask, shape, type.dtype, FaultKind.STRAY_WRITE):
            memory, indices = self.space.memory(lanes), lanes.indices.ravel()
            xs = [lanes.selection.pick(array_of(value)).ravel() for value in values]
            is_watched = lanes.argument in self._monitor.watched
            # A program that ignores what it found cannot know that the release came first.
            self._monitor.synchronise(
                lanes, acquires=is_seen and "ACQUIRE" in order, releases=False
            )
            if is_seen or is_watched:
                found = atomics.apply(kind, type.element, memory, indices, xs)
                result = lanes.selection.put_back(found.reshape(lanes.indices.shape), result)
                changed = bits_of(found) != bits_of(memory[indices])
                self.writes += bool(changed.any())
                if is_watched:
                    self._monitor.update(lanes, changed)
            else:
                self.writes += 1
                atomics.apply_unseen(kind, type.element, memory, indices, xs)
            self._monitor.synchronise(lanes, acquires=False, releases="RELEASE" in order)
        return result

    def _for_each_program(self, shape: Shape) -> Shape:
        return self._programs + shape[GRID_RANK:]

    def _locate(
        self,
        pointers: Value,
        mask: Array | None,
        shape: Shape,
        dtype: np.dtype[Any],
        stray: FaultKind,
    ) -> list[Lanes]:
        mask = self.masked(mask, len(shape) - GRID_RANK)
        shape = shape if mask is None else common_shape(shape, mask.shape)
        return self.space.locate(pointers, mask, shape, dtype, stray)


def _make_descriptor(_: Port, instruction: Instruction, *operands: Value) -> Value:
    """A descriptor is a vector: its pointer, sizes and strides, and 1 if it pads with NaN."""
    pads_with_nan = np.array(instruction.attributes["padding"] == "PAD_NAN", ndmin=GRID_RANK)
    fields = [array_of(operand).astype(np.int64) for operand in (*operands, pads_with_nan)]
    return np.stack(np.broadcast_arrays(*fields), -1)


def _described(
    descriptor: Array, corner: Sequence[Value], tile: Shape, element_size: int
) -> tuple[Array, Array]:
    """The pointers of the tile at this corner, and which of them lie inside the tensor."""
    rank = len(corner)
    # Triton may drop leading dimensions of size 1 from the tile that it loads.
    dropped = rank - len(tile)
    pointers, *fields, _ = (spread(field, len(tile)) for field in np.moveaxis(descriptor, -1, 0))
    inside = np.array(True)
    for axis, (start, size, stride) in enumerate(zip(corner, fields, fields[rank:], strict=False)):
        index = spread(array_of(start), len(tile)).astype(np.int64)
        if axis >= dropped:
            index = index + spread(np.arange(tile[axis - dropped]), rank - 1 - axis)
        pointers = pointers + index * stride * element_size
        inside = inside & (index >= 0) & (index < size)
    return pointers, inside


def _load_described(
    port: Port, instruction: Instruction, descriptor: Array, *corner: Value
) -> Value:
    type = instruction.type
    pointers, inside = _described(descriptor, corner, type.shape, type.dtype.itemsize)
    padding = np.where(spread(descriptor[..., -1], len(type.shape)), np.nan, 0.0)
    return port.load(instruction, pointers, inside, floats.rounded(padding, type.element))


def _store_described(
    port: Port, instruction: Instruction, descriptor: Array, value: Value, *corner: Value
) -> list[Value]:
    type = instruction.operand_types[1]
    pointers, inside = _described(descriptor, corner, type.shape, type.dtype.itemsize)
    return port.store(instruction, pointers, value, inside)


RULES: Mapping[str, Callable[..., Value | list[Value]]] = {
    "tt.load": Port.load,
    "tt.store": Port.store,
    "tt.atomic_rmw": Port.read_modify_write,
    "tt.atomic_cas": Port.compare_and_swap,
    "tt.make_tensor_descriptor": _make_descriptor,
    "tt.descriptor_load": _load_described,
    "tt.descriptor_store": _store_described,
    "tt.ptr_to_int": lambda port, _, x: port.space.to_integers(array_of(x)),
    "tt.int_to_ptr": lambda port, _, x: port.space.from_integers(array_of(x)),
}
