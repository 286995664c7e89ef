"""Turns an image model into a workload."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ...catalog import Recipe
from ...compiler.internals import harness_function
from ...core.configuration import Configuration
from ...core.workload import Workload
from .batches import batch_sizes
from .pruning import prune_repeats
from .weights import give_signal, silence_dropout

SMALL_SIDE = 96
_SMALL_BATCH = 4
_CALIBRATION_BATCH = 4


def image_workload(
    model: torch.nn.Module,
    size: tuple[int, ...],
    recipe: Recipe,
    config: Configuration,
    upstream_images: Callable[[tuple[int, ...]], torch.Tensor] = torch.randn,
) -> Workload:
    small = config.scale == "small"
    if small and not config.pretrained:
        prune_repeats(model, (torch.zeros(1, *size),))
    batches = batch_sizes(config, min(recipe.batch, _SMALL_BATCH) if small else recipe.batch)
    if config.protocol == "upstream":
        return Workload(model, (upstream_images((batches[0], *size)),), loss=_mean_of_first())
    silence_dropout(model)
    if not config.pretrained:
        give_signal(model, (varied_images(_CALIBRATION_BATCH, size),))
    first, second = ((varied_images(batch, size),) for batch in batches)
    return Workload(model, first, [second])


def varied_images(batch: int, size: tuple[int, ...]) -> torch.Tensor:
    """Random images with noise at several scales.

    Pooling averages white noise away, so with that alone every image would give the same features.
    """
    images = torch.randn(batch, *size)
    for cells in (2, 8, 32):
        images += functional.interpolate(torch.randn(batch, size[0], cells, cells), size[1:])
    return images / 2


def _mean_of_first() -> Callable[[Any], Any]:
    reduce = harness_function("reduce_to_scalar_loss")
    return lambda outputs: reduce(outputs[0] if isinstance(outputs, tuple) else outputs)
