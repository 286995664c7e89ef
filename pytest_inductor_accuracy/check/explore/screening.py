"""Watches a first eager run of a variation, for what eager lets pass but no check could judge."""

from typing import Any

import torch

from ...core.boundary import hands_over
from ...tensors.aliasing import find_aliases
from ...tensors.eager_internals import Onlooker, schema
from ...tensors.leaves import tensors_in
from ...tensors.subclasses import has_plain_storage


class Screen(Onlooker):
    """Counts operators. Given a limit, it raises beyond that, and on an undefined write.

    A loop that runs until it converges may never end on other values.
    """

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        self.count = 0
        self.has_refused = False
        self._limit = limit

    @hands_over
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if self._limit is not None:
            self.has_refused |= self.count > self._limit or _is_undefined_write(func, args)
        if self.has_refused:
            raise RuntimeError("this variation cannot be judged")
        return func(*args, **(kwargs or {}))


def _is_undefined_write(func: Any, args: Any) -> bool:
    """A write to an expanded tensor, or from other elements of the memory that it goes to."""
    if (
        not args
        or not isinstance(written := args[0], torch.Tensor)
        or not hasattr(func, "overloadpacket")
    ):
        return False
    alias = schema(func).arguments[0].alias_info
    if not (alias and alias.is_write and has_plain_storage(written)):
        return False
    if torch.Tag.inplace_view in func.tags:
        return False
    if any(
        size > 1 and not step for size, step in zip(written.shape, written.stride(), strict=True)
    ):
        return True
    others = {
        name: t
        for name, t in tensors_in(args[1:])
        if has_plain_storage(t) and not t.is_set_to(written)
    }
    return bool(find_aliases({"written": written}, others))
