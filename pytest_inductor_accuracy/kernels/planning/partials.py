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
        while result < len(FOLDS.get(kind, ())) and (parts := _parts_of(stage, reductions)):
            yield Fold(parts, kind, result, len(last.get_size())), str(name)
            stage = reductions[parts[0]]


def _parts_of(stage: Any, reductions: dict[Any, Any]) -> tuple[str, ...]:
    """The partial results that it combines, in the order in which they were made, if any."""
    read, sizes = set(stage.get_read_names()), [*stage.get_size(), *stage.get_reduction_size()]
    parts = tuple(name for name in reductions if name in read)
    fit = all(list(reductions[name].get_size()) == sizes for name in parts)
    return parts if fit and len(parts) == len(read) else ()
