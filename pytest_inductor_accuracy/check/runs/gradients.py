"""Tells whether gradients reach what a run gives back, as they do through `torch.autograd.grad`."""

from typing import Any

import torch

from ...tensors.calls import invoke_with
from ...tensors.eager_internals import tree_map_only

# Each takes what is to be differentiated as its first argument.
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
# It is negative, so that it changes a gradient's sign and direction as well as its size.
_FACTOR = -2


class ScaledGradients(torch.overrides.TorchFunctionMode):
    """Under this, the results that follow from a gradient change, and no others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATING:
            with torch.enable_grad():
                args = (
                    tree_map_only(torch.Tensor, lambda root: _FACTOR * root, args[0]),
                    *args[1:],
                )
        return invoke_with(func, args, kwargs or {})
