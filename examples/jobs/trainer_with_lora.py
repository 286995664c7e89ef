"""A HuggingFace Trainer that tunes LoRA adapters under torch.compile. It knows nothing of us.

inductor-accuracy watch -- python examples/jobs/trainer_with_lora.py [--bf16]
"""

import hashlib
import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    attention_dropout=0.1,
)
adapters = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
model = get_peft_model(LlamaForCausalLM(config), adapters)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (24, 16))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        torch_compile=True,
        bf16="--bf16" in sys.argv,
        use_cpu=not torch.accelerator.is_available(),
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=1e-2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=texts).train()

weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
print("digest:", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
