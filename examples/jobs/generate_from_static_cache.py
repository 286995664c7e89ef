"""Sampling from a static cache with a compiled forward pass. It knows nothing of us.

inductor-accuracy watch -- python examples/jobs/generate_from_static_cache.py [--bf16]
"""

import hashlib
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    attention_dropout=0.1,
)
# Dropout stays on, as when a model's uncertainty is estimated by sampling.
model = LlamaForCausalLM(config).train()
model.forward = torch.compile(model.forward, dynamic=False)

with torch.autocast("cpu", torch.bfloat16, enabled="--bf16" in sys.argv):
    generated = model.generate(
        torch.randint(3, 128, (2, 8)),
        cache_implementation="static",
        min_new_tokens=12,
        max_new_tokens=12,
        do_sample=True,
        output_logits=True,
        return_dict_in_generate=True,
    )

logits = torch.stack(generated.logits).float()
print("digest:", hashlib.sha256(logits.numpy().tobytes()).hexdigest())
