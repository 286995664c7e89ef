"""A language model of transformers that decodes from a static cache, compiled with fullgraph.

By default it is a tiny Llama with random weights. For real ones, name a model or a folder:

    CHECKPOINT=HuggingFaceTB/SmolLM2-135M-Instruct pytest examples/test_llm_decoding.py
"""

import os

import pytest
import torch

from pytest_inductor_accuracy import Workload, accuracy_model

transformers = pytest.importorskip("transformers")


def decode(model, tokens):
    """The tokens are fixed, so that the runs cannot drift apart by sampling different ones."""
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    for step in (tokens[:, :8], *tokens[:, 8:].split(1, dim=1)):
        yield model(step.contiguous(), past_key_values=cache).logits
    yield [(layer.keys, layer.values) for layer in cache.layers]


@accuracy_model(dtype=["float32", "bfloat16"], shape="static", wrapper="default")
def llm() -> Workload:
    if checkpoint := os.environ.get("CHECKPOINT"):
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    else:
        sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
        config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(model.config.vocab_size, (1, 11))
    return Workload(
        model, (tokens,), program=decode, compile=lambda m: torch.compile(m, fullgraph=True)
    )
