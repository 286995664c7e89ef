"""Plain versions of the operators that torch cannot run in float64, or that call subgraphs."""

from collections.abc import Callable
from typing import Any

from ...numerics import fused_attention, mixed_products, quantised
from . import control_flow, flex, onednn

# By the operator's name, with or without that of its overload.
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **control_flow.DEFINITIONS,
    **flex.DEFINITIONS,
    **fused_attention.DEFINITIONS,
    **mixed_products.DEFINITIONS,
    **onednn.DEFINITIONS,
    **quantised.DEFINITIONS,
}
# Each of these stands for several operators, with a sum or a rounding among them.
COMPOUND = frozenset(
    definition
    for group in (
        flex.DEFINITIONS,
        fused_attention.DEFINITIONS,
        mixed_products.DEFINITIONS,
        onednn.QUANTISED,
        quantised.DEFINITIONS,
    )
    for definition in group.values()
)
# In the results of these, a NaN stands for any value.
WITH_GAPS = frozenset(fused_attention.DEFINITIONS.values())


def definition_of(operator: Any) -> Callable[..., Any] | None:
    name = str(operator)
    return _DEFINITIONS.get(name) or _DEFINITIONS.get(".".join(name.split(".")[:2]))
