"""PyTorch's ci_expected_accuracy/: a file for each job, named by words in varying order."""

import re
from pathlib import Path

from ...core.cell import Cell
from ...core.configuration import AXES
from ...core.suites import SUITES
from ..sheet import Place

_WORD = re.compile(
    "(max_autotune|aot_inductor|aot_eager|dynamo_eager|inductor|dynamic|cpu|amp|freezing"
    f"|{'|'.join(SUITES)}|inference|training)(?:_|$)"
)
_BACKENDS = {"inductor": "inductor", "aot_eager": "aot_eager", "eager": "dynamo_eager"}


def holds(folder: Path) -> bool:
    return any(map(names, folder.glob("*.csv")))


def names(path: Path) -> bool:
    """Whether this layout has a file of that name."""
    words = _words(path)
    return path.suffix == ".csv" and bool(words & set(SUITES) and words & set(AXES["mode"]))


def locate(folder: Path, cell: Cell, rocm: bool) -> Place | None:
    """Returns None if PyTorch's naming scheme has no file name for the cell's configuration."""
    possible = _possible_names(cell)
    if not possible:
        return None
    if rocm and cell.config.device == "cuda" and (folder / "rocm").is_dir():
        folder /= "rocm"
    files = {_words(path): path for path in sorted(folder.glob("*.csv"))}
    existing = (files[frozenset(name)] for name in possible if frozenset(name) in files)
    path = next(existing, folder / f"{'_'.join(possible[0])}.csv")
    same_counts = cell.config.protocol == "upstream" and cell.config.scale == "full"
    return Place(path, counts_apply=same_counts, own_layout=False)


def _possible_names(cell: Cell) -> list[list[str]]:
    config = cell.config
    if config.export or config.bitwise or config.emulate:
        return []
    backend = "aot_inductor" if config.wrapper == "aoti" else _BACKENDS.get(config.backend)
    # Whether the file name has "amp" in it. PyTorch leaves it out where AMP is the job's default.
    says_amp = {
        ("cpu", config.mode, "float32"): [False],
        ("cpu", config.mode, "amp_bf16"): [True],
        ("cuda", "inference", "bfloat16"): [False],
        ("cuda", "inference", "amp_fp16"): [True],
        ("cuda", "training", "amp_fp16"): [False, True],
    }.get((config.device, config.mode, config.dtype), [])
    return [
        [
            *["dynamic"] * (config.shape == "dynamic"),
            *["cpu"] * (config.device == "cpu"),
            *["max_autotune"] * config.max_autotune,
            backend,
            *["amp"] * amp,
            *["freezing"] * config.freezing,
            cell.suite,
            config.mode,
        ]
        for amp in says_amp
        if backend
    ]


def _words(path: Path) -> frozenset[str]:
    """The words of a file name, or an empty set if any part of the name is unknown."""
    return frozenset() if _WORD.sub("", path.stem) else frozenset(_WORD.findall(path.stem))
