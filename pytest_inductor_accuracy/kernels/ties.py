"""Makes all runs of a quantised graph round alike.

The least change can take a value across a tie, and so move it by a whole step. That would count
as a difference between two graphs, or as noise that hides one.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..core.thresholds import SAME_VALUE

aten = torch.ops.aten
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_FIRST_LOOK = 64


class Ties:
    """The first run to round a value decides for the later ones."""

    def __init__(self) -> None:
        self._decided: dict[Any, list[tuple[torch.Tensor, float, torch.Tensor]]] = defaultdict(list)

    def settle(self, func: Any, args: Any, run: Callable[[], Any]) -> Any:
        """`run` makes the call. Anything but a rounding is left as it is."""
        result = run()
        is_cast = func in _CASTS and result.is_floating_point() and result.element_size() == 1
        if not (is_cast or func is aten.round.default) or type(args[0]) is not torch.Tensor:
            return result
        if not (args[0].is_floating_point() and args[0].numel()):
            return result
        exact = args[0].detach().reshape(-1).to(torch.float32, copy=True)
        decided = self._decided[len(exact), result.dtype if is_cast else None]
        for earlier, room, rounded in decided:
            parts = (slice(_FIRST_LOOK), slice(None))
            if all(float((exact[part] - earlier[part]).abs().max()) <= room for part in parts):
                return result.copy_(rounded.view(result.shape))
        room = SAME_VALUE * float(exact.abs().max())
        decided.append((exact, room, result.detach().reshape(-1).clone()))
        return result
