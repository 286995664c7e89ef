"""Builds the models of transformers from their configs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import catalog
from ..core.boundary import hands_over
from ..core.configuration import Configuration
from ..core.errors import CannotRunHere
from ..core.job import Job
from ..core.workload import Loaded, Workload
from ..tensors.calls import invoke
from . import decoding
from .loaders import require
from .preparation.batches import batch_sizes
from .preparation.transformer_inputs import make_decoding_inputs, make_inputs
from .preparation.weights import NEGLIGIBLE_DROPOUT, give_signal, silence_dropout

_SMALL_LENGTH = 64
_SMALL_DEPTH = 2
_SMALL_VOCABULARY = 2053
_CALIBRATION_BATCH = 4
_CALIBRATION_LENGTH = 32
# A classifier's default of two logits is too few to measure rounding error on: by chance, both may
# be near zero, or have no rounding error at all.
_FEWEST_CLASSES = 64
_DECODING_STEPS = 4
# An earlier Inductor may reorder two draws, and so give them other masks than eager has.
_KEEPS_DRAWS_IN_ORDER = "2.14"
# A model that decodes from memories keeps this many, so that their size stays the same.
_MEMORIES = 16
_DEPTH_FIELDS = (
    *("num_hidden_layers", "num_layers", "num_decoder_layers"),
    *("encoder_layers", "decoder_layers", "n_layer", "n_layers"),
)


def load(job: Job) -> Loaded:
    workload = build(catalog.recipe("huggingface", job.cell.model), job.cell.config)
    return Loaded(workload, "transformers", read_only_weights=True)


def known_names() -> list[str]:
    require("transformers")
    import transformers

    return [
        name
        for name in transformers.__all__
        if name[0].isupper()
        and ("For" in name or "Model" in name)
        and not name.startswith("Auto")
        and not name.endswith(("PreTrainedModel", "Config", "Processor", "Output"))
    ]


def build(recipe: catalog.Recipe, config: Configuration) -> Workload:
    model = _pretrained(recipe, config) if config.pretrained else _from_config(recipe, config)
    length = recipe.length
    if config.scale == "small" and not recipe.fixed_length:
        length = min(length, _SMALL_LENGTH)
    first, second = batch_sizes(config, recipe.batch)
    labels = recipe.labels or config.training
    if config.protocol == "upstream":
        return Workload(model, make_inputs(model, first, length, labels), loss=_first_output)
    if not _really_drops(config):
        silence_dropout(model)
    if not config.pretrained:
        calibration_length = length if recipe.fixed_length else _CALIBRATION_LENGTH
        give_signal(model, make_inputs(model, _CALIBRATION_BATCH, calibration_length, labels))
    if config.kv_cache:
        return _decoding_workload(model, recipe, config, length)
    dynamic, lengths = config.shape == "dynamic", (length, length)
    if dynamic and not recipe.fixed_length:
        # Shorten the sequences if the batch grew, to keep about as many tokens as a static cell
        # has.
        shorter = length * (config.batch_size or recipe.batch) // first
        lengths = (shorter, (shorter * 2 // 3) | 1)
    inputs, later = (
        make_inputs(model, batch, tokens, labels, padded=dynamic)
        for batch, tokens in zip((first, second), lengths, strict=True)
    )
    return Workload(model, inputs, [later])


def _decoding_workload(
    model: Any, recipe: catalog.Recipe, config: Configuration, length: int
) -> Workload:
    """A dynamic cell also has a shorter prompt. Like a server, it keeps the cache's size."""
    if not model.can_generate():
        raise CannotRunHere(f"{type(model).__name__} does not decode")
    batch = config.batch_size or recipe.batch
    first = make_decoding_inputs(model, batch, length, _DECODING_STEPS)
    prompt = first["prompt"]
    first["capacity"] = prompt.shape[1] + _DECODING_STEPS
    shorter = first | {"prompt": prompt[:, : (prompt.shape[1] * 2 // 3) | 1].clone()}
    later = [shorter] if config.shape == "dynamic" else []
    program = decoding.decode_from_memories if hasattr(model.config, "mem_len") else decoding.decode
    return Workload(model, first, later, program=program)


@hands_over
def model_class(name: str) -> Any:
    require("transformers")
    import transformers

    if name not in transformers.__all__:
        raise CannotRunHere(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def make_config(recipe: catalog.Recipe, small: bool = False) -> Any:
    cls = model_class(recipe.architecture)
    settings = _merged(recipe.config, recipe.small if small else {})
    config = invoke(cls.config_class, copy.deepcopy(settings))
    if small:
        for part in _parts(config):
            _shrink(part)
    return config


def _from_config(recipe: catalog.Recipe, cell: Configuration) -> Any:
    config = make_config(recipe, small=cell.scale == "small")
    _set_cache(config, cell)
    # Most layers read their dropout rate when they are built, so lower the rates first. The
    # upstream protocol lowers them only afterwards, as the upstream harness does.
    if cell.protocol == "strict":
        _limit_dropout(config, cell)
    if recipe.architecture.endswith("Classification"):
        if cell.protocol == "strict":
            config.num_labels = max(config.num_labels, _FEWEST_CLASSES)
        if getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = 0  # Decoders classify at the last token ahead of the padding.
    model = invoke(model_class(recipe.architecture), (config,))
    _limit_dropout(model.config, cell)
    return model


@hands_over
def _pretrained(recipe: catalog.Recipe, cell: Configuration) -> Any:
    require("transformers")
    import transformers

    name = recipe.architecture
    if recipe.checkpoint is None and name in transformers.__all__:
        raise CannotRunHere(
            f"no checkpoint is listed for {name}: give --model a hub id or a folder"
        )
    config = transformers.AutoConfig.from_pretrained(recipe.checkpoint or name)
    if recipe.checkpoint is None:
        name = (config.architectures or ["AutoModel"])[0]
    _set_cache(config, cell)
    _limit_dropout(config, cell)
    checkpoint = recipe.checkpoint or recipe.architecture
    return model_class(name).from_pretrained(checkpoint, config=config, dtype=torch.float32)


def _really_drops(cell: Configuration) -> bool:
    """Whether dropout keeps the model's own rates.

    On an accelerator, that could cost the fp64 reference. It must read fused attention's mask from
    the operator, and if it moves to the CPU it draws from another generator.
    """
    on_the_host = not cell.compiles_for_accelerator
    keeps_order = torch.__version__ >= _KEEPS_DRAWS_IN_ORDER
    return cell.protocol == "strict" and cell.training and on_the_host and keeps_order


def _limit_dropout(config: Any, cell: Configuration) -> None:
    for part in _parts(config):
        for name, value in vars(part).items():
            if "drop" in name and isinstance(value, float) and value:
                if "layerdrop" in name or "path" in name:
                    setattr(part, name, 0.0)  # A layer that is dropped would go unchecked.
                elif not _really_drops(cell):
                    setattr(part, name, NEGLIGIBLE_DROPOUT)


def _set_cache(config: Any, cell: Configuration) -> None:
    """Turn off the key-value cache, as the upstream harness does. Decoding asks for it by itself.

    Call this before building the model, because some models copy their config.
    """
    for part in _parts(config):
        if getattr(part, "use_cache", False):
            part.use_cache = False
    # The causal classes of BERT's family attend in both directions, unless they are told otherwise.
    if cell.kv_cache and hasattr(config, "is_decoder") and not config.is_encoder_decoder:
        config.is_decoder = True
    if cell.kv_cache and hasattr(config, "mem_len"):
        config.mem_len = _MEMORIES


def _shrink(config: Any) -> None:
    fields = vars(config)
    kinds = list(dict.fromkeys(fields.get("layer_types") or ()))
    depth = max(_SMALL_DEPTH, len(kinds))
    for name in _DEPTH_FIELDS:
        if isinstance(fields.get(name), int) and fields[name] > depth:
            setattr(config, name, depth)
    if kinds:
        config.layer_types = (kinds * depth)[: config.num_hidden_layers]
    if (fields.get("vocab_size") or 0) > _SMALL_VOCABULARY:
        config.vocab_size = _SMALL_VOCABULARY
        for name, value in fields.items():
            if name.endswith("_token_id") and isinstance(value, int):
                setattr(config, name, value % _SMALL_VOCABULARY)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _parts(part)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {
        name: _merged(base.get(name, {}), value)
        for name, value in changes.items()
        if isinstance(value, Mapping)
    }
    return {**base, **changes, **nested}


@hands_over
def _first_output(outputs: Any) -> Any:
    """The first output is the loss if the model was given labels. Otherwise its mean is used."""
    return outputs[0] if outputs[0].ndim == 0 else outputs[0].mean()
