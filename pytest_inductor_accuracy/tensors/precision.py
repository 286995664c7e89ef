"""What each value of the dtype axis means to torch."""

from dataclasses import dataclass

import torch

ORDINARY_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Precision:
    storage: torch.dtype
    autocast: torch.dtype | None = None

    @property
    def compute(self) -> torch.dtype:
        return self.autocast or self.storage


PRECISIONS = {
    "float32": Precision(torch.float32),
    "bfloat16": Precision(torch.bfloat16),
    "float16": Precision(torch.float16),
    "amp_bf16": Precision(torch.float32, torch.bfloat16),
    "amp_fp16": Precision(torch.float32, torch.float16),
}
