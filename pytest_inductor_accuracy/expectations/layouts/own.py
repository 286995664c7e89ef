"""Our layout: <suite>/<last part of the id>.csv."""

from pathlib import Path, PurePosixPath

from ...core.cell import Cell
from ...core.configuration import Configuration
from ...core.errors import InputError
from ...core.suites import SUITES
from ..sheet import Place


def locate(folder: Path, cell: Cell) -> Place:
    return Place(suite_folder(folder, cell.suite) / f"{cell.config.name}.csv")


def names(path: Path) -> bool:
    """Whether this layout has a file of that name."""
    try:
        return path.name == f"{Configuration.parse(path.stem).name}.csv"
    except InputError:
        return False


def is_misplaced(folder: Path, path: Path) -> bool:
    """Whether it is a built-in suite's file that lies too deep, or under the suite's other name."""
    suite = (s.name for s in SUITES.values() if path.parent.name in (s.name, s.upstream_name))
    return any(path.parent != folder / name for name in suite)


def suite_folder(folder: Path, suite: str) -> Path:
    # Drop ".." and "/", so that a test file outside pytest's rootdir still maps into `folder`.
    steps = [step for step in PurePosixPath(suite.removesuffix(".py")).parts if step.strip("./")]
    return folder.joinpath(*steps)
