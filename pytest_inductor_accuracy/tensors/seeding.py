"""Gives every run the same random numbers, and gives the caller its own back afterwards."""

import contextlib
import functools
import random
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from pytest_inductor_accuracy.tensors import internals
from pytest_inductor_accuracy.tensors.devices import accelerators, unless_the_card_is_broken

# The operators that fill a tensor with random numbers. randn_like, dropout and others call them.
_FILLS = (
    *("normal_", "uniform_", "bernoulli_.float", "bernoulli_.Tensor", "exponential_"),
    *("cauchy_", "log_normal_", "geometric_", "random_", "random_.from", "random_.to"),
)

_later_seeds = random.Random()


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Call `seed_everything` inside this. On exit, every generator has its earlier state again."""
    python, numpy = random.getstate(), np.random.get_state()
    seed, state = torch.initial_seed(), torch.get_rng_state()
    # Some models, such as Reformer, call torch.seed() for a fresh seed in every training step.
    with (
        internals.without_dynamos_rule_for_seed(),
        mock.patch.object(torch, "seed", _repeatable_seed),
        mock.patch.object(torch.random, "seed", _repeatable_seed),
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


@contextlib.contextmanager
def draws_by_position(device: str) -> Iterator[None]:
    """Give each element the same random number, however its tensor is laid out.

    torch fills a tensor in the order of its memory, and the compiler may choose another layout
    than eager has. The kernels are replaced, so that this also holds under a C++ wrapper.
    """
    key = internals.dispatch_key(device)
    with internals.operator_overrides() as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
            for name in _FILLS:
                with contextlib.suppress(RuntimeError):  # A device need not have all of them.
                    kernel = torch.library.get_kernel(f"aten::{name}", key)
                    library.impl(name, functools.partial(_fill, kernel), key, with_keyset=True)
        yield


def _fill(kernel: Any, keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    in_order = tensor.contiguous()
    kernel.call_boxed(keys, in_order, *args, **kwargs)
    return tensor if in_order is tensor else tensor.copy_(in_order)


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
