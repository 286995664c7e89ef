"""The folder of intel/torch-xpu-ops: a file for each suite and mode, a column for each dtype."""

from pathlib import Path

from ...core.cell import Cell
from ...core.configuration import AXES
from ...core.suites import SUITES
from ..sheet import Place
from ..table import Table

# Newer checkouts have a subfolder for each GPU driver. The default is rolling/; to use lts/, pass
# that subfolder as the expected folder.
_SUBFOLDERS = (".", "rolling")


def holds(folder: Path) -> bool:
    for path in sorted(p for sub in _SUBFOLDERS for p in (folder / sub).glob("*") if names(p))[:1]:
        columns = Table.read(path, lambda columns: "name" in columns).columns
        return bool(set(columns) & set(AXES["dtype"]))
    return False


def names(path: Path) -> bool:
    """Whether this layout has a file of that name."""
    return any(path.name in _file_names(suite, mode) for suite in SUITES for mode in AXES["mode"])


def _file_names(suite: str, mode: str) -> list[str]:
    """Older checkouts have "timm" in the name, where newer ones have "timm_models"."""
    spellings = dict.fromkeys([SUITES[suite].upstream_name or suite, suite])
    return [f"inductor_{spelling}_{mode}.csv" for spelling in spellings]


def locate(folder: Path, cell: Cell) -> Place | None:
    config = cell.config
    if config.device != "xpu" or not config.uses_inductor or config.bitwise:
        return None
    known = _file_names(cell.suite, config.mode)
    paths = (folder / sub / name for sub in _SUBFOLDERS for name in known)
    newer = folder / _SUBFOLDERS[-1]
    new = (newer if newer.is_dir() else folder) / known[0]
    path = next((path for path in paths if path.exists()), new)
    return Place(path, config.dtype, counts_apply=False, own_layout=False)
