"""What can be told about a kernel's use of memory without running it.

Every answer errs on the side of "it may".
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .ttir import DTYPES, Function, Instruction, Region, walk, within

LOADS = frozenset({"tt.load", "tt.descriptor_load"})
STORES = frozenset({"tt.store", "tt.descriptor_store"})
ATOMICS = frozenset({"tt.atomic_rmw", "tt.atomic_cas"})


@dataclass(frozen=True)
class Access:
    """A load, a store or an atomic."""

    instruction: Instruction
    arguments: frozenset[int]
    element_size: int
    has_loaded_address: bool
    # Whether the sizes and the scalar arguments alone decide which elements it touches.
    is_predictable: bool
    # Whether one batch of programs may run it more than once.
    may_repeat: bool


@dataclass(frozen=True)
class Survey:
    accesses: dict[Instruction, Access]
    used_values: frozenset[int]
    largest_tile: int
    # Whether a program may spin until another has done something.
    waits: bool


def survey(function: Function) -> Survey:
    instructions = list(walk(function.body))
    flows = [flow for instruction in instructions for flow in _flows(instruction)]
    flows += _branch_flows(function.body)
    sources = [each for each in instructions if each.name in LOADS | ATOMICS]
    loaded = _reached({result for each in sources for result in each.results}, flows)
    addresses = {each.results[0] for each in instructions if each.name == "tt.ptr_to_int"}
    varying = loaded | _reached(addresses, flows)
    targets = _pointer_targets(function, instructions, flows)
    steered = any(varying.intersection(_conditions(each)) for each in instructions)
    repeating = {
        inner
        for outer in instructions
        if outer.name in ("scf.for", "scf.while", "tt.call")
        for inner in within(outer)
    }
    accesses = {
        each: Access(
            each,
            frozenset(targets[each.operands[0]]),
            DTYPES[str(each.operand_types[0].pointee)].itemsize,
            has_loaded_address=bool(loaded.intersection(_address(each))),
            is_predictable=not steered and not varying.intersection(_address(each) + _mask(each)),
            may_repeat=each in repeating or len(function.body) > 1,
        )
        for each in instructions
        if each.name in LOADS | STORES | ATOMICS
    }
    shapes = [type.shape for each in instructions for type in each.result_types]
    return Survey(
        accesses,
        used_values=frozenset(operand for each in instructions for operand in each.operands),
        largest_tile=max(map(math.prod, shapes), default=1),
        waits=any(
            is_atomic(inner)
            for outer in instructions
            if outer.name == "scf.while"
            for inner in within(outer)
        ),
    )


def is_atomic(instruction: Instruction) -> bool:
    """A volatile load counts, as it is how kernels spell an atomic load."""
    return instruction.name in ATOMICS or bool(instruction.attributes.get("isVolatile"))


def _address(access: Instruction) -> tuple[int, ...]:
    if access.name == "tt.descriptor_load":
        return access.operands
    if access.name == "tt.descriptor_store":
        return access.operands[:1] + access.operands[2:]
    return access.operands[:1]


def _mask(access: Instruction) -> tuple[int, ...]:
    position = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(access.name)
    return () if position is None else access.operands[position : position + 1]


def _conditions(instruction: Instruction) -> tuple[int, ...]:
    """The operands that decide which instructions run."""
    counts = {"scf.if": 1, "scf.for": 3, "scf.condition": 1, "cf.cond_br": 1}
    return instruction.operands[: counts.get(instruction.name, 0)]


def _flows(instruction: Instruction) -> Iterator[tuple[int, int]]:
    """Pairs of a value, and one that is computed from it."""
    operands, results, regions = instruction.operands, instruction.results, instruction.regions
    if instruction.name == "scf.for":
        (body,) = regions[0]
        yield from _each_to_all(operands[:3], (body.arguments[0], *results))
        for carried in (operands[3:], body.end.operands):
            yield from zip(carried, body.arguments[1:], strict=True)
            yield from zip(carried, results, strict=True)
    elif instruction.name == "scf.while":
        (before,), (after,) = regions
        yield from _each_to_all(_conditions(before.end), results)
        yield from zip(operands, before.arguments, strict=True)
        yield from zip(after.end.operands, before.arguments, strict=True)
        yield from zip(before.end.operands[1:], after.arguments, strict=True)
        yield from zip(before.end.operands[1:], results, strict=True)
    elif instruction.name in ("scf.if", "tt.call"):
        yield from _each_to_all(_conditions(instruction), results)
        for region in filter(None, regions):
            yield from zip(operands, region[0].arguments, strict=False)
            yield from _branch_flows(region)
            for block in region:
                yield from _each_to_all(_conditions(block.end), results)
                if "successors" not in block.end.attributes:
                    yield from zip(block.end.operands, results, strict=True)
    else:
        yield from _each_to_all(operands, results)
        for region in regions:
            yield from _each_to_all([v for each in walk(region) for v in each.operands], results)


def _branch_flows(region: Region) -> Iterator[tuple[int, int]]:
    for block in region:
        successors = block.end.attributes.get("successors", ())
        arguments = [each for successor in successors for each in region[successor].arguments]
        yield from _each_to_all(_conditions(block.end), arguments)
        if successors:
            passed = block.end.operands[len(_conditions(block.end)) :]
            yield from zip(passed, arguments, strict=True)


def _each_to_all(sources: Sequence[int], targets: Sequence[int]) -> list[tuple[int, int]]:
    return [(source, target) for source in sources for target in targets]


def _reached(starts: set[int], flows: Sequence[tuple[int, int]]) -> set[int]:
    onwards = defaultdict(list)
    for source, target in flows:
        onwards[source].append(target)
    reached, pending = set(starts), list(starts)
    while pending:
        new = set(onwards[pending.pop()]) - reached
        reached |= new
        pending += new
    return reached


def _pointer_targets(
    function: Function, instructions: Sequence[Instruction], flows: Sequence[tuple[int, int]]
) -> dict[int, set[int]]:
    """For each pointer, the parameters that it may point into."""
    pointers = {
        operand
        for each in instructions
        for operand, type in zip(each.operands, each.operand_types, strict=True)
        if type.pointee
    }
    flows = [flow for flow in flows if pointers.issuperset(flow)]
    from_integers = {each.results[0] for each in instructions if each.name == "tt.int_to_ptr"}
    targets = defaultdict(set)
    for position, type in enumerate(function.parameters):
        if type.pointee:
            for pointer in _reached({function.body[0].arguments[position], *from_integers}, flows):
                targets[pointer].add(position)
    return targets
