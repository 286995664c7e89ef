"""Reads from a compiled graph's guards the sizes at which it would no longer be used."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import sympy

_LARGEST_SIZE = 1 << 20


def sizes_at_bounds(shape_environments: Iterable[Any]) -> dict[int, set[int]]:
    """For each size that was compiled as symbolic, those on either side of its guards' bounds."""
    found: dict[int, set[int]] = defaultdict(set)
    for environment in filter(None, shape_environments):
        # torch has renamed this attribute.
        hints = dict(getattr(environment, "backed_var_to_val", None) or environment.var_to_val)
        relations = {r for guard in environment.guards for r in guard.expr.atoms(sympy.Rel)}
        for relation in relations:
            if not all(isinstance(side, sympy.Expr) for side in relation.args):
                continue
            for symbol in relation.free_symbols & hints.keys():
                others = {other: hint for other, hint in hints.items() if other != symbol}
                gap = (relation.lhs - relation.rhs).xreplace(others)
                if gap.free_symbols == {symbol} and symbol.is_integer:
                    found[int(hints[symbol])].update(_crossings(gap, symbol, int(hints[symbol])))
    return found


def _crossings(gap: Any, symbol: Any, hint: int) -> Iterator[int]:
    """Bisects from the hint, downwards and upwards, for a size at which `gap` changes its sign."""

    def sign(size: int) -> Any:
        try:
            return sympy.sign(gap.xreplace({symbol: sympy.Integer(size)}))
        except (ArithmeticError, AssertionError, TypeError, ValueError):  # As for a divisor of 0.
            return None

    usual = sign(hint)
    for far in (2, _LARGEST_SIZE):
        if sign(far) == usual:
            continue
        near = hint
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if sign(middle) == usual else (near, middle)
        yield from (size for size in (far - 1, far, far + 1) if size > 0)
