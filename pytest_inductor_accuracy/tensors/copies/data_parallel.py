"""Copies a DistributedDataParallel, which deepcopy allows only on the default process group."""

import copy
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def replicated_parts(model: torch.nn.Module) -> list[DistributedDataParallel]:
    return [part for part in model.modules() if isinstance(part, DistributedDataParallel)]


def copy_parts_on_subgroups(model: torch.nn.Module, memo: dict[int, Any]) -> None:
    """Puts their copies into deepcopy's memo. A copy joins what is then the default group."""
    for part in replicated_parts(model):
        if (world := distributed.group.WORLD) is part.process_group:
            continue
        distributed.group.WORLD = part.process_group
        try:
            copy.deepcopy(part, memo)
        finally:
            distributed.group.WORLD = world
