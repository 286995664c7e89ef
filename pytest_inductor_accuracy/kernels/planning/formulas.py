"""Reads how Inductor computes one element of a tensor, to recognise copies and multiples."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ...compiler.lowering_names import DefaultHandler, V, ir

# Enough for the divisor of a variance, which is max(0, count - correction).
_ON_CONSTANTS = {"sub": operator.sub, "maximum": sympy.Max}
_INDIRECT = "indirect"


@dataclass(frozen=True)
class Multiple:
    """A tensor that is a strided selection from one buffer, divided by a number."""

    buffer: str
    layout: tuple[Sequence[Any], Sequence[Any], Any]
    divisor: Any
    # Whether the buffer has integers, which are cast to int64.
    is_widened: bool


class Formulas(DefaultHandler):
    """Numbers each distinct formula, so that two tensors with equal numbers have equal values."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._terms: list[tuple[str, tuple[Any, ...]]] = []
        self._ranges: dict[sympy.Symbol, Any] = {}

    def number_of(self, tensor: ir.IRNode) -> int:
        sizes = tensor.get_size()
        index = ir.Loops._index(sizes)
        self._ranges = {step: size for step, size in zip(index, sizes, strict=True) if step != 0}
        with V.set_ops_handler(self):
            return _number(tensor.make_loader()(index))

    def before_widening(self, number: int) -> int:
        """The formula that this one casts to int64, or else itself."""
        name, args = self._terms[number]
        return int(args[0]) if name == "to_dtype" and args[1] is torch.int64 else number

    def as_multiple(self, tensor: ir.IRNode, but_for_bias: bool = False) -> Multiple | None:
        number, divisor = self.number_of(tensor), sympy.Integer(1)
        if but_for_bias:
            name, args = self._terms[number]
            # A sum that is saved for the backward pass is rounded by casts.
            while name == "to_dtype" and args[1].is_floating_point:
                name, args = self._terms[args[0]]
            if name != "add":
                return None
            number = args[0]
        is_widened = (narrow := self.before_widening(number)) != number
        number = narrow
        while (term := self._terms[number])[0] != "load":
            name, args = term
            if name == "truediv" and (constant := self._constant(args[1])) is not None:
                divisor *= constant
            elif name != "to_dtype" or not args[1].is_floating_point:
                return None
            number = args[0]
        buffer, position = term[1]
        if is_widened and (number != narrow or V.graph.get_dtype(buffer).is_floating_point):
            return None
        index = ir.Loops._index(tensor.get_size())
        offset = position.subs(dict.fromkeys(self._ranges, 0))
        strides = [sympy.expand(position).coeff(step) if step != 0 else 0 for step in index]
        rebuilt = offset + sum(stride * step for stride, step in zip(strides, index, strict=True))
        is_gather = any(str(each).startswith(_INDIRECT) for each in position.free_symbols)
        if is_gather or sympy.expand(rebuilt - position) != 0:
            return None
        return Multiple(buffer, (tensor.get_size(), strides, offset), divisor, is_widened)

    def load(self, name: str, index: Any) -> int:
        position = V.graph.sizevars.simplify_with_ranges(sympy.sympify(index), self._ranges)
        return self._default("load", (name, position), {})

    def masked(self, mask: Any, body: Any, other: Any) -> int:
        return self._default("masked", (mask, _number(body()), other), {})

    def indirect_indexing(
        self, x: Any, size: Any, check: bool = True, wrap_neg: bool = True
    ) -> Any:
        return sympy.Symbol(f"{_INDIRECT}{x}", integer=True)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        key = repr((name, args, kwargs))
        if key not in self._numbers:
            self._numbers[key] = len(self._terms)
            self._terms.append((name, args))
        return self._numbers[key]

    def _constant(self, number: int) -> Any:
        name, args = self._terms[number]
        if name == "to_dtype":
            return self._constant(args[0])
        if name in ("constant", "index_expr"):
            return sympy.sympify(args[0])
        operands = [self._constant(each) for each in args] if name in _ON_CONSTANTS else [None]
        return None if None in operands else _ON_CONSTANTS[name](*operands)


def _number(element: Any) -> int:
    """Inductor wraps what a handler returns."""
    return int(getattr(element, "value", element))
