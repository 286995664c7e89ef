"""What each value of the dtype axis means to torch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

ORDINARY_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Precision:
    storage: torch.dtype
    autocast: torch.dtype | None = None
    # If so, nothing is cast, and `storage` is the dtype that most of the weights have.
    as_given: bool = False

    @property
    def cast_to(self) -> torch.dtype | None:
        return None if self.as_given else self.storage

    @property
    def compute(self) -> torch.dtype:
        """The dtype whose limits apply. float64 has no finer reference, and gets float32's."""
        return self.autocast or (torch.float32 if self.storage == torch.float64 else self.storage)


PRECISIONS = {
    "float32": Precision(torch.float32),
    "bfloat16": Precision(torch.bfloat16),
    "float16": Precision(torch.float16),
    "amp_bf16": Precision(torch.float32, torch.bfloat16),
    "amp_fp16": Precision(torch.float32, torch.float16),
}


def autocast_around(args: Iterable[object]) -> tuple[str, torch.dtype] | None:
    """The device and the dtype of the autocast region that a call with these would run in."""
    kinds = sorted({arg.device.type for arg in args if isinstance(arg, torch.Tensor)})
    known = filter(torch.amp.autocast_mode.is_autocast_available, kinds)
    enabled = filter(torch.is_autocast_enabled, known)
    return next(((kind, torch.get_autocast_dtype(kind)) for kind in enabled), None)


def given_precision(*groups: Iterable[torch.Tensor]) -> Precision:
    """By the dtype that holds the most elements, in the first group that has floats."""
    for tensors in groups:
        elements: Counter[torch.dtype] = Counter()
        for tensor in tensors:
            if tensor.dtype in ORDINARY_FLOATS:
                elements[tensor.dtype] += tensor.numel()
        if elements:
            return Precision(elements.most_common(1)[0][0], as_given=True)
    return Precision(torch.float32, as_given=True)
