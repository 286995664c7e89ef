"""Builds TorchBench's models: through TorchBench itself if it is here, or else from recipes."""

import dataclasses

from .. import catalog
from ..core.configuration import Configuration
from ..core.errors import CannotRunHere
from ..core.job import Job
from ..core.workload import Loaded, Workload
from ..tensors.calls import invoke
from . import huggingface, timm, torchbench_checkout
from .loaders import require
from .preparation.images import SMALL_SIDE, image_workload

_IMAGENET_SIDE = 224


def load(job: Job) -> Loaded:
    cell = job.cell
    recipe = catalog.recipe("torchbench", cell.model)
    # TorchBench's own models make single calls, and so cannot decode.
    if not cell.config.kv_cache and torchbench_checkout.is_here(job.checkout):
        return torchbench_checkout.load(job, recipe)
    workload = _from_recipe(cell.model, recipe, cell.config)
    return Loaded(workload, f"recipe ({recipe.library})", read_only_weights=True)


def known_names() -> list[str]:
    return []


def _from_recipe(name: str, recipe: catalog.Recipe, config: Configuration) -> Workload:
    if recipe.library == "transformers":
        workload = huggingface.build(recipe, config)
    elif recipe.library == "timm":
        workload = timm.build(recipe, config, test_size=False)
    elif recipe.library == "torchvision":
        require("torchvision")
        import torchvision

        weights = "DEFAULT" if config.pretrained else None
        model = invoke(
            torchvision.models.get_model, {"name": recipe.architecture, "weights": weights}
        )
        side = SMALL_SIDE if config.scale == "small" else _IMAGENET_SIDE
        workload = image_workload(model, (3, side, side), recipe, config)
    else:
        raise CannotRunHere(
            f"{name} needs TorchBench: clone github.com/pytorch/benchmark, run "
            f"`python install.py {name}` there, and pass --torchbench-dir"
        )
    # Drop the library's loss, because TorchBench's models take gradients of all their outputs.
    return dataclasses.replace(workload, loss=None)
