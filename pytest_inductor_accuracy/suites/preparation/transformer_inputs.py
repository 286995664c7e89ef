"""Random inputs for any class of transformers, chosen by its main input and its task."""

import inspect
from typing import Any

import torch

from ...catalog import GENERATING_TASKS
from ...core.errors import CannotRunHere
from .images import varied_images

_CHOICES = 3
_TOKEN_TASKS = ("MaskedLM", *GENERATING_TASKS)
_IGNORED_LABEL = -100
_SAMPLES_PER_TOKEN = 125


def make_inputs(
    model: Any, batch: int, length: int, labels: bool, padded: bool = False
) -> dict[str, torch.Tensor]:
    """With `padded`, an attention mask marks the end of the last sequence as padding."""
    config, task = model.config, type(model).__name__
    text = config.get_text_config()
    accepted = inspect.signature(model.forward).parameters
    length = min(length, _longest(text))
    inputs = _main_input(model, batch, length)
    if padded and "input_ids" in inputs and "attention_mask" in accepted:
        mask = inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        mask[-1, ..., length - _padding(text, length) :] = 0
    if (
        config.is_encoder_decoder
        and "decoder_input_ids" in accepted
        and hasattr(text, "vocab_size")
    ):
        inputs["decoder_input_ids"] = _tokens(text, (batch, length))
    if "pixel_values" in accepted and task.endswith("Model") and hasattr(config, "vision_config"):
        inputs["pixel_values"] = _pixels(config.vision_config, batch)
    if not labels:
        return inputs
    if task.endswith("QuestionAnswering"):
        inputs["start_positions"], inputs["end_positions"] = (
            torch.randint(length, (batch,)) for _ in range(2)
        )
    elif task.endswith(_TOKEN_TASKS):
        inputs["labels"] = _tokens(text, (batch, length))
        if "attention_mask" in inputs:
            inputs["labels"].masked_fill_(inputs["attention_mask"] == 0, _IGNORED_LABEL)
    elif task.endswith("TokenClassification"):
        inputs["labels"] = torch.randint(config.num_labels, (batch, length))
    elif task.endswith("MultipleChoice"):
        inputs["labels"] = torch.randint(_CHOICES, (batch,))
    elif task.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        inputs["labels"] = torch.randint(config.num_labels, (batch,))
    return inputs


def make_decoding_inputs(model: Any, batch: int, length: int, steps: int) -> dict[str, Any]:
    """The arguments of `decode`. With the decoding steps, there are `length` tokens."""
    text = model.config.get_text_config()
    prompt_length = min(length, _longest(text)) - steps
    return {
        "source": _main_input(model, batch, length) if model.config.is_encoder_decoder else {},
        "prompt": _tokens(text, (batch, prompt_length)),
        "tokens": [_tokens(text, (batch, 1)) for _ in range(steps)],
    }


def _padding(config: Any, length: int) -> int:
    """The number of tokens to mask.

    It stays below Reformer's attention chunk, because that model's float32 and fp64 results differ
    widely when a whole chunk is masked.
    """
    chunk: int = getattr(config, "local_attn_chunk_length", length)
    return min(length // 4, chunk // 2)


def _main_input(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        choices = (_CHOICES,) if type(model).__name__.endswith("MultipleChoice") else ()
        tokens = _tokens(config.get_text_config(), (batch, *choices, length))
        if config.is_encoder_decoder and isinstance(config.eos_token_id, int):
            # The classification heads of encoder-decoder models look for the EOS token.
            tokens[..., -1] = config.eos_token_id
        return {name: tokens}
    if name == "pixel_values":
        return {name: _pixels(getattr(config, "vision_config", config), batch)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "input_values":
        return {name: torch.randn(batch, _SAMPLES_PER_TOKEN * length)}
    raise CannotRunHere(
        f"there is no recipe for the input {name!r} of {type(model).__name__}: "
        "write its inputs in a function decorated with accuracy_model"
    )


def _tokens(config: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Random token ids, avoiding padding and other special tokens, which models treat specially."""
    tokens = torch.randint(config.vocab_size, shape)
    special = {
        v for name, v in vars(config).items() if name.endswith("_token_id") and type(v) is int
    }
    ordinary = next(token for token in range(config.vocab_size) if token not in special)
    return tokens.masked_fill_(torch.isin(tokens, torch.tensor(sorted(special))), ordinary)


def _pixels(config: Any, batch: int) -> torch.Tensor:
    side = getattr(config, "image_size", 224)
    sides = (side, side) if isinstance(side, int) else tuple(side)
    return varied_images(batch, (getattr(config, "num_channels", 3), *sides))


def _longest(config: Any) -> int:
    limits = (
        vars(config).get(name) for name in ("max_position_embeddings", "max_target_positions")
    )
    return min((limit for limit in limits if limit and limit > 0), default=1 << 30)
