"""Lets runs take turns with a model that cannot be copied, by putting its state back each time."""

import contextlib
from collections import deque
from typing import Any

import torch

from ..leaves import tensors_in
from ..subclasses import plain_parts

# How many steps to follow from a module into what its attributes hold, such as a cache's tensors.
_DEPTH = 5


class SavedState:
    """A model's tensors, attributes and hooks as they are now.

    Call `restore` before each run, and `give_back` at the end. Until then it has no gradients.
    """

    def __init__(self, model: torch.nn.Module, only_tensors: bool = False) -> None:
        """Give `only_tensors` in the midst of a call, when its attributes may be exchanged."""
        self._sharded: list[Any] = (
            [] if only_tensors else list(filter(_is_sharded, model.modules()))
        )
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, bool, torch.Tensor | None]] = {}
        self._reshard()
        for module in model.modules():
            self._save(vars(module), _DEPTH)
        if only_tensors:
            self._contents.clear()

    @torch.no_grad()
    def restore(self) -> None:
        self._reshard()
        for container, contents in self._contents.values():
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
        for tensor, data, values in self._tensors.values():
            tensor.data = data
            if not data.equal(values):  # An expanded tensor cannot be written to, nor has it been.
                data.copy_(values)
        for tensor, required, _ in self._gradients.values():
            tensor.requires_grad_(required).grad = None

    def give_back(self) -> None:
        self.restore()
        for tensor, _, gradient in self._gradients.values():
            tensor.grad = gradient

    def _save(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self._save_tensor(value)
        elif id(value) in self._contents or not depth or isinstance(value, torch.nn.Module):
            return
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._contents[id(value)] = (
                    value,
                    (dict if isinstance(value, dict) else list)(value),
                )
            for part in value.values() if isinstance(value, dict) else value:
                self._save(part, depth - 1)
        # FSDP's own records must stay as FSDP left them.
        elif not type(value).__module__.startswith("torch.distributed") and any(
            tensors_in(value, depth=depth)
        ):
            self._save(getattr(value, "__dict__", None), depth)

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        for _, part in plain_parts(tensor):
            if id(part) not in self._tensors:
                self._tensors[id(part)] = part, part.data, part.detach().clone()
        if tensor.is_leaf and id(tensor) not in self._gradients:
            self._gradients[id(tensor)] = tensor, tensor.requires_grad, tensor.grad
            tensor.grad = None

    def _reshard(self) -> None:
        """After a forward pass, FSDP may have gathered weights in the place of its own."""
        # An exception in a pass leaves FSDP in its midst. Only its root module can end that.
        for root in self._sharded[:1]:
            with contextlib.suppress(AttributeError, RuntimeError):
                root.reset_iter_state()
        for module in self._sharded:
            module.reshard()


def _is_sharded(module: torch.nn.Module) -> bool:
    """By name, since a build of torch without torch.distributed lacks that class."""
    return any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__)
