"""How much host memory a cell will need, from sizes measured by benchmarks/model_sizes.py."""

import csv
import functools
from pathlib import Path

from pytest_inductor_accuracy.matrix import Cell
from pytest_inductor_accuracy.suites import catalog

SIZES_FILE = Path(catalog.__file__).with_name("sizes.csv")

_MIB = 1 << 20
_TORCH_AND_COMPILERS = 1200
_UNKNOWN_MODEL = 800


def estimate_memory(cell: Cell) -> int:
    config = cell.config
    sizes = _sizes().get((cell.suite, cell.model))
    if sizes is None or (config.scale == "small" and not config.pretrained):
        return (_TORCH_AND_COMPILERS + _UNKNOWN_MODEL * (2 if config.training else 1)) * _MIB
    usual_batch = catalog.recipe(cell.suite, cell.model).batch
    batches = (config.batch_size or usual_batch) / usual_batch
    # Multiples of float32 sizes. Two calls are kept of eager and of the twice as wide reference.
    if config.training:
        copies, activations = 11.0, 2 * sizes["saved_for_backward"]
    else:
        copies, activations = 1.0, 8 * sizes["largest_activation"]
        copies += 2 * (config.protocol == "upstream") + config.dtype.startswith("amp") / 2
        copies += config.freezing + 2 * (config.wrapper == "aoti")
    if config.device != "cpu":
        activations = 0
    needed = copies * sizes["weights"] + 2 * sizes["largest_weight"]
    needed += batches * (activations + 8 * sizes["outputs"])
    return int((_TORCH_AND_COMPILERS + needed) * _MIB)


@functools.cache
def _sizes() -> dict[tuple[str, str], dict[str, int]]:
    with SIZES_FILE.open(newline="", encoding="utf-8") as file:
        return {
            (row.pop("suite"), row.pop("model")): {name: int(mib) for name, mib in row.items()}
            for row in csv.DictReader(file)
        }
