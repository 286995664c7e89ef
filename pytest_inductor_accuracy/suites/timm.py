"""Builds timm's models."""

import warnings
from pathlib import Path
from typing import Any

import torch

from .. import catalog
from ..core.configuration import Configuration
from ..core.errors import CannotRunHere
from ..core.job import Job
from ..core.workload import Loaded, Workload
from ..tensors.calls import invoke_with
from .loaders import require
from .preparation.images import SMALL_SIDE, image_workload


def load(job: Job) -> Loaded:
    workload = build(catalog.recipe("timm", job.cell.model), job.cell.config)
    return Loaded(workload, "timm", read_only_weights=True)


def known_names() -> list[str]:
    require("timm")
    import timm

    tagged = timm.list_models(include_tags=True)
    return [*timm.list_models(), *tagged, *timm.models.get_deprecated_models()]


def build(recipe: catalog.Recipe, config: Configuration, test_size: bool = True) -> Workload:
    require("timm")
    import timm

    name = recipe.architecture
    if config.pretrained and not timm.is_model(name):
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    elif not timm.is_model(name):
        raise CannotRunHere(f"timm {timm.__version__} has no {name}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mapping deprecated model name")
        renamed = timm.models.get_deprecated_models().get(name) or name
        if config.pretrained and ":" not in name and not timm.is_model_pretrained(renamed):
            raise CannotRunHere(f"timm has no pretrained weights for {name}")
        model = invoke_with(timm.create_model, (name,), {"pretrained": config.pretrained})
    data = timm.data.resolve_data_config(
        {}, model=model, use_test_size=test_size and not config.training
    )
    size = tuple(data["input_size"])
    if config.scale == "small":
        size = _small_size(size, model.pretrained_cfg)
    return image_workload(model, size, recipe, config, _standardised_bytes)


def _small_size(size: tuple[int, ...], card: dict[str, Any]) -> tuple[int, ...]:
    if card.get("fixed_input_size"):
        return size
    smallest = tuple(card.get("min_input_size") or (size[0], SMALL_SIDE, SMALL_SIDE))
    return min(size, smallest)


def _standardised_bytes(shape: tuple[int, ...]) -> torch.Tensor:
    images = torch.randint(256, shape).float()
    return (images - images.mean()) / images.std()
