"""The host memory and time that a cell needs, from the sizes of benchmarks/model_sizes.py."""

import csv
import functools
from pathlib import Path

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.devices import device_type

SIZES_FILE = Path(__file__).with_name("sizes.csv")

_MIB = 1 << 20
_TORCH_AND_COMPILERS = 1200
_UNKNOWN_MODEL = 800
_UNKNOWN_WORK = {"weights": 50, "operators": 200, "distinct_operators": 30, "gigaflops": 10}
_SECONDS_PER_DISTINCT_OPERATOR = 0.6
_SECONDS_PER_OPERATOR = 0.05
_SECONDS_PER_GIGAFLOP = 0.15


def estimate_memory(cell: Cell) -> int:
    config = cell.config
    sizes = _sizes().get((cell.suite, cell.model))
    needed: float = _UNKNOWN_MODEL * (2 if config.training else 1)
    if sizes and config.scale == "small" and not config.pretrained:
        # Small inputs cost little, but a block that is not repeated keeps all its weights.
        needed = max(
            needed, _for_weights(config, sizes["small_weights"], sizes["small_largest_weight"])
        )
    elif sizes:
        needed = _for_weights(config, sizes["weights"], sizes["largest_weight"])
        needed += _batches(cell) * _for_a_batch(config, sizes)
    return int((_TORCH_AND_COMPILERS + needed) * _MIB)


def _for_weights(config: Configuration, weights: int, largest: int) -> float:
    copies = 11.0
    if not config.training:
        copies = 1 + 2 * (config.protocol == "upstream" and weights <= 1024)
        copies += config.dtype.startswith("amp") / 2
        copies += config.freezing + 2 * (config.wrapper == "aoti")
    return copies * weights + 2 * largest


def _for_a_batch(config: Configuration, sizes: dict[str, int]) -> int:
    # Multiples of float32 sizes. Two calls are kept of eager and of the twice as wide reference.
    outputs = 8 * sizes["outputs"]
    if device_type(config.device).is_accelerator:
        return outputs
    if config.training:
        return outputs + 2 * sizes["saved_for_backward"]
    return outputs + 8 * sizes["largest_activation"]


def estimate_seconds(cell: Cell) -> int:
    """On one AVX2 core, with empty caches. Shards rest on it, so it asks nothing of the machine."""
    config = cell.config
    sizes = _sizes().get((cell.suite, cell.model)) or _UNKNOWN_WORK
    compiling = 5 + _SECONDS_PER_DISTINCT_OPERATOR * sizes["distinct_operators"]
    running = 2.0
    if config.scale == "full":
        compiling += _SECONDS_PER_OPERATOR * sizes["operators"]
        running += (
            _SECONDS_PER_GIGAFLOP * sizes["gigaflops"] * _batches(cell) + sizes["weights"] / 150
        )
    compiling *= (1.5 if config.shape == "dynamic" else 1) * (3 if config.max_autotune else 1)
    if device_type(config.device).is_accelerator:
        running /= 10
    elif config.dtype != "float32":
        running *= 3
    return round((compiling + running) * (3 if config.training else 1))


def _batches(cell: Cell) -> float:
    """The cell's batch, as a multiple of the one that was measured."""
    if cell.config.batch_size is None or not cell.built_in:
        return 1
    return cell.config.batch_size / catalog.recipe(cell.suite, cell.model).batch


@functools.cache
def _sizes() -> dict[tuple[str, str], dict[str, int]]:
    with SIZES_FILE.open(newline="", encoding="utf-8") as file:
        return {
            (row.pop("suite"), row.pop("model")): {name: int(mib) for name, mib in row.items()}
            for row in csv.DictReader(file)
        }
