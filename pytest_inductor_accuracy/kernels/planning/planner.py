"""Divides a graph's operations among its kernel calls."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from ..graph_plan import Holder, Operation, Role, Step

_NEVER_EVALUATED = (Role.INPUT, Role.RANDOM, Role.FOREIGN, Role.UNKNOWN)


class Planner:
    """Completes the steps of one graph. Call `complete` with each, in the order that they run."""

    def __init__(
        self,
        operations: Mapping[str, Operation],
        find_holder: Callable[[str], Holder | None],
        given: Iterable[str],
        steps: Iterable[Step],
    ) -> None:
        self._operations = operations
        self._find_holder = find_holder
        self._positions = {name: position for position, name in enumerate(operations)}
        # By value, what the graph's inputs and the steps so far have left in buffers.
        self._earlier = {holder.value: holder for holder in self._holders(given)}
        # What external kernels compute. No other kernel can have computed that again.
        external = (content for step in steps if not step.generated for content in step.writes)
        self._external = {holder.value for holder in self._holders(external)}
        self._elsewhere: set[str] = set()

    def complete(self, step: Step) -> Step:
        inputs = {holder.value: holder for holder in self._holders(step.reads)}
        written = self._holders(step.writes)
        draws = {h.value: h for h in written if self._is_draw(h.value) and h.value not in inputs}
        self._elsewhere = self._external - {holder.value for holder in written}
        at_hand = inputs.keys() | draws.keys()
        computable = self._computable([holder.value for holder in written], at_hand)
        starts: set[str] = set()
        operations: set[str] = set()
        results = []
        for holder in written:
            if holder.value not in draws and (route := self._route(holder, at_hand, computable)):
                results.append(holder)
                starts |= route[0]
                operations |= route[1]
        completed = dataclasses.replace(
            step,
            inputs=tuple(holder for name, holder in inputs.items() if name in starts),
            carried=tuple(self._earlier[name] for name in sorted(starts - at_hand)),
            draws=tuple(draws.values()),
            operations=tuple(sorted(operations, key=self._positions.__getitem__)),
            results=tuple(results),
        )
        self._earlier |= {holder.value: holder for holder in written}
        return completed

    def _holders(self, contents: Iterable[str]) -> list[Holder]:
        return [holder for holder in map(self._find_holder, contents) if holder]

    def _is_draw(self, name: str) -> bool:
        operation = self._operations[name]
        source = self._operations[operation.inputs[0]] if operation.inputs else operation
        is_mask = operation.args[1:] == (1,) and source.target == "aten.native_dropout.default"
        return is_mask and operation.role is Role.EXACT

    def _sources(self, name: str) -> tuple[str, ...] | None:
        """The values that it is computed from, or None if it cannot be computed here."""
        operation = self._operations[name]
        if operation.size is not None:
            return ()
        unfit = operation.role in _NEVER_EVALUATED or name in self._elsewhere
        return None if unfit else operation.inputs

    def _computable(self, wanted: Iterable[str], at_hand: Collection[str]) -> set[str]:
        """Among the wanted values and their ancestors, those that follow from what is at hand."""
        seen, pending = set(), list(wanted)
        while pending:
            if (name := pending.pop()) not in seen and name not in at_hand:
                seen.add(name)
                pending += self._sources(name) or ()
        computable = set(at_hand)
        for name in sorted(seen, key=self._positions.__getitem__):
            if (sources := self._sources(name)) is not None and computable.issuperset(sources):
                computable.add(name)
        return computable

    def _route(
        self, result: Holder, at_hand: Collection[str], computable: Collection[str]
    ) -> tuple[set[str], set[str]] | None:
        """The values to start from, and the operations that lead from them to the result.

        A kernel may read a buffer that holds no value of the graph, such as the partial sums of a
        split reduction. The route then goes back to what an earlier kernel read.
        """
        starts, operations, pending = set(), set(), [result.value]
        while pending:
            name = pending.pop()
            if name in at_hand or (name not in computable and name in self._earlier):
                starts.add(name)
            elif name not in operations:
                if (sources := self._sources(name)) is None:
                    return None
                operations.add(name)
                pending += sources
        return starts, operations
