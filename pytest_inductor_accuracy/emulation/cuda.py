"""Emulates CUDA for torch.compile, on tensors that stay on the CPU.

1. Dynamo traces the model as always.
2. `relabelling.py` moves each graph to a GPU as it enters Inductor. So autograd, decompositions,
   passes, kernels and wrapper are those of CUDA. `card.py` answers their questions.
3. Triton's own compiler turns each kernel into its IR, which `evaluator/` runs.

Eager runs get CUDA's autocast and attention too, so that they stay a fair reference.
"""

import contextlib
import importlib.util
from collections.abc import Iterator

import torch

from ..core.errors import BrokenEnvironment


def why_no_emulation() -> str | None:
    if torch.version.cuda is None:
        return (
            f"emulating CUDA needs a CUDA build of torch, and {torch.__version__} is not one. "
            "It needs no GPU and no driver: on Linux, pip install torch"
        )
    if importlib.util.find_spec("triton") is None:
        return "emulating CUDA needs Triton: install the release that this torch requires"
    return None


@contextlib.contextmanager
def cudas_operators() -> Iterator[None]:
    """For all runs of a model: CUDA's autocast and attention, and launches of Triton kernels."""
    if problem := why_no_emulation():
        raise BrokenEnvironment(problem)
    from .attention import cudas_attention
    from .autocast import cudas_autocast
    from .card import flex_attention_with_gradients, triton_available
    from .driver import emulated_driver

    with (
        emulated_driver(),
        triton_available(),
        cudas_autocast(),
        cudas_attention(),
        flex_attention_with_gradients(),
    ):
        yield


@contextlib.contextmanager
def cudas_compiler() -> Iterator[None]:
    """For the compiled run. It goes inside `cudas_operators`."""
    from .card import card_present
    from .external import cudas_layouts
    from .relabelling import graphs_on_the_card
    from .tuning import tuning_without_timing

    with card_present(), cudas_layouts(), graphs_on_the_card(), tuning_without_timing():
        yield


@contextlib.contextmanager
def emulating_cuda() -> Iterator[None]:
    with cudas_operators(), cudas_compiler():
        yield
