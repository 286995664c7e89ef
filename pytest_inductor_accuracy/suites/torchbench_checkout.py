"""Loads a model through a real TorchBench, github.com/pytorch/benchmark."""

import contextlib
import dataclasses
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast
from unittest import mock

import torch

from ..catalog import Recipe, is_importable
from ..core.boundary import hands_over
from ..core.device_types import device_type
from ..core.errors import BrokenEnvironment, CannotRunHere
from ..core.job import Job
from ..core.suites import SUITES, Checkout
from ..core.workload import Loaded, Workload
from ..tensors.copies.copier import Copier
from . import huggingface
from .preparation.pruning import prune_repeats
from .preparation.weights import give_signal, silence_dropout

log = logging.getLogger(__name__)

_CHECKOUT = cast(Checkout, SUITES["torchbench"].checkout)
_SMALL_BATCH = 2


def is_here(folder: str | None) -> bool:
    if folder is not None and folder not in sys.path:
        sys.path.insert(0, folder)
    return is_importable(_CHECKOUT)


def load(job: Job, recipe: Recipe) -> Loaded:
    config = job.cell.config
    small = config.scale == "small"
    batch = config.batch_size or (min(recipe.batch, _SMALL_BATCH) if small else recipe.batch)
    # On an accelerator, TorchBench would otherwise cast some models to half precision.
    precision = ["--precision", "fp32"] if device_type(config.device).is_accelerator else []
    notes = []
    with contextlib.nullcontext() if config.pretrained else _without_downloads(recipe, small):
        cls = _model_class(job.cell.model)
        fixed = recipe.fixed_batch or not getattr(cls, "ALLOW_CUSTOMIZE_BSIZE", True)
        if fixed and config.batch_size:
            raise CannotRunHere(f"TorchBench fixes the batch size of {job.cell.model}")
        model, inputs = _build(
            cls,
            test="train" if config.training else "eval",
            device=config.device,
            batch_size=None if fixed else batch,
            extra_args=precision,
        )
    if not isinstance(inputs, tuple | list | Mapping):
        inputs = (inputs,)
    if isinstance(model, torch.nn.Module) and not config.pretrained:
        if small:
            prune_repeats(model, Copier().copy(inputs))
        if config.protocol == "strict":
            silence_dropout(model)
            try:
                give_signal(model, Copier().copy(inputs))
            except Exception:  # The eager run will show whether the model is broken.
                log.warning("calibration failed", exc_info=True)
                notes.append("the weights were not calibrated: the model does not run in eval mode")
    return Loaded(Workload(model, inputs), "torchbenchmark", notes=notes)


@hands_over
def _build(cls: Any, **arguments: Any) -> Any:
    try:
        benchmark = cls(**arguments)
    except NotImplementedError as refusal:
        raise CannotRunHere(f"TorchBench does not run it here: {refusal}") from refusal
    return benchmark.get_module()


@hands_over
def _model_class(name: str) -> Any:
    for group in ("models", "canary_models"):
        module = f"{_CHECKOUT.package}.{group}.{name}"
        if importlib.util.find_spec(module) is not None:
            cls = importlib.import_module(module).Model
            if not hasattr(cls, "name"):
                cls.name = name
            return cls
    raise CannotRunHere(f"this TorchBench has no {name}")


@contextlib.contextmanager
def _without_downloads(recipe: Recipe, small: bool) -> Iterator[None]:
    """Patch the model libraries to keep random weights instead of downloading pretrained ones."""

    def refuse(url: str, *args: Any, **kwargs: Any) -> None:
        raise BrokenEnvironment(f"the model needs {url}; pass --pretrained to download it")

    @hands_over
    def from_config(cls: Any, /, name: str, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        return cls(config or cls.config_class.from_pretrained(name))

    replacements: dict[str, Any] = {
        "torch.hub.download_url_to_file": refuse,
        "torchvision.models.WeightsEnum.verify": lambda weights: None,
        "timm.models._builder.load_pretrained": lambda *args, **kwargs: None,
        "transformers.PreTrainedModel.from_pretrained": classmethod(from_config),
    }
    if recipe.library == "transformers":
        # Leave out the recipe's `small` settings: they fit our inputs, but TorchBench makes its
        # own.
        plain = dataclasses.replace(recipe, small={})
        replacements["transformers.AutoConfig.from_pretrained"] = lambda *args, **kwargs: (
            huggingface.make_config(plain, small)
        )
    with contextlib.ExitStack() as patches:
        for target, replacement in replacements.items():
            if importlib.util.find_spec(target.partition(".")[0]) is not None:
                patches.enter_context(mock.patch(target, replacement))
        yield
