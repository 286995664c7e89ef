"""Modules that a run calls, but that are no part of its model, such as a global one."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ..eager_internals import in_transform
from .borrowing import SavedState


class Outsiders:
    """These cannot be copied for each run, so their tensors are saved at their first call."""

    def __init__(self) -> None:
        self._saved: list[SavedState] = []
        # Holding the modules keeps their ids from being used again.
        self._known: dict[int, torch.nn.Module] = {}
        self._called_again: dict[int, torch.nn.Module] = {}

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        """Use it for two runs. What both call is shared, and not made by the run itself."""
        inside, earlier = set(map(id, model.modules())), set(self._known)

        def notice(module: torch.nn.Module, args: Any) -> None:
            if torch.compiler.is_compiling() or id(module) in inside or in_transform():
                return
            if id(module) in earlier:
                self._called_again[id(module)] = module
            elif id(module) not in self._known and inside.isdisjoint(map(id, module.modules())):
                self._known |= {id(part): part for part in module.modules()}
                if not any(map(torch.nn.parameter.is_lazy, module.parameters())):
                    self._saved.append(SavedState(module, only_tensors=True))

        with register_module_forward_pre_hook(notice), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield

    def with_gradients(self) -> list[str]:
        """The class names of the shared modules whose weights the last run gave gradients."""
        modules = self._called_again.values()
        trained = (m for m in modules if any(w.grad is not None for w in m.parameters(False)))
        return sorted({type(module).__name__ for module in trained})

    def restore(self) -> None:
        for saved in reversed(self._saved):
            saved.restore()

    def give_back(self) -> None:
        for saved in reversed(self._saved):
            saved.give_back()
