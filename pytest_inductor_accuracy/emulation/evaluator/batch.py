"""Runs a box of the grid's programs in lockstep.

Where they part ways, each way is run for all of them, with memory closed to those that did not
take it, and the results are merged.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from . import accesses, combining, elementwise, ramps, tiles
from .faults import FaultKind, ProgramFault, Unsupported
from .ttir import DESCRIPTOR, DTYPES, Instruction, Region, ValueType
from .values import GRID_RANK, Array, Ramp, Shape, Value, array_of, bits_of, spread, where

MOST_ROUNDS = 100_000

_Path = Callable[[], list[Value]]


class Batch:
    """`grid`, `corner` and `shape` are in the order z, y, x."""

    def __init__(self, port: accesses.Port, grid: Shape, corner: Shape, shape: Shape) -> None:
        self._port, self._grid, self._corner, self._shape = port, grid, corner, shape
        self._values: dict[int, Value] = {}

    def run(self, region: Region, arguments: Sequence[Value], start: int = 0) -> list[Value]:
        """Gives the operands of the instruction that leaves the region."""
        if not region:
            return []
        block, values = region[start], self._values
        values.update(zip(block.arguments, arguments, strict=True))
        for instruction, last_uses in zip(block.instructions, block.last_uses, strict=True):
            results = self._evaluate(instruction, [values[each] for each in instruction.operands])
            if isinstance(results, list):
                values.update(zip(instruction.results, results, strict=True))
            else:
                values[instruction.results[0]] = results
            # The next array then reuses memory that is still in the processor's cache.
            for each in last_uses:
                del values[each]
        operands = [values[each] for each in block.end.operands]
        if "successors" in block.end.attributes:
            return self._branch(region, block.end.attributes["successors"], operands)
        return operands

    def _evaluate(self, instruction: Instruction, operands: list[Value]) -> Value | list[Value]:
        if rule := _PURE_RULES.get(instruction.name):
            return rule(instruction, *operands)
        if rule := accesses.RULES.get(instruction.name):
            return rule(self._port, instruction, *operands)
        return _RULES[instruction.name](self, instruction, *operands)

    def _among_active(self, chosen: Array) -> Array:
        return chosen if self._port.active is None else chosen & self._port.active

    def _only_in(self, chosen: Array, path: _Path) -> list[Value]:
        outer, inner = self._port.active, self._among_active(chosen)
        self._port.active = None if inner.all() else inner
        results = path()
        self._port.active = outer
        return results

    def _either(
        self, condition: Array, first: _Path, second: _Path, types: Sequence[ValueType]
    ) -> list[Value]:
        if not self._among_active(~condition).any():
            return first()
        if not self._among_active(condition).any():
            return second()
        results = self._only_in(condition, first), self._only_in(~condition, second)
        return _merged(condition, *results, types)

    def _branch(self, region: Region, successors: Sequence[int], xs: list[Value]) -> list[Value]:
        """Triton makes no loop of branches, so each way can simply run on to its return."""
        if len(successors) == 1:
            return self.run(region, xs, successors[0])
        condition, *passed = xs
        count = len(region[successors[0]].arguments)
        first = partial(self.run, region, passed[:count], successors[0])
        second = partial(self.run, region, passed[count:], successors[1])
        returning = next(block.end for block in region if block.end.name == "tt.return")
        return self._either(array_of(condition), first, second, returning.operand_types)

    def _if(self, instruction: Instruction, condition: Array) -> list[Value]:
        first, second = (partial(self.run, region, []) for region in instruction.regions)
        return self._either(condition, first, second, instruction.result_types)

    def _for(
        self, instruction: Instruction, counter: Value, end: Value, step: Value, *initial: Value
    ) -> list[Value]:
        distance, stride = array_of(end).astype(np.int64) - array_of(counter), array_of(step)
        if self._among_active((distance > 0) & (stride <= 0)).any():
            raise Unsupported("scf.for with a step that is not positive")
        rounds = self._among_active(distance > 0) * -(-distance // np.maximum(stride, 1))
        carried, in_all = list(initial), int(rounds.min())
        for done in range(int(rounds.max())):
            body = partial(self.run, instruction.regions[0], [counter, *carried])
            if done < in_all:
                carried = body()
            else:
                inside = rounds > done
                results = self._only_in(inside, body)
                carried = _merged(inside, results, carried, instruction.result_types)
            counter = _sum(counter, step)
        return carried

    def _while(self, instruction: Instruction, *initial: Value) -> list[Value]:
        before, after = instruction.regions
        again, *results = self.run(before, initial)
        inside = self._among_active(array_of(again))
        for _ in range(MOST_ROUNDS):
            if not inside.any():
                return results
            writes = self._port.writes
            carried = self._only_in(inside, partial(self.run, after, results))
            again, *passed = self._only_in(inside, partial(self.run, before, carried))
            passed = _merged(inside, passed, results, instruction.result_types)
            is_idle = writes == self._port.writes and all(map(_same, passed, results))
            if is_idle and (array_of(again) | ~inside).all():
                raise Unsupported("scf.while that waits for ever, or for a later program")
            results, inside = passed, inside & array_of(again)
        raise Unsupported(f"scf.while that has not ended after {MOST_ROUNDS} rounds")

    def _call(self, instruction: Instruction, *arguments: Value) -> list[Value]:
        return self.run(instruction.regions[0], arguments)

    def _reduce(self, instruction: Instruction, *operands: Value) -> list[Value]:
        return combining.reduce(instruction, operands, partial(self.run, instruction.regions[0]))

    def _scan(self, instruction: Instruction, *operands: Value) -> list[Value]:
        return combining.scan(instruction, operands, partial(self.run, instruction.regions[0]))

    def _program_id(self, instruction: Instruction) -> Value:
        axis = GRID_RANK - 1 - instruction.attributes["axis"]
        shape = tuple(size if each == axis else 1 for each, size in enumerate(self._shape))
        steps = tuple(int(size > 1) for size in shape)
        return Ramp(self._corner[axis], steps, shape, DTYPES["i32"])

    def _program_count(self, instruction: Instruction) -> Value:
        count = self._grid[GRID_RANK - 1 - instruction.attributes["axis"]]
        return Ramp.uniform(count, GRID_RANK, DTYPES["i32"])

    def _assert(self, instruction: Instruction, holds: Array) -> list[Value]:
        failed = self._port.masked(~holds, len(instruction.operand_types[0].shape))
        if failed is not None and failed.any():
            raise ProgramFault(FaultKind.ASSERTION, None, instruction.attributes["message"])
        return []

    def _ignore(self, *_: object) -> list[Value]:
        return []


def _sum(a: Value, b: Value) -> Value:
    first, second = ramps.as_ramp(a), ramps.as_ramp(b)
    return (first and second and ramps.added(first, second)) or array_of(a) + array_of(b)


def _same(a: Value, b: Value) -> bool:
    return bool((bits_of(array_of(a)) == bits_of(array_of(b))).all())


def _merged(
    chosen: Array, first: Sequence[Value], second: Sequence[Value], types: Sequence[ValueType]
) -> list[Value]:
    ranks = [1 if type.element == DESCRIPTOR else len(type.shape) for type in types]
    return [
        where(spread(chosen, rank), a, b) for rank, a, b in zip(ranks, first, second, strict=True)
    ]


_PURE_RULES = {**elementwise.RULES, **tiles.RULES}
_RULES: Mapping[str, Callable[..., Value | list[Value]]] = {
    "scf.if": Batch._if,
    "scf.for": Batch._for,
    "scf.while": Batch._while,
    "tt.call": Batch._call,
    "tt.reduce": Batch._reduce,
    "tt.scan": Batch._scan,
    "tt.get_program_id": Batch._program_id,
    "tt.get_num_programs": Batch._program_count,
    "tt.assert": Batch._assert,
    "tt.print": Batch._ignore,
    "llvm.intr.assume": Batch._ignore,
    # All lanes of a program move together here, and a launch ends before the next one starts.
    "ttg.barrier": Batch._ignore,
    "tt.grid_dependency_wait": Batch._ignore,
    "tt.grid_dependency_launch_dependents": Batch._ignore,
}
_ENDS = {
    "cf.br",
    "cf.cond_br",
    "scf.condition",
    "scf.yield",
    "tt.reduce.return",
    "tt.return",
    "tt.scan.return",
}
INSTRUCTIONS = frozenset({*_PURE_RULES, *accesses.RULES, *_RULES, *_ENDS})
