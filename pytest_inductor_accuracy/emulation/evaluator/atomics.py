"""Applies an atomic's lanes one after another, without a Python loop over them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from . import floats
from .values import Array, bits_of

# From the element's type, the values in memory and the operands, to the new values.
Change = Callable[..., Array]


def _add_floats(element: str, old: Array, x: Array) -> Array:
    return floats.rounded(floats.widened(old, element) + floats.widened(x, element), element)


def _compare_and_swap(_: str, old: Array, expected: Array, x: Array) -> Array:
    return np.where(bits_of(old) == bits_of(expected), x, old)


def _on_bits(function: np.ufunc) -> Change:
    return lambda _, old, x: function(bits_of(old), bits_of(x)).view(old.dtype)


CHANGES: Mapping[str, Change] = {
    "ADD": _on_bits(np.add),
    "AND": _on_bits(np.bitwise_and),
    "OR": _on_bits(np.bitwise_or),
    "XOR": _on_bits(np.bitwise_xor),
    "UMAX": _on_bits(np.maximum),
    "UMIN": _on_bits(np.minimum),
    "MAX": lambda _, old, x: np.maximum(old, x),
    "MIN": lambda _, old, x: np.minimum(old, x),
    "FADD": _add_floats,
    "XCHG": lambda _, old, x: x,
    "CAS": _compare_and_swap,
}
_UFUNCS: Mapping[str, np.ufunc] = {
    "ADD": np.add,
    "FADD": np.add,
    "MAX": np.maximum,
    "MIN": np.minimum,
}


def apply(kind: str, element: str, memory: Array, indices: Array, xs: Sequence[Array]) -> Array:
    """Gives what each lane found in memory."""
    found = np.empty(len(indices), memory.dtype)
    for lanes in _turns(indices):
        places = indices[lanes]
        found[lanes] = old = memory[places]
        memory[places] = CHANGES[kind](element, old, *[x[lanes] for x in xs])
    return found


def apply_unseen(
    kind: str, element: str, memory: Array, indices: Array, xs: Sequence[Array]
) -> None:
    """Faster, for when the kernel ignores what it found."""
    is_held_as_bits = kind == "FADD" and memory.dtype.kind != "f"
    if kind in _UFUNCS and not is_held_as_bits:
        _UFUNCS[kind].at(memory, indices, xs[0])
    else:
        apply(kind, element, memory, indices, xs)


def _turns(indices: Array) -> Sequence[Array | slice]:
    """The first lane for each element, then the second lane for each, and so on."""
    if len(indices) == 1 or (indices[1:] > indices[:-1]).all():
        return [slice(None)]
    order = np.argsort(indices, kind="stable")
    in_order, counting = indices[order], np.arange(len(indices))
    is_first = np.concatenate([[True], in_order[1:] != in_order[:-1]])
    turn = counting - np.maximum.accumulate(counting * is_first)
    by_turn = order[np.argsort(turn, kind="stable")]
    return np.split(by_turn, np.cumsum(np.bincount(turn))[:-1])
