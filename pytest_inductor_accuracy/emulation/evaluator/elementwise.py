"""The instructions that compute each lane from the same lane of their operands."""

import operator
from collections.abc import Callable, Mapping

import numpy as np

from . import floats, ramps
from .libdevice import ASSEMBLY, FUNCTIONS, Formula
from .ttir import DTYPES, Instruction
from .values import (
    GRID_RANK,
    Array,
    Indexed,
    Value,
    array_of,
    bits_of,
    integer,
    spread,
    where,
)

Rule = Callable[..., Value | list[Value]]


def _signed(x: Array) -> Array:
    """One bit that is set is -1."""
    return -x.view(np.int8) if x.dtype == np.bool_ else x


def _held(x: Array, instruction: Instruction) -> Array:
    """Wraps integers into the result's type."""
    dtype = instruction.type.dtype
    if dtype == np.bool_ and x.dtype != np.bool_:
        x = x & 1
        return x.astype(dtype)
    return x.view(dtype) if x.itemsize == dtype.itemsize else x.astype(dtype)


def _on_signed(formula: Formula) -> Rule:
    return lambda instruction, *xs: _held(formula(*[_signed(array_of(x)) for x in xs]), instruction)


def _on_unsigned(formula: Formula) -> Rule:
    return lambda instruction, *xs: _held(formula(*[bits_of(array_of(x)) for x in xs]), instruction)


def _as_floats(formula: Formula, instruction: Instruction, *xs: Value) -> Array:
    typed = zip(xs, instruction.operand_types, strict=True)
    result = formula(*[floats.widened(array_of(x), type.element) for x, type in typed])
    return floats.rounded(result, instruction.type.element)


def _on_floats(formula: Formula) -> Rule:
    return lambda instruction, *xs: _as_floats(formula, instruction, *xs)


def _looked_up(formulas: Mapping[str, Formula], attribute: str) -> Rule:
    return lambda instruction, *xs: _as_floats(
        formulas[instruction.attributes[attribute]], instruction, *xs
    )


def _unchanged(x: Array) -> Array:
    return x


def _quotient(a: Array, b: Array) -> Array:
    """Rounds towards zero. Division by zero gives 0: on a GPU it does not trap either."""
    quotient: Array = a // b if a.min() >= 0 and b.min() >= 0 else (a - np.fmod(a, b)) // b
    return quotient


def _remainder(a: Array, b: Array) -> Array:
    """NumPy vectorises the division by a scalar, but not the remainder."""
    remainder: Array = a - _quotient(a, b) * b
    return remainder


