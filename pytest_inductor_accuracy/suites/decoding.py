"""The programs of `--kv-cache`: a prefill, and then one decoding step for each token.

The tokens are fixed, so that the runs cannot drift apart by choosing different ones. A diagnosis
copies this file into its script, so it needs only torch and transformers.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..core.boundary import hands_over


@hands_over
def decode(
    model: Any,
    source: Mapping[str, torch.Tensor],
    prompt: torch.Tensor,
    tokens: Sequence[torch.Tensor],
    capacity: int,
) -> Iterator[Any]:
    """`source` is what the encoder reads, if there is one. The cache holds `capacity` tokens."""
    import transformers

    cache: Any = transformers.StaticCache(model.config, max_cache_len=capacity)
    caches = {"cache": cache}
    given: dict[str, Any] = dict(source)
    if source:
        # An audio encoder gives fewer positions than it reads, and its config has their number.
        text = source.get("input_ids")
        positions = model.config.max_source_positions if text is None else text.shape[1]
        caches["cross_cache"] = transformers.StaticCache(model.config, max_cache_len=positions)
        cache = transformers.EncoderDecoderCache(*caches.values())
    # Newer releases of transformers have renamed this argument.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    for step in (prompt, *tokens):
        given["decoder_input_ids" if source else "input_ids"] = step
        output = model(**given, **{keyword: cache}, use_cache=True)
        if source:
            given = {"encoder_outputs": (output.encoder_last_hidden_state,)}
        held = {
            name: [{"keys": layer.keys, "values": layer.values} for layer in each.layers]
            for name, each in caches.items()
        }
        yield {"logits": output.logits, **held}


@hands_over
def decode_from_memories(
    model: Any,
    source: Mapping[str, torch.Tensor],
    prompt: torch.Tensor,
    tokens: Sequence[torch.Tensor],
    capacity: int,
) -> Iterator[Any]:
    """For a model that keeps its layers' last inputs, and computes keys and values from them."""
    memories = None
    for step in (prompt, *tokens):
        output = model(step, mems=memories, use_mems=True)
        memories = output.mems
        yield {"logits": output.logits, "cache": memories}
