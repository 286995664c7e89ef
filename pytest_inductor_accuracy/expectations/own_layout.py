"""Our layout: <suite>/<last part of the id>.csv."""

from pathlib import Path, PurePosixPath

from pytest_inductor_accuracy.expectations.sheet import Place
from pytest_inductor_accuracy.matrix import Cell


def locate(folder: Path, cell: Cell) -> Place:
    # A test file outside pytest's rootdir must not lead out of the folder.
    steps = [
        step for step in PurePosixPath(cell.suite.removesuffix(".py")).parts if step.strip("./")
    ]
    return Place(folder.joinpath(*steps, f"{cell.config.name}.csv"))