def _high_half_of_product(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    product: Array = np.multiply(a, b, dtype=wide)
    product >>= 8 * a.itemsize
    return product.astype(a.dtype)


def _unordered(a: Array, b: Array) -> Array:
    either: Array = np.isnan(a) | np.isnan(b)
    return either


# Both are in the order in which MLIR numbers them.
INTEGER_COMPARISONS: Mapping[str, Rule] = {
    "eq": _on_unsigned(operator.eq),
    "ne": _on_unsigned(operator.ne),
    "slt": _on_signed(operator.lt),
    "sle": _on_signed(operator.le),
    "sgt": _on_signed(operator.gt),
    "sge": _on_signed(operator.ge),
    "ult": _on_unsigned(operator.lt),
    "ule": _on_unsigned(operator.le),
    "ugt": _on_unsigned(operator.gt),
    "uge": _on_unsigned(operator.ge),
}
FLOAT_COMPARISONS: Mapping[str, Formula] = {
    "false": lambda a, b: np.zeros_like(a, np.bool_),
    "oeq": operator.eq,
    "ogt": operator.gt,
    "oge": operator.ge,
    "olt": operator.lt,
    "ole": operator.le,
    "one": lambda a, b: (a < b) | (a > b),
    "ord": lambda a, b: ~_unordered(a, b),
    "ueq": lambda a, b: (a == b) | _unordered(a, b),
    "ugt": lambda a, b: ~(a <= b),
    "uge": lambda a, b: ~(a < b),
    "ult": lambda a, b: ~(a >= b),
    "ule": lambda a, b: ~(a > b),
    "une": operator.ne,
    "uno": _unordered,
    "true": lambda a, b: np.ones_like(a, np.bool_),
}


def _compare_integers(instruction: Instruction, a: Value, b: Value) -> Value | list[Value]:
    return INTEGER_COMPARISONS[instruction.attributes["predicate"]](instruction, a, b)


def _constant(instruction: Instruction) -> Value:
    """Poison has no bits, and may be anything."""
    type, bits = instruction.type, instruction.attributes.get("bits", 0)
    rank = GRID_RANK + len(type.shape)
    if floats.is_float(type.element):
        return np.array(bits, f"u{type.dtype.itemsize}", ndmin=rank).view(type.dtype)
    return integer(bits, rank, type.dtype)


def _select(instruction: Instruction, condition: Array, chosen: Value, other: Value) -> Value:
    missing = len(instruction.type.shape) - len(instruction.operand_types[0].shape)
    return where(spread(condition, missing), chosen, other)


def _bitcast(instruction: Instruction, x: Value) -> Value:
    return x if instruction.type.pointee else array_of(x).view(instruction.type.dtype)


def _to_float(reinterpret: Formula) -> Rule:
    return lambda instruction, x: floats.rounded(reinterpret(array_of(x)), instruction.type.element)


def _to_integer(kind: str) -> Rule:
    def convert(instruction: Instruction, x: Array) -> Array:
        x = floats.widened(x, instruction.operand_types[0].element)
        # PTX has no registers of 8 bits. Triton converts to 16, and keeps the low half.
        size = max(instruction.type.dtype.itemsize, 2)
        return _held(floats.truncated(x, np.dtype(f"{kind}{size}")), instruction)

    return convert


def _convert_float(instruction: Instruction, x: Array) -> Array:
    towards_zero = instruction.attributes["rounding"] == "RTZ"
    convert = floats.rounded_towards_zero if towards_zero else floats.rounded
    x = floats.widened(x, instruction.operand_types[0].element)
    return convert(x, instruction.type.element)


_CLAMPS: Mapping[str, Formula] = {
    "ALL": lambda x, low, high: floats.minimum(floats.maximum(x, low), high),
    "NONE": lambda x, low, high: floats.minimum_ignoring_nan(
        floats.maximum_ignoring_nan(x, low), high
    ),
}


def _add_to_pointer(instruction: Instruction, pointers: Value, offsets: Value) -> Value:
    size = DTYPES[str(instruction.type.pointee)].itemsize
    base, ramp = ramps.as_ramp(pointers), ramps.as_ramp(offsets)
    if base and ramp and (moved := ramps.added(base, ramp, size)):
        return moved
    if isinstance(pointers, Indexed) and ramp and ramp.is_uniform and abs(ramp.start) < 1 << 32:
        return Indexed(pointers.base + ramp.start * size, pointers.index, pointers.size)
    index = _signed(array_of(offsets))
    if base and base.is_uniform:
        return Indexed(base.start, index, size)
    addresses: Array = array_of(pointers) + index.astype(np.int64) * size
    return addresses


def _with_shortcut(rule: Rule, shortcut: Callable[..., Value | None]) -> Rule:
    def apply(instruction: Instruction, *xs: Value) -> Value | list[Value]:
        operands = [ramps.as_ramp(x) for x in xs]
        if all(operands) and (result := shortcut(instruction, *operands)) is not None:
            return result
        return rule(instruction, *xs)

    return apply


_AS_IN_LIBDEVICE = (
    *("ceil", "cos", "erf", "exp", "exp2", "floor"),
    *("fma", "log", "log2", "rsqrt", "sin", "sqrt"),
)
_RULES: Mapping[str, Rule] = {
    "arith.constant": _constant,
    "ub.poison": _constant,
    "arith.select": _select,
    "tt.addptr": _add_to_pointer,
    # Integers
    "arith.addi": _on_signed(np.add),
    "arith.subi": _on_signed(np.subtract),
    "arith.muli": _on_signed(np.multiply),
    "arith.divsi": _on_signed(_quotient),
    "arith.remsi": _on_signed(_remainder),
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.maxsi": _on_signed(np.maximum),
    "arith.minsi": _on_signed(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.andi": lambda _, a, b: array_of(a) & array_of(b),
    "arith.ori": lambda _, a, b: array_of(a) | array_of(b),
    "arith.xori": lambda _, a, b: array_of(a) ^ array_of(b),
    # In NumPy as in PTX, a shift by the width or more moves every bit out.
    "arith.shli": _on_unsigned(np.left_shift),
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.shrsi": _on_signed(np.right_shift),
    "arith.cmpi": _compare_integers,
    "math.absi": _on_signed(np.abs),
    "tt.mulhiui": _on_unsigned(_high_half_of_product),
    # Floats
    "arith.addf": _on_floats(np.add),
    "arith.subf": _on_floats(np.subtract),
    "arith.mulf": _on_floats(np.multiply),
    "arith.divf": _on_floats(np.divide),
    "arith.remf": _on_floats(np.fmod),
    "arith.negf": _on_floats(np.negative),
    "arith.maximumf": _on_floats(floats.maximum),
    "arith.minimumf": _on_floats(floats.minimum),
    "arith.maxnumf": _on_floats(floats.maximum_ignoring_nan),
    "arith.minnumf": _on_floats(floats.minimum_ignoring_nan),
    "arith.cmpf": _looked_up(FLOAT_COMPARISONS, "predicate"),
    "tt.clampf": _looked_up(_CLAMPS, "propagateNan"),
    "tt.approx_divf": _on_floats(np.divide),
    "tt.precise_divf": _on_floats(np.divide),
    "tt.precise_sqrt": _on_floats(np.sqrt),
    "math.absf": _on_floats(np.abs),
    **{f"math.{name}": _on_floats(FUNCTIONS[f"__nv_{name}"]) for name in _AS_IN_LIBDEVICE},
    "tt.extern_elementwise": _looked_up(FUNCTIONS, "symbol"),
    "tt.elementwise_inline_asm": _looked_up(ASSEMBLY, "asm_string"),
    # Conversions
    "tt.bitcast": _bitcast,
    "arith.extsi": _on_signed(_unchanged),
    "arith.extui": _on_unsigned(_unchanged),
    "arith.trunci": _on_signed(_unchanged),
    "arith.extf": _on_floats(_unchanged),
    "arith.truncf": _on_floats(_unchanged),
    "tt.fp_to_fp": _convert_float,
    "arith.sitofp": _to_float(_signed),
    "arith.uitofp": _to_float(bits_of),
    "arith.fptosi": _to_integer("i"),
    "arith.fptoui": _to_integer("u"),
}
RULES: Mapping[str, Rule] = {
    **_RULES,
    **{name: _with_shortcut(_RULES[name], each) for name, each in ramps.SHORTCUTS.items()},
}
