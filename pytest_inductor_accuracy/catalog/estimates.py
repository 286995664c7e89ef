"""Estimates the memory and the time that a cell needs.

The estimates start from sizes.csv, which benchmarks/model_sizes.py writes. Sizes are in MiB.
"""

import csv
import dataclasses
import functools
from pathlib import Path

from .. import catalog
from ..core.cell import Cell
from ..core.configuration import Configuration
from ..core.device_types import HOST, device_type
from ..core.upstream_rules import LARGEST_COPIED_TO_FP64

SIZES_FILE = Path(__file__).with_name("sizes.csv")

_MIB = 1 << 20
_TORCH_AND_COMPILERS = 1200
_UNKNOWN_MODEL = 800
_UNKNOWN_MODEL_TRAINING_FACTOR = 2
# On a GPU, the allocator's fragments and the libraries' workspaces come on top of the tensors.
_CARD_OVERHEAD_FACTOR = 2

# Memory for weights, in copies of the float32 weights.
_COPIES_IN_TRAINING = 11.0
# Each run keeps the weights and gradients of every step, and has the optimizer's state.
_COPIES_WITH_OPTIMIZER = 38.0
_COPIES_FOR_FP64 = 2
_COPIES_FOR_AOTI = 2
_COPIES_OF_LARGEST_WEIGHT = 2

# Memory for a batch, as multiples of its float32 sizes. The outputs of two calls are kept, both
# from eager and from the fp64 reference, whose values are twice as large.
_COPIES_OF_OUTPUTS = 8
_COPIES_OF_SAVED_TENSORS = 2
_COPIES_OF_LARGEST_ACTIVATION = 8

_UNKNOWN_WORK = {"weights": 50, "operators": 200, "distinct_operators": 30, "gigaflops": 10}
_BASE_COMPILE_SECONDS = 4
_BASE_RUN_SECONDS = 2.0
_SECONDS_PER_DISTINCT_OPERATOR = 0.15
_SECONDS_PER_OPERATOR = 0.04
# A C++ wrapper, AOTInductor's too, has a few statements for each operator.
_BASE_WRAPPER_SECONDS = 4
_WRAPPER_SECONDS_PER_OPERATOR = 0.04
_SECONDS_PER_GIGAFLOP = 0.15
_MIB_OF_WEIGHTS_PER_SECOND = 150
_DYNAMIC_SLOWDOWN = 1.5
_MAX_AUTOTUNE_SLOWDOWN = 3
_ACCELERATOR_SPEEDUP = 10
_CPU_HALF_PRECISION_SLOWDOWN = 3
_TRAINING_SLOWDOWN = 3
_OPERATOR_SECONDS = 4
_OPERATOR_TRAINING_SLOWDOWN = 1.5
_PROGRAM_SLOWDOWN = 2
_EXPLORING_SLOWDOWN = 3.5
_BITWISE_COMPILATIONS = {"rerun": 2, "warm": 1, "batch": 3, "eager": 1}


def estimate_memory(cell: Cell) -> int:
    config = cell.config
    sizes = _sizes().get((cell.suite, cell.model))
    needed: float = _UNKNOWN_MODEL * (_UNKNOWN_MODEL_TRAINING_FACTOR if config.training else 1)
    if sizes and config.scale == "small" and not config.pretrained:
        # At small scale the inputs are negligible, but the weights may not be: only repeated blocks
        # are dropped.
        needed = max(
            needed, _for_weights(config, sizes["small_weights"], sizes["small_largest_weight"])
        )
    elif sizes:
        needed = _for_weights(config, sizes["weights"], sizes["largest_weight"])
        needed += _batches(cell) * _for_a_batch(config, sizes)
    return int((_TORCH_AND_COMPILERS + needed) * _MIB)


def estimate_card_memory(cell: Cell) -> int:
    """A guess from the CPU's figure, where torch's own memory stands in for the GPU context."""
    on_host = dataclasses.replace(cell, config=dataclasses.replace(cell.config, device=HOST.name))
    return _CARD_OVERHEAD_FACTOR * estimate_memory(on_host)


def _for_weights(config: Configuration, weights: int, largest: int) -> float:
    copies = _COPIES_WITH_OPTIMIZER if config.optimizer else _COPIES_IN_TRAINING
    if not config.training:
        copies = 1 + _COPIES_FOR_FP64 * (
            config.protocol == "upstream" and weights * _MIB <= LARGEST_COPIED_TO_FP64
        )
        copies += config.dtype.startswith("amp") / 2  # Autocast's copy is half the size.
        copies += config.freezing + _COPIES_FOR_AOTI * (config.wrapper == "aoti")
    return copies * weights + _COPIES_OF_LARGEST_WEIGHT * largest


def _for_a_batch(config: Configuration, sizes: dict[str, int]) -> int:
    outputs = _COPIES_OF_OUTPUTS * sizes["outputs"]
    if device_type(config.device).is_accelerator:
        return outputs
    if config.training:
        return outputs + _COPIES_OF_SAVED_TENSORS * sizes["saved_for_backward"]
    return outputs + _COPIES_OF_LARGEST_ACTIVATION * sizes["largest_activation"]


def estimate_seconds(cell: Cell) -> int:
    """The time on one AVX2 core, with empty caches.

    It must not depend on this machine, because every shard has to compute the same split from it.
    """
    config = cell.config
    sizes = _sizes().get((cell.suite, cell.model)) or _UNKNOWN_WORK
    compiling = _BASE_COMPILE_SECONDS + _SECONDS_PER_DISTINCT_OPERATOR * sizes["distinct_operators"]
    running = _BASE_RUN_SECONDS
    if cell.has_samples:
        compiling, running = _OPERATOR_SECONDS, 0
    elif config.scale == "full":
        compiling += _SECONDS_PER_OPERATOR * sizes["operators"]
        running += (
            _SECONDS_PER_GIGAFLOP * sizes["gigaflops"] * _batches(cell)
            + sizes["weights"] / _MIB_OF_WEIGHTS_PER_SECOND
        )
    if config.wrapper != "default":
        operators = sizes["operators"] if config.scale == "full" and not cell.has_samples else 0
        compiling += _BASE_WRAPPER_SECONDS + _WRAPPER_SECONDS_PER_OPERATOR * operators
    compiling *= (_DYNAMIC_SLOWDOWN if config.shape == "dynamic" else 1) * (
        _MAX_AUTOTUNE_SLOWDOWN if config.max_autotune else 1
    )
    if device_type(config.device).is_accelerator:
        running /= _ACCELERATOR_SPEEDUP
    elif config.dtype != "float32":
        running *= _CPU_HALF_PRECISION_SLOWDOWN
    slowdown = _OPERATOR_TRAINING_SLOWDOWN if cell.has_samples else _TRAINING_SLOWDOWN
    seconds = (compiling + running) * (slowdown if config.training else 1)
    seconds *= _PROGRAM_SLOWDOWN if config.optimizer or config.kv_cache else 1
    seconds *= 1 + sum(_BITWISE_COMPILATIONS[kind] for kind in config.bitwise)
    return round(seconds * (_EXPLORING_SLOWDOWN if config.explore else 1))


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
