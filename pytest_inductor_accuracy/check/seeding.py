"""Gives every run the same random numbers."""

import random

import numpy as np
import torch

_later_seeds = random.Random()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _later_seeds.seed(seed)
    # Reformer's layers ask the system for a fresh seed in every training step.
    torch.seed = torch.random.seed = _reseed


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reseed() -> int:
    seed = _later_seeds.getrandbits(63)
    torch.manual_seed(seed)
    return seed
