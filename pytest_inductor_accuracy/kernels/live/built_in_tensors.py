"""The tensors that a captured graph holds itself, as a frozen model's or an optimizer's does.

They are no arguments, so the check of the rewrites has no copies, and must not write to them.
"""

from typing import Any

import torch

from ...tensors.copies.copier import tensors_of
from ...tensors.eager_internals import (
    Onlooker,
    named_arguments,
    tree_leaves,
    version_of,
    written_arguments,
)
from ...tensors.subclasses import has_plain_storage, plain_parts
from ..losses import Uncheckable
from ..watching.memory import address_of

WRITES_TO_THEM = "it updates tensors that are built into it, as an optimizer does"


def versions_in(graph: torch.fx.GraphModule) -> list[int | None]:
    """These differ after a call that has written to one."""
    return list(map(version_of, tensors_of(graph)))


class ReadOnly(Onlooker):
    """Refuses any write to them, since one that was made in inference mode has no version."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        parts = (part for tensor in tensors_of(graph) for _, part in plain_parts(tensor))
        self._memory = set(map(address_of, filter(has_plain_storage, parts)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._memory and hasattr(func, "overloadpacket") and (names := written_arguments(func)):
            named = named_arguments(func, args, kwargs)
            written = tree_leaves([named.get(name) for name in names])
            parts = (part for x in written if torch.is_tensor(x) for _, part in plain_parts(x))
            if not self._memory.isdisjoint(map(address_of, parts)):
                raise Uncheckable(WRITES_TO_THEM)
        return func(*args, **kwargs)

    @property
    def is_needed(self) -> bool:
        return bool(self._memory)
