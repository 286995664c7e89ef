"""The buffers of one call of a wrapper, and whether each still holds what its step left there."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ...core.failure import FailureKind
from ...tensors.subclasses import has_plain_storage
from .. import folding
from ..graph_plan import Holder, Step
from ..wrapper import Scope
from .checksums import checksum
from .loaded_graph import Graph
from .memory import holds_poison


class Damage(NamedTuple):
    """A buffer that is about to be used, and does not hold what it should."""

    # The step that should have left its content.
    step: Step
    kind: FailureKind
    buffer: str
    summary: str


class Contents:
    """It holds a buffer only as long as the wrapper itself does."""

    def __init__(self, graph: Graph, args: list[Any]) -> None:
        self._graph, self._plan = graph, graph.plan
        given = dict(zip(self._plan.inputs, args, strict=False))
        # By content. A buffer that a kernel reuses in place has lost its variable by then.
        self._buffers = {name: given[name] for name in given if name in graph.last_read}
        # For the contents that kernels left, their checksums then.
        self.left: dict[str, int | None] = {}
        self._strides: dict[str, tuple[int, ...]] = {}
        self.carried = {
            h: given[h.content].clone() for h in graph.last_carried if h.content in given
        }
        # The slices of concatenations that were written, but not into their concatenations.
        self.astray: set[str] = set()
        # For each input of the graph that a subgraph was given, the last step that did so.
        self._borrowers: dict[str, Step] = {}

    def lend(self, step: Step, sums: dict[str, int | None]) -> None:
        """For a step that calls a subgraph, whose kernels may take its arguments for their own."""
        for content in sums.keys() - self._graph.writers.keys():
            self.left[content], self._borrowers[content] = sums[content], step

    def keep(self, step: Step, scope: Scope, is_settled: bool) -> None:
        """Notes what a step has left. Unless that `is_settled`, it may yet change."""
        for content in self._graph.last_read.keys() & set(step.writes):
            buffer = self._buffers[content] = self.written(content, scope)
            if isinstance(buffer, torch.Tensor) and is_settled:
                self.left[content] = checksum(buffer)
                self._strides[content] = buffer.stride() if has_plain_storage(buffer) else ()
            if content in self._plan.slices:
                place = self._place(content, scope)
                if place is None or place.data_ptr() != buffer.data_ptr():
                    self.astray.add(content)
        for holder in self._graph.last_carried:
            if holder.content in step.writes:
                self.carried[holder] = self.value(holder, scope).clone()

    def forget(self, step: int) -> None:
        """Drops what no step after this one needs."""
        for content in self._plan.steps[step].reads:
            if self._graph.last_read[content] == step:
                self._buffers.pop(content, None)
        for holder in self._plan.steps[step].carried:
            if self._graph.last_carried[holder] == step:
                self.carried.pop(holder, None)

    def checksums(self, contents: Collection[str]) -> dict[str, int | None]:
        return {c: checksum(self._as_it_lay(c)) for c in contents if c in self._buffers}

    def _as_it_lay(self, content: str) -> Any:
        """A checksum depends on the layout, which may change after an external kernel's call."""
        buffer, strides = self._buffers[content], self._strides.get(content)
        if not strides or buffer.stride() == strides:
            return buffer
        return buffer.new_empty_strided(buffer.shape, strides).copy_(buffer)

    def damage(
        self, content: str, now: dict[str, int | None], scope: Scope, use: str
    ) -> Damage | None:
        """`now` has the present checksums, and `use` says what is about to happen to it."""
        writer, variable = self._graph.writers.get(content), self._plan.variables[content]
        has_changed = content in self.left and content in now and now[content] != self.left[content]
        if has_changed and (borrower := self._borrowers.get(content)):
            summary = f"overwrites its argument {variable}, which was still needed when {use}"
            return Damage(borrower, FailureKind.OVERWRITTEN_BUFFER, variable, summary)
        if writer is None:
            return None
        if has_changed:
            summary = f"left {variable}, which was overwritten before {use}"
            return Damage(writer, FailureKind.OVERWRITTEN_BUFFER, variable, summary)
        place = self._place(content, scope)
        if content in self.astray and place is not None:
            self.astray.remove(content)
            if checksum(place.contiguous()) != checksum(self._buffers[content].contiguous()):
                whole = self._plan.slices[content][0]
                summary = (
                    f"leaves {variable} outside {whole}, of which it should be a slice, so nothing "
                    f"wrote {place.numel()} of the {scope[whole].numel()} elements of {whole} "
                    f"before {use}"
                )
                return Damage(writer, FailureKind.UNWRITTEN_BUFFER, whole, summary)
        if content not in self._buffers:  # We saw no call that writes it, but may have missed one.
            if place is None:
                place = scope.get(variable)
            else:
                variable = self._plan.slices[content][0]
            if isinstance(place, torch.Tensor) and 0 < holds_poison(place) == place.numel():
                summary = f"never ran, so nothing wrote {variable} before {use}"
                return Damage(writer, FailureKind.UNWRITTEN_BUFFER, variable, summary)
        return None

    def value(self, holder: Holder, scope: Scope, afresh: bool = False) -> torch.Tensor:
        """If `afresh`, it is read from the scope's variables, whatever was kept."""
        read = self.written if afresh else self.buffer
        buffers = {f"_held_{n}": read(content, scope) for n, content in enumerate(holder.contents)}
        if holder.layout is None and holder.fold is None:
            return buffers["_held_0"]
        names = {**scope, **buffers, "check": folding}
        value: torch.Tensor = self._graph.evaluate(expression_of(holder, list(buffers)), names)
        return value

    def buffer(self, content: str, scope: Scope) -> torch.Tensor:
        if content in self._buffers:
            return self._buffers[content]  # type: ignore[no-any-return]
        return self.written(content, scope)

    def written(self, content: str, scope: Scope) -> torch.Tensor:
        """Just after the step that writes a content, its variable is sure to be there."""
        return self._graph.evaluate(self._plan.variables[content], scope)  # type: ignore[no-any-return]

    def _place(self, content: str, scope: Scope) -> torch.Tensor | None:
        """For a slice, where it belongs in its concatenation, if that has a variable now."""
        whole, layout = self._plan.slices.get(content, ("", ""))
        if whole not in scope:
            return None
        return self._graph.evaluate(_selection(whole, layout), scope)  # type: ignore[no-any-return]


def expression_of(holder: Holder, variables: list[str]) -> str:
    """Python for the value. It uses none of the wrapper's helpers, which vary with the graph.

    A script has `folding.py` under the name `check`.
    """
    value = variables[0]
    if fold := holder.fold:
        how = f"{fold.reduction!r}, {fold.result}, {fold.ndim}"
        value = f"check.fold_exactly([{', '.join(variables)}], {how})"
    elif holder.layout is not None:
        value = _selection(value, holder.layout) + ".long()" * holder.is_narrowed
    return f"{value} / ({holder.divisor})" if holder.divisor else value


def _selection(variable: str, layout: str) -> str:
    return f"{variable}.as_strided({layout} + {variable}.storage_offset())"
