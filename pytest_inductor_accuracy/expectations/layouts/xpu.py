"""The folder of intel/torch-xpu-ops: a file for each suite and mode, a column for each dtype."""

from pathlib import Path

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES
from pytest_inductor_accuracy.core.suites import SUITES
from pytest_inductor_accuracy.expectations.sheet import Place
from pytest_inductor_accuracy.expectations.table import Table

# Newer checkouts have a subfolder for each GPU driver. The default is rolling/; to use lts/, pass
# that subfolder as the expected folder.
_SUBFOLDERS = (".", "rolling")


def holds(folder: Path) -> bool:
    for subfolder in _SUBFOLDERS:
        for path in sorted((folder / subfolder).glob("inductor_*.csv"))[:1]:
            columns = Table.read(path, lambda columns: "name" in columns).columns
            if set(columns) & set(AXES["dtype"]):
                return True
    return False


def locate(folder: Path, cell: Cell) -> Place | None:
    config = cell.config
    if config.device != "xpu" or not config.uses_inductor or config.bitwise:
        return None
    suite = SUITES[cell.suite].upstream_name or cell.suite
    paths = [folder / sub / f"inductor_{suite}_{config.mode}.csv" for sub in _SUBFOLDERS]
    new = paths[-1] if paths[-1].parent.is_dir() else paths[0]
    path = next((path for path in paths if path.exists()), new)
    return Place(path, config.dtype, counts_apply=False, own_layout=False)
