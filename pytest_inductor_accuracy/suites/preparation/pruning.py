"""Drops repeated blocks from a model, for `--scale small`."""

import contextlib
import itertools
import logging
from typing import Any

import torch
from torch import nn

from ...core.workload import Inputs
from ...tensors.calls import invoke

log = logging.getLogger(__name__)


@torch.no_grad()
def prune_repeats(model: nn.Module, inputs: Inputs) -> None:
    """In each chain of blocks, keep the first of each kind. The model is left in eval mode."""
    model.eval()
    chains = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    removable = _chained_blocks(model, chains, inputs)
    originals = {chain: dict(chain._modules) for chain in chains}
    for chain in reversed(chains):
        kinds = set()
        for index, block in enumerate(list(chain)):
            kind = _kind(block)
            if kind in kinds and block in removable:
                del chain._modules[list(originals[chain])[index]]
            kinds.add(kind)
        # A ModuleList looks its members up by index, so renumber them without gaps.
        if isinstance(chain, nn.ModuleList):
            chain._modules = {str(index): block for index, block in enumerate(chain)}
    try:
        invoke(model, inputs)
    except Exception:
        log.warning("the model does not run without its repeated blocks, so all are kept")
        for chain, blocks in originals.items():
            chain._modules = blocks


def _chained_blocks(model: nn.Module, chains: list[Any], inputs: Inputs) -> set[nn.Module]:
    """The removable blocks: those with weights that map the previous output to the same shape."""
    previous = {b: a for chain in chains for a, b in itertools.pairwise(chain)}
    outputs: dict[nn.Module, Any] = {}
    chained = set()

    def watch(block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        outputs[block] = output
        fed = bool(args) and block in previous and outputs.get(previous[block]) is args[0]
        composite = any(block.children()) and any(True for _ in block.parameters())
        if fed and composite and _shapes(args[0]) == _shapes(output):
            chained.add(block)

    with contextlib.ExitStack() as hooks:
        for block in {block for chain in chains for block in chain if block is not None}:
            hooks.enter_context(block.register_forward_hook(watch))
        invoke(model, inputs)
    return chained


def _shapes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shapes(part) for part in value]
    return getattr(value, "shape", None)


def _kind(block: nn.Module | None) -> str:
    """A key that is equal for repeated blocks.

    It covers module types, weight shapes and discrete settings, such as a Swin window's shift.
    """
    if block is None:
        return ""
    settings = [
        (type(module), value)
        for module in block.modules()
        for name, value in vars(module).items()
        # Ignore layer_idx, which transformers sets differently in otherwise identical layers.
        if isinstance(value, int | tuple | str) and name != "layer_idx"
    ]
    return repr((settings, [weight.shape for weight in block.parameters()]))
