"""Divides a graph's operations among its kernel calls."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ...tensors.precision import ORDINARY_FLOATS
from ..graph_plan import Holder, Operation, Role, Step


class Planner:
    """Completes the steps of one graph. Call `complete` with each, in the order that they run."""

    def __init__(
        self,
        operations: Mapping[str, Operation],
        holders_of: Callable[[str], list[Holder]],
        given: Iterable[str],
        steps: Iterable[Step],
    ) -> None:
        self._operations = operations
        self._holders_of = holders_of
        self._positions = {name: position for position, name in enumerate(operations)}
        # By value, what the graph's inputs and the steps so far have left in buffers.
        self._earlier = {holder.value: holder for holder in self._holders(given)}
        # What external kernels compute. No other kernel can have computed that again.
        external = (content for step in steps if not step.generated for content in step.writes)
        self._external = {holder.value for holder in self._holders(external)}
        self._elsewhere: set[str] = set()
        # The partial results that are checked. A fault in others would be taken for the truth.
        self._folded: set[Holder] = set()

    def complete(self, step: Step) -> Step:
        read = (each for each in self._holders(step.reads) if not each.fold or each in self._folded)
        inputs = {holder.value: holder for holder in read}
        written = self._holders(step.writes)
        self._elsewhere = self._external - {holder.value for holder in written}
        at_hand, results, arguments = {*inputs}, written, []
        if step.given:
            call = self._operations[step.given]
            at_hand.add(call.name)
            # Of all that is given, only dropout's output follows from the rest.
            results = [h for h in written if self._operations[h.value].role is Role.ARITHMETIC]
            if call.role is not Role.DELEGATED:
                arguments = [name for name in call.inputs if self._is_comparable(name)]
        wanted = [*(holder.value for holder in results), *arguments]
        computable = self._computable(wanted, at_hand)
        routes = {name: way for name in wanted if (way := self._route(name, at_hand, computable))}
        starts = {name for way in routes.values() for name in way[0]}
        operations = {name for way in routes.values() for name in way[1]}
        checked = [holder for holder in results if holder.value in routes]
        if step.given:
            is_complete = routes.keys() == set(wanted)
        else:
            # In a copy of fresh memory, any values are right.
            free = (h for h in written if self._operations[h.value].role is Role.UNWRITTEN)
            is_complete = {c for holder in (*checked, *free) for c in holder.contents} == {
                *step.writes
            }
        completed = dataclasses.replace(
            step,
            inputs=tuple(holder for name, holder in inputs.items() if name in starts),
            carried=tuple(self._earlier[name] for name in sorted(starts - at_hand)),
            operations=tuple(sorted(operations, key=self._positions.__getitem__)),
            results=tuple(checked),
            arguments=tuple(filter(routes.__contains__, arguments)),
            is_complete=is_complete,
        )
        self._earlier |= {holder.value: holder for holder in written if not holder.fold}
        self._folded.update(holder for holder in checked if holder.fold)
        return completed

    def with_inner_results(self, steps: Sequence[Step], lasting: Collection[str]) -> list[Step]:
        """Gets the completed steps, and counts those as checked that are so through later ones.

        A lowering may pass values between its kernels that the graph does not have, as flex
        attention does. A kernel that reads one is checked from earlier values, so a fault shows.
        """
        needed_unchecked, done = set(lasting), []
        for step in reversed(steps):
            rest = set(step.writes) - {c for holder in step.results for c in holder.contents}
            is_inner = not (step.given or rest & needed_unchecked or self._holders(rest))
            done.append(dataclasses.replace(step, is_complete=True) if rest and is_inner else step)
            if step.given or not done[-1].is_complete:
                needed_unchecked.update(step.reads)
        return done[::-1]

    def _holders(self, contents: Iterable[str]) -> list[Holder]:
        present = dict.fromkeys(contents)
        holders = (holder for content in present for holder in self._holders_of(content))
        return [holder for holder in holders if present.keys() >= set(holder.contents)]

    def _is_comparable(self, name: str) -> bool:
        """An object such as a process group is not."""
        operation = self._operations[name]
        return operation.dtype is not None or operation.size is not None

    def _sources(self, name: str) -> tuple[str, ...] | None:
        """The values that it is computed from, or None if it cannot be computed here."""
        operation = self._operations[name]
        if operation.size is not None:
            return ()
        has_no_formula = operation.role.is_given or operation.role in (Role.INPUT, Role.UNKNOWN)
        if has_no_formula or name in self._elsewhere:
            return None
        # Integers have no NaN to mark them as unwritten.
        is_unmarked = operation.role is Role.UNWRITTEN and operation.dtype not in ORDINARY_FLOATS
        return None if is_unmarked else operation.inputs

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
        self, result: str, at_hand: Collection[str], computable: Collection[str]
    ) -> tuple[set[str], set[str]] | None:
        """The values to start from, and the operations that lead from them to the result.

        A kernel may read a buffer that holds no value of the graph, such as an inner value of
        a lowering. The route then goes back to what an earlier kernel read.
        """
        starts, operations, pending = set(), set(), [result]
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
