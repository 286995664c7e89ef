"""One call of a kernel: what it got, what it left, and the operations between the two."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...numerics.rule import FLOORS
from ..definitions import WITH_GAPS
from ..evaluation import Arithmetic, evaluate, needed_for
from ..graph_plan import Holder, Operation, Role, Step


@dataclass(frozen=True)
class KernelCall:
    """A step that has just run."""

    step: Step
    operations: Sequence[Operation]
    # The values that the operations start from.
    known: dict[str, Any]
    results: Mapping[Holder, torch.Tensor]
    # Of all that it read and wrote. One is None if a tensor has no checksum.
    checksums: tuple[Any, ...]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [value for value in self.known.values() if isinstance(value, torch.Tensor)]

    @property
    def kind(self) -> tuple[Any, ...]:
        """The same for the calls that each repetition of a layer makes."""
        return self.step.kernel, len(self.results), *((t.shape, t.dtype) for t in self.inputs)

    @property
    def has_gaps(self) -> bool:
        return any(x.role is Role.UNWRITTEN or x.target in WITH_GAPS for x in self.operations)

    def precision_of(self, result: str) -> torch.dtype:
        """The coarsest float dtype that the graph has on this call's way to that result."""
        needed = needed_for(self.operations, [result])
        names = {result, *(name for operation in needed for name in operation.inputs)}
        dtypes = [getattr(self.known.get(name), "dtype", None) for name in names]
        dtypes += [operation.dtype for operation in needed]
        return max(FLOORS.keys() & dtypes, key=FLOORS.__getitem__, default=torch.float32)

    def evaluate(
        self, wanted: Collection[str], arithmetic: Arithmetic
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, self.known[name]) for name in wanted if name in self.known)
        yield from evaluate(self.operations, self.known, wanted, arithmetic)

    def rounds(self) -> Iterator[tuple[dict[str, Holder], dict[str, torch.Tensor]]]:
        """The results by value. Two copies of one value, in two layouts, go in separate rounds."""
        rounds: list[dict[str, Holder]] = []
        for holder in self.results:
            if not rounds or holder.value in rounds[-1]:
                rounds.append({})
            rounds[-1][holder.value] = holder
        for holders in rounds:
            yield holders, {name: self.results[holder] for name, holder in holders.items()}
