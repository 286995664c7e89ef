"""Drops and reorders the cells among pytest's collected items."""

from collections.abc import Collection, Sequence

import pytest

from ..core.cell import Cell
from .nodes import CellItem


class CellItems:
    """Changes the given list in place. Other tests stay, in their order."""

    def __init__(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._config = config
        self._items = items

    @property
    def cells(self) -> list[Cell]:
        return [item.cell for item in self._items if isinstance(item, CellItem)]

    def keep_only(self, kept: Collection[Cell]) -> int:
        """Return how many cells were deselected."""
        others = {i: None for i in self._items if isinstance(i, CellItem) and i.cell not in kept}
        self._config.hook.pytest_deselected(items=list(others))
        self._items[:] = [item for item in self._items if item not in others]
        return len(others)

    def run_first(self, cells: Sequence[Cell]) -> None:
        ranks = {cell: rank for rank, cell in enumerate(cells)}
        last = len(ranks)
        self._items.sort(key=lambda i: ranks.get(i.cell, last) if isinstance(i, CellItem) else last)
