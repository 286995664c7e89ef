"""Gives every run the same random numbers, and gives the caller its own back afterwards."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from ..tensors.devices import accelerators, unless_the_card_is_broken
from . import internals
from .patches import Patch

_later_seeds = random.Random()


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Call `seed_everything` inside this. On exit, every generator has its earlier state again."""
    python, numpy = random.getstate(), np.random.get_state()
    seed, state = torch.initial_seed(), torch.get_rng_state()
    # Some models, such as Reformer, call torch.seed() for a fresh seed in every training step.
    with (
        internals.without_dynamos_rule_for_seed(),
        Patch.SEED.replaced_by(_repeatable_seed),
        Patch.RANDOM_SEED.replaced_by(_repeatable_seed),
        contextlib.ExitStack() as cards,
    ):
        for device in accelerators():  # torch.manual_seed() seeds all of them.
            cards.enter_context(device.restoring_generators())
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            # An accelerator that has not been used yet will start from the last seed given.
            with unless_the_card_is_broken():
                torch.manual_seed(seed)
            torch.set_rng_state(state)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _later_seeds.seed(seed)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _repeatable_seed() -> int:
    seed = _later_seeds.getrandbits(63)
    torch.manual_seed(seed)
    return seed
