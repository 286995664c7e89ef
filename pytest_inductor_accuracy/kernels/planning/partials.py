"""Recognises the stages of a split reduction, each of which leaves partial results for the next."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...compiler.lowering_names import ir
from ..folding import FOLDS
from ..graph_plan import Fold


def folds_among(buffers: Sequence[Any]) -> Iterator[tuple[Fold, str]]:
    """Gets the buffers of one lowering. Yields each fold with the buffer that gets its value."""
    reductions = {
        buffer.name: buffer
        for buffer in buffers
        if isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.data, ir.Reduction)
    }
    for name, last in reductions.items() if len(reductions) > 1 else ():
        kind, result = str(last.get_reduction_type()), getattr(last.data, "output_index", 0)
        stage = last
        while result < len(FOLDS.get(kind, ())) and (parts := _parts_of(stage, last, reductions)):
            yield Fold(parts, kind, result, len(last.get_size())), str(name)
            stage = reductions[parts[0]]


def _parts_of(stage: Any, last: Any, reductions: dict[Any, Any]) -> tuple[str, ...]:
    """The partial results that a stage combines, in the order in which they were made, if any."""
    read, shape = set(stage.get_read_names()), list(last.get_size())
    parts = [buffer for name, buffer in reductions.items() if name in read]
    # A reduction with no more elements than the last is a step of another kind, such as a mean.
    fit = all(
        list(part.get_size()[: len(shape)]) == shape and part.get_numel() != last.get_numel()
        for part in parts
    )
    return tuple(part.name for part in parts) if fit and len(parts) == len(read) else ()
