"""Each instruction that the evaluator knows, against torch or against Python's own numbers."""

import functools
import itertools
import math
import operator
import tempfile
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest
import torch

from pytest_inductor_accuracy.emulation.evaluator import atomics, batch, elementwise, libdevice
from pytest_inductor_accuracy.emulation.evaluator.faults import Unsupported
from tests.emulation import launching
from tests.emulation.launching import (
    assert_same,
    function_of,
    ir,
    kernel_from,
    read,
    run,
    tl,
    triton,
)

pytestmark = launching.needs_recent_triton

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
I8, I16, I32, I64 = torch.int8, torch.int16, torch.int32, torch.int64
U8, U32, U64 = torch.uint8, torch.uint32, torch.uint64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.0, 0.1, 7.3, 1e-40, 6e4, inf, -inf, nan]
CASES = []


def cases(*rows):
    """Parametrises a test by position, and lists it for the test that the tables are covered."""

    def decorate(test):
        tuples = [row if isinstance(row, tuple) else (row,) for row in rows]
        CASES.extend(functools.partial(test, *row) for row in tuples or [()])
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        ids = [str(row[0]) for row in tuples]
        return pytest.mark.parametrize(names, tuples, ids=ids)(test) if rows else test

    return decorate


def numbers(*shape, dtype=F32):
    generator = torch.Generator().manual_seed(sum(shape))
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(-100, 100, shape, generator=generator, dtype=dtype)


def edges(dtype):
    if dtype.is_floating_point:
        return torch.tensor(FLOATS, dtype=F64).to(dtype)
    low, high, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).bits
    every = [
        0,
        1,
        2,
        3,
        7,
        bits - 1,
        bits,
        100,
        high // 2 + 1,
        high - 1,
        high,
        -1,
        -7,
        low,
        low + 1,
    ]
    return held(every, dtype)


def pairs(dtype):
    every = edges(dtype).tolist()
    return [
        torch.tensor(x, dtype=dtype) for x in zip(*itertools.product(every, every), strict=True)
    ]


def held(integers, dtype):
    """Python's integers, wrapped around into the dtype."""
    low, size = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
    return torch.tensor([(int(each) - low) % size + low for each in integers], dtype=dtype)


def lanewise(expression, *inputs, to=None):
    """Evaluates an expression in a, b and c for each element of the inputs."""
    names = "abc"[: len(inputs)]
    kernel = kernel_from(
        ", ".join([*names.upper(), "out", "n"]),
        "i = tl.program_id(0) * 32 + tl.arange(0, 32)",
        *[f"{name} = tl.load({name.upper()} + i, i < n)" for name in names],
        f"tl.store(out + i, {expression}, i < n)",
        helpers=(doubled,),
    )
    out = torch.empty(len(inputs[0]), dtype=to or inputs[0].dtype)
    run(kernel, math.ceil(len(out) / 32), *inputs, out, len(out))
    return out


def tilewise(expression, like, *inputs):
    """Evaluates an expression in the tiles a, b and c. Dimension 0 runs over the programs."""

    def pointers(name, x):
        return f"{name} + p * {x[0].numel()} + tl.arange(0, {x[0].numel()})"

    names = "abc"[: len(inputs)]
    kernel = kernel_from(
        ", ".join([*names.upper(), "out"]),
        "p = tl.program_id(0)",
        *[
            f"{name} = tl.load({pointers(name.upper(), x)}).reshape({list(x.shape[1:])})"
            for name, x in zip(names, inputs, strict=True)
        ],
        f"tl.store({pointers('out', like)}, tl.ravel({expression}))",
        helpers=(linear_recurrence, larger_by_branch),
    )
    out = torch.empty(like.shape, dtype=like.dtype)
    run(kernel, len(out), *inputs, out)
    return out


def written_by_hand(parameters, body):
    """For the instructions that only a pass of Triton's makes, and no expression."""
    with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:
        file.write(f"module {{ tt.func public @kernel({parameters}) {{\n{body}\n}} }}")
        file.flush()
        context = launching.new_context()
        return read(ir.parse_mlir_module(file.name, context))


# Integers


def towards_zero(a, b):
    return math.trunc(Fraction(a, b))


def shift_count(b):
    return b if 0 <= b < 64 else 64


@cases(
    ("a + b", operator.add),
    ("a - b", operator.sub),
    ("a * b", operator.mul),
    ("a & b", operator.and_),
    ("a | b", operator.or_),
    ("a ^ b", operator.xor),
    ("a // b", lambda a, b: towards_zero(a, b) if b else None),
    ("a % b", lambda a, b: a - towards_zero(a, b) * b if b else None),
    ("a << b", lambda a, b: a << shift_count(b)),
    ("a >> b", lambda a, b: a >> shift_count(b)),
    ("tl.maximum(a, b)", max),
    ("tl.minimum(a, b)", min),
    ("tl.abs(a)", lambda a, b: abs(a)),
    ("a == b", operator.eq),
    ("a != b", operator.ne),
    ("a < b", operator.lt),
    ("a <= b", operator.le),
    ("a > b", operator.gt),
    ("a >= b", operator.ge),
    ("tl.where(a < b, a, 3)", lambda a, b: a if a < b else 3),
)
def test_integer_arithmetic_wraps_around(expression, reference):
    for dtype in (I8, U32, I64):
        a, b = pairs(dtype)
        actual = lanewise(expression, a, b)
        expected = map(reference, a.tolist(), b.tolist())
        # Any result will do for a division by zero.
        expected = [y if x is None else x for x, y in zip(expected, actual.tolist(), strict=True)]
        assert_same(actual, held(expected, dtype))


@cases(U32, U64)
def test_the_high_half_of_a_product(dtype):
    a, b = pairs(dtype)
    expected = [x * y >> 8 * dtype.itemsize for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert_same(lanewise("tl.umulhi(a, b)", a, b), held(expected, dtype))


@cases(("a + b", operator.xor), ("a * b", operator.and_), ("a > b", operator.gt))
def test_arithmetic_on_single_bits(expression, reference):
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).bool()
    assert_same(lanewise(expression, a, b), reference(a, b))


@cases(
    ("i * 3 - 50", lambda i: i * 3 - 50),
    ("i * i", lambda i: i * i),
    ("i // 32 + i % 32 * 1000", lambda i: i // 32 + i % 32 * 1000),
    ("i // 24 + i % 24 * 1000", lambda i: i // 24 + i % 24 * 1000),
    ("(i + 1) // 32", lambda i: (i + 1) // 32),
    ("(127 - i) // 32 + (127 - i) % 32", lambda i: (127 - i) // 32 + (127 - i) % 32),
    ("(i - 64) // 32", lambda i: towards_zero(i - 64, 32)),
    ("(i * 30000000).to(tl.int64)", lambda i: held([i * 30000000], I32).item()),
    ("i * 30000000 >= 0", lambda i: held([i * 30000000], I32).item() >= 0),
    ("(i * 2).to(tl.int8)", lambda i: held([i * 2], I8).item()),
    (
        "(i < 127) + 2 * (i <= 127) + 4 * (i > 0) + 8 * (i >= 0)",
        lambda i: 10 + (i < 127) + 4 * (i > 0),
    ),
)
def test_arithmetic_on_the_lanes_own_numbers(expression, reference):
    expected = torch.tensor([int(reference(i)) for i in range(128)])
    assert_same(lanewise(expression, expected), expected)


# Floats


def signed_extreme(function, zero):
    """torch gives either zero when the two differ only in sign."""
    return lambda a, b: torch.where(
        (a == 0) & (b == 0) & (a.signbit() != b.signbit()), zero, function(a, b)
    )


@cases(
    ("a + b", torch.add),
    ("a - b", torch.sub),
    ("a * b", torch.mul),
    ("a / b", torch.div),
    ("a % b", lambda a, b: torch.fmod(a.double(), b.double()).to(a.dtype)),
    ("-a", lambda a, b: -a),
    ("tl.abs(a)", lambda a, b: a.abs()),
    ("tl.maximum(a, b)", signed_extreme(torch.fmax, 0.0)),
    ("tl.minimum(a, b)", signed_extreme(torch.fmin, -0.0)),
    ("tl.maximum(a, b, tl.PropagateNan.ALL)", signed_extreme(torch.maximum, 0.0)),
    ("tl.minimum(a, b, tl.PropagateNan.ALL)", signed_extreme(torch.minimum, -0.0)),
    ("tl.clamp(a, -0.5, 2.0)", lambda a, b: torch.where(a.isnan(), -0.5, a.clamp(-0.5, 2))),
    ("tl.clamp(a, -0.5, 2.0, tl.PropagateNan.ALL)", lambda a, b: a.clamp(-0.5, 2)),
    ("tl.where(a < b, a, b)", lambda a, b: torch.where(a < b, a, b)),
)
def test_float_arithmetic_is_exact(expression, reference):
    for dtype in (F16, BF16, F32, F64):
        a, b = pairs(dtype)
        assert_same(lanewise(expression, a, b), reference(a, b))


@cases(F16, BF16, F32, F64)
def test_constants_keep_their_bits(dtype):
    for number in (0.1, -1e-3, 1 / 3, -inf):
        expression = f"tl.where(a == 0, tl.full([], float('{number}'), a.dtype), a)"
        expected = torch.tensor([number, 1], dtype=dtype)
        assert_same(lanewise(expression, torch.tensor([0, 1], dtype=dtype)), expected)


@cases()
def test_a_hint_on_a_constant_is_not_taken_for_its_value():
    function = written_by_hand(
        "%out: !tt.ptr<i32>",
        """%c = arith.constant {tt.divisibility = dense<16> : tensor<1xi32>} 48 : i32
        tt.store %out, %c : !tt.ptr<i32>
        tt.return""",
    )
    out = torch.zeros(1, dtype=I32)
    launching.run_function(function, 1, out)
    assert out.item() == 48


@cases(*elementwise.FLOAT_COMPARISONS)
def test_each_comparison_of_floats(predicate):
    function = written_by_hand(
        "%a: f32, %b: f32, %out: !tt.ptr<i8>",
        f"""%holds = arith.cmpf {predicate}, %a, %b : f32
        %byte = arith.extui %holds : i1 to i8
        tt.store %out, %byte : !tt.ptr<i8>
        tt.return""",
    )
    for a, b in itertools.product([-0.0, 0.0, 1.0, nan], repeat=2):
        out, unordered = torch.tensor([9], dtype=I8), math.isnan(a + b)
        launching.run_function(function, 1, a, b, out)
        expected = {"false": False, "true": True, "ord": not unordered, "uno": unordered}.get(
            predicate
        )
        if expected is None:
            expected = predicate[0] == "u" if unordered else getattr(operator, predicate[1:])(a, b)
        assert out.item() == expected


@cases(*itertools.product(["tl.fma", "lib.fma", "lib.fma_rn"], [F32, F64]))
def test_a_fused_product_is_not_rounded(name, dtype):
    a, b = numbers(2, 40, dtype=F64).div(3).to(dtype)
    exact = [Fraction(x) * Fraction(y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    lost = [float(x - Fraction(y)) for x, y in zip(exact, (a * b).tolist(), strict=True)]
    assert_same(lanewise(f"{name}(a, b, c)", a, b, -a * b), torch.tensor(lost, dtype=dtype))
    a, b = pairs(dtype)
    assert_same(lanewise(f"{name}(a, b, c)", a, torch.ones_like(a), b), a + b)


def limits(function, below, above):
    return lambda x: torch.where(x == inf, above, torch.where(x == -inf, below, function(x)))


def half_away(x):
    return (x.abs() + 0.5).floor().copysign(x)


BUILT_IN = ("ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin", "sqrt")
AS_IN_TORCH = (
    *BUILT_IN,
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "erfinv"),
    *("expm1", "lgamma", "log10", "log1p", "sinh", "tan", "tanh", "trunc"),
)
UNARY = {
    **{f"lib.{name}": getattr(torch, name) for name in AS_IN_TORCH},
    **{f"tl.{name}": getattr(torch, name) for name in BUILT_IN},
    "lib.cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "lib.cyl_bessel_i0": limits(torch.special.i0, inf, inf),
    "lib.cyl_bessel_i1": limits(torch.special.i1, -inf, inf),
    "lib.erfcx": torch.special.erfcx,
    "lib.exp10": lambda x: 10**x,
    "lib.j0": limits(torch.special.bessel_j0, 0.0, 0.0),
    "lib.j1": limits(torch.special.bessel_j1, 0.0, 0.0),
    "lib.y0": limits(torch.special.bessel_y0, nan, 0.0),
    "lib.y1": limits(torch.special.bessel_y1, nan, 0.0),
    "lib.nearbyint": torch.round,
    "lib.rint": torch.round,
    "lib.round": half_away,
    "lib.rcp_rn": torch.reciprocal,
    "lib.sqrt_rn": torch.sqrt,
    "lib.isinf": torch.isinf,
    "lib.isnan": torch.isnan,
    "lib.signbit": torch.signbit,
}
BINARY = {
    "lib.add_rn": torch.add,
    "lib.sub_rn": torch.sub,
    "lib.mul_rn": torch.mul,
    "lib.div_rn": torch.div,
    "lib.atan2": torch.atan2,
    "lib.copysign": torch.copysign,
    "lib.fmod": lambda a, b: torch.tensor(np.fmod(a.numpy(), b.numpy())),
    "lib.hypot": torch.hypot,
    "lib.pow": torch.pow,
}
ASSEMBLY = "tl.inline_asm_elementwise('{}', '{}', [{}], tl.float32, True, 1)".format


@cases(
    *[(f"{name}(a)", function, (F32, F64)) for name, function in UNARY.items()],
    *[(f"{name}(a, b)", function, (F32, F64)) for name, function in BINARY.items()],
    *[
        (f"lib.fast_{name}f(a)", getattr(torch, name), (F32,))
        for name in ("cos", "exp", "log", "log2", "sin")
    ],
    ("lib.fast_dividef(a, b)", torch.div, (F32,)),
    ("lib.finitef(a)", torch.isfinite, (F32,)),
    ("lib.isfinited(a)", torch.isfinite, (F64,)),
    (
        "lib.pow(a, tl.full([], 0.5, a.dtype))",
        lambda x: torch.where(x == -inf, inf, x.sqrt()),
        (F32,),
    ),
    ("lib.pow(a, tl.full([], -3, tl.int32))", lambda x: x**-3, (F32, F64)),
    ("lib.ldexp(a, tl.full([], 130, tl.int32))", lambda x: x * 2.0**130, (F32, F64)),
    ("tl.sqrt_rn(a)", torch.sqrt, (F32,)),
    ("tl.div_rn(a, b)", torch.div, (F32,)),
    (ASSEMBLY("rcp.approx.ftz.f32 $0, $1;", "=f,f", "a"), torch.reciprocal, (F32,)),
    (ASSEMBLY("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", "a, b, a"), lambda a, b: a * b + a, (F32,)),
)
def test_functions_are_within_two_units_of_float64(expression, reference, dtypes):
    for dtype in dtypes:
        inputs = pairs(dtype) if ", b" in expression else [torch.cat([edges(dtype), numbers(99)])]
        with np.errstate(all="ignore"):
            expected = reference(*[x.double() for x in inputs]).to(dtype)
        actual, info = lanewise(expression, *inputs), torch.finfo(dtype)
        relative = 2 * info.eps if dtype == F32 else 1e-14
        torch.testing.assert_close(actual, expected, rtol=relative, atol=info.tiny, equal_nan=True)
        if dtype == F32:
            alone = [lanewise(expression, *[x[i:][:1] for x in inputs]) for i in range(16, 48)]
            assert_same(torch.cat(alone), actual[16:48])


@cases(F32, F64)
def test_functions_that_give_neighbours_or_integers(dtype):
    a, b = pairs(dtype)
    assert_same(lanewise("lib.nextafter(a, b)", a, b), torch.nextafter(a, b))
    x = torch.tensor([0.5, -2.5, 3.5, 1e-40, 1e30, -inf, 0.0], dtype=dtype)
    low, high = torch.iinfo(I64).min, torch.iinfo(I64).max
    assert lanewise("lib.llrint(a)", x, to=I64).tolist() == [0, -2, 4, 0, high, low, 0]
    assert lanewise("lib.llround(a)", x, to=I64).tolist() == [1, -3, 4, 0, high, low, 0]
    assert lanewise("lib.ilogb(a)", x, to=I32).tolist() == [-1, 1, 1, -133, 99, 2**31 - 1, -(2**31)]


# Conversions


@cases((I8, I64), (U8, I32), (I64, I16), (U32, I64), (I32, U8), (I32, U64))
def test_integers_are_cut_or_extended(source, target):
    assert_same(lanewise("a", edges(source), to=target), held(edges(source).tolist(), target))


@cases(
    *[(F32, F16), (F32, BF16), (F64, F32), (F16, F64), (BF16, F32), (F16, BF16)],
    *[(E4M3, F16), (E5M2, F32), (I64, F32), (U64, F64), (U32, F32), (I8, BF16), (I32, F16)],
)
def test_conversions_to_floats_round_to_nearest(source, target):
    x = edges(source)
    assert_same(lanewise("a", x, to=target), x.to(target))


@cases()
def test_a_tie_goes_to_even_and_nothing_is_rounded_twice():
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-40, -1 - 2**-8 - 2**-40], dtype=F64)
    assert lanewise("a", x, to=BF16).tolist() == [1, 1 + 2**-6, 1 + 2**-7, -1 - 2**-7]


@cases(E4M3, E5M2)
def test_floats_of_eight_bits_saturate(dtype):
    x, most = torch.cat([edges(F32), numbers(99) * 300]), torch.finfo(dtype).max
    assert_same(lanewise("a", x, to=dtype), x.clamp(-most, most).to(dtype))


@cases((F16, "float16"), (BF16, "bfloat16"), (E5M2, "float8e5"))
def test_rounding_towards_zero(dtype, name):
    every = torch.arange(1 << 8 * dtype.itemsize - 1).to({1: I8, 2: I16}[dtype.itemsize])
    ladder = every.view(dtype).float()
    ladder = ladder[ladder.isfinite()]
    x = torch.cat([numbers(99), torch.tensor([1.0, -0.0, 1e-30, -3.4e38])])
    expected = ladder[torch.searchsorted(ladder, x.abs(), right=True) - 1].copysign(x)
    assert_same(
        lanewise(f"a.to(tl.{name}, fp_downcast_rounding='rtz')", x, to=dtype).float(), expected
    )


@cases((F32, I32, 0), (F32, U32, 0), (F16, I16, 0), (F32, I64, -(2**63)), (F64, U32, 2**31))
def test_conversions_to_integers_saturate(source, target, for_nan):
    x = torch.tensor([*FLOATS[:-1], 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 3e38], dtype=source)
    low, high = torch.iinfo(target).min, torch.iinfo(target).max
    expected = [int(min(max(each, low), high)) for each in x.tolist()]
    x = torch.cat([x, x.new_tensor([nan])])
    assert lanewise("a", x, to=target).tolist() == [*expected, for_nan]


@cases()
def test_a_float_saturates_at_16_bits_on_its_way_to_8():
    x = torch.tensor([-3.7, 127.0, 300.0, 1e9])
    assert lanewise("a", x, to=I8).tolist() == [-3, 127, 44, -1]


@cases((F32, I32, "int32"), (I16, BF16, "bfloat16"), (F64, I64, "int64"))
def test_a_bitcast_keeps_the_bits(source, target, name):
    x = edges(source)
    assert_same(lanewise(f"a.to(tl.{name}, bitcast=True)", x, to=target), x.view(target))


# Tiles


@triton.jit
def linear_recurrence(factor, term, next_factor, next_term):
    return factor * next_factor, term * next_factor + next_term


@triton.jit
def larger_by_branch(a, b):
    if a > b:  # noqa: SIM108
        larger = a
    else:
        larger = b * 2 // 2
    return larger


def recurrence(factors, terms):
    states = [terms[..., 0]]
    for i in range(1, terms.shape[-1]):
        states.append(states[-1] * factors[..., i] + terms[..., i])
    return torch.stack(states, -1)


@cases(
    ("tl.trans(a)", lambda a, b: a.mT),
    ("a.reshape(4, 2, 64).permute(2, 0, 1)", lambda a, b: a.view(3, 4, 2, 64).permute(0, 3, 1, 2)),
    ("a + tl.arange(0, 8)[:, None]", lambda a, b: a + torch.arange(8)[:, None]),
    (
        "a + tl.trans(tl.arange(0, 64)[:, None] * 2 + tl.arange(0, 8))",
        lambda a, b: a + torch.arange(64) * 2 + torch.arange(8)[:, None],
    ),
    ("tl.join(a, b)", lambda a, b: torch.stack([a, b], -1)),
    (
        "tl.join(a, tl.full([8, 64], p, tl.int32))",
        lambda a, b: torch.stack([a, a * 0 + torch.arange(3).view(3, 1, 1)], -1),
    ),
    ("tl.split(a.reshape(256, 2))[1]", lambda a, b: a.flatten(1)[:, 1::2]),
    ("tl.gather(a, b & 63, 1)", lambda a, b: a.gather(2, b.long() & 63)),
    ("tl.gather(a, b & 7, 0)", lambda a, b: a.gather(1, b.long() & 7)),
    ("tl.histogram(tl.ravel(a), 16)", lambda a, b: (a.view(3, -1, 1) == torch.arange(16)).sum(1)),
    (
        "tl.histogram(tl.ravel(a), 16, tl.ravel(b > 0))",
        lambda a, b: (a.masked_fill(b <= 0, -1).view(3, -1, 1) == torch.arange(16)).sum(1),
    ),
    ("tl.sum(a, 0)", lambda a, b: a.sum(1)),
    ("tl.max(a, 1)", lambda a, b: a.amax(2)),
    ("tl.argmin(a, 1)", lambda a, b: a.argmin(2)),
    ("a - tl.sum(b)", lambda a, b: a - b.sum((1, 2), keepdim=True)),
    ("a + tl.sum(tl.full([8], p, tl.int32))", lambda a, b: a + 8 * torch.arange(3).view(3, 1, 1)),
    ("a + tl.sum(b.reshape(1, 512), 1).item()", lambda a, b: a + b.sum((1, 2), keepdim=True)),
    ("tl.reduce(a, 1, larger_by_branch)", lambda a, b: a.amax(2)),
    ("tl.where(p == 1, a, b)", lambda a, b: torch.stack([b[0], a[1], b[2]])),
    ("tl.cumsum(a, 0)", lambda a, b: a.cumsum(1)),
    ("tl.cumsum(a, 1, reverse=True)", lambda a, b: a.flip(2).cumsum(2).flip(2)),
    ("tl.associative_scan((a, b), 1, linear_recurrence)[1]", recurrence),
    (
        "tl.associative_scan((a, b), 1, linear_recurrence, reverse=True)[1]",
        lambda a, b: recurrence(a.flip(2), b.flip(2)).flip(2),
    ),
    ("tl.sort(a, 1)", lambda a, b: a.sort(2).values),
    ("tl.flip(a, 1)", lambda a, b: a.flip(2)),
)
def test_operations_on_tiles(expression, reference):
    a, b = numbers(2, 3, 8, 64, dtype=I32)
    expected = reference(a, b).int()
    assert_same(tilewise(expression, expected, a, b), expected)


@cases("tl.sum(a, 0)", "tl.cumsum(a, 0)")
def test_sums_are_as_accurate_as_a_tree(expression):
    x = torch.full((1, 16384, 2), 0.1)
    expected = x.double().cumsum(1) if "cumsum" in expression else x.double().sum(1)
    actual = tilewise(expression, expected.float(), x)
    torch.testing.assert_close(actual.double(), expected, rtol=4e-7, atol=0)


@cases((F32, F32, ()), (BF16, F32, (2,)), (F16, F16, ()), (E4M3, F32, ()), (I8, I32, ()))
def test_a_matrix_product_is_accurate_whatever_torchs_settings(dtype, result, leading):
    a, b = numbers(3, *leading, 16, 32, dtype=dtype), numbers(3, *leading, 32, 32, dtype=dtype)
    c = numbers(3, *leading, 16, 32, dtype=result)
    expected = (a.double() @ b.double() + c).to(result)
    with torch.autocast("cpu"):
        actual = tilewise("tl.dot(a, b, c, out_dtype=c.dtype)", expected, a, b, c)
    assert_same(actual, expected)


@cases()
def test_philox_gives_its_published_answer():
    """For a counter and a key that are all zeros, as listed by its authors in Random123."""
    x = torch.zeros(1, dtype=I32)
    words = [lanewise(f"tl.randint4x(0, a)[{i}]", x, to=U32).item() for i in range(4)]
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@cases()
def test_random_floats_have_their_distribution():
    offsets = torch.arange(20_000, dtype=I32)
    uniform, normal = (lanewise(f"tl.{name}(7, a)", offsets, to=F32) for name in ("rand", "randn"))
    moments = [each.item() for x in (uniform, normal) for each in torch.var_mean(x)]
    assert moments == pytest.approx([1 / 12, 0.5, 1, 0], abs=0.03)


# Control flow


@triton.jit(noinline=True)
def collatz_step(x):
    if x % 2 == 0:
        return x // 2
    return 3 * x + 1


@triton.jit
def wandering(starts, out, visits):
    p = tl.program_id(0)
    x = tl.load(starts + p)
    tl.assume(p >= 0)
    if x < 0:
        return
    tl.device_assert(x >= 0, "a program that has returned is still running")
    steps = 0
    while x > 1:
        x = collatz_step(x)
        steps += 1
    total = tl.zeros([2], tl.int32)
    for i in range(steps, p, -2):
        if i % 3 == 0:
            total += tl.arange(0, 2) * i
        else:
            tl.store(visits + p, tl.load(visits + p) + 1)
    tl.debug_barrier()
    tl.device_print("total", total)
    tl.store(out + 2 * p + tl.arange(0, 2), total + steps)


@cases()
def test_each_program_takes_its_own_way():
    starts = [6, -1, 27, 1, 7, -5, 0, 9]
    out, visits = torch.full((8, 2), -1, dtype=I32), torch.zeros(8, dtype=I32)
    run(wandering, 8, torch.tensor(starts, dtype=I32), out, visits)
    for p, (x, steps) in enumerate(zip(starts, [8, 0, 111, 0, 16, 0, 0, 19], strict=True)):
        rounds = range(steps, p, -2)
        total = sum(i for i in rounds if i % 3 == 0)
        assert out[p].tolist() == ([-1, -1] if x < 0 else [steps, steps + total])
        assert visits[p] == sum(i % 3 != 0 for i in rounds)


@cases()
def test_branches_with_arguments_and_poison():
    function = written_by_hand(
        "%out: !tt.ptr<i32>",
        """%p = tt.get_program_id x : i32
        %one = arith.constant 1 : i32
        %nothing = ub.poison : i32
        %first = arith.cmpi slt, %p, %one : i32
        cf.cond_br %first, ^last(%one, %nothing : i32, i32), ^double(%p : i32)
        ^last(%value: i32, %unused: i32):
        %place = tt.addptr %out, %p : !tt.ptr<i32>, i32
        tt.store %place, %value : !tt.ptr<i32>
        tt.return
        ^double(%x: i32):
        %twice = arith.addi %x, %x : i32
        cf.br ^last(%twice, %x : i32, i32)""",
    )
    out = torch.zeros(3, dtype=I32)
    launching.run_function(function, 3, out)
    assert out.tolist() == [1, 2, 4]


@cases()
def test_concatenation_keeps_every_lane():
    a, b = numbers(2, 3, 8)
    expected = torch.cat([a, b], 1)
    actual = tilewise("tl.cat(a, b, can_reorder=True)", expected, a, b)
    assert_same(actual.sort().values, expected.sort().values)


@triton.jit
def numbering(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + place, 1000 * tl.num_programs(2) + 100 * z + 10 * y + x)


@cases(*[((3, 4, 5), lanes) for lanes in (1, 2, 7, 25, 1000)], ((3, 0, 5), 1000))
def test_every_program_of_the_grid_runs_in_batches_of_any_size(grid, lanes):
    out = torch.zeros(60, dtype=I32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pytest_inductor_accuracy.emulation.evaluator.launch.BATCH_LANES", lanes)
        run(numbering, grid, out)
    ids = itertools.product(*map(range, reversed(grid)))
    assert out[out > 0].tolist() == [5000 + 100 * z + 10 * y + x for z, y, x in ids]


@cases(True, -5, 2**40, 2**64 - 1, 0.1)
def test_scalar_arguments(number):
    dtype = {True: torch.bool, 2**64 - 1: U64, 0.1: F32}.get(number, I64)
    out = torch.empty(1, dtype=dtype)
    run(kernel_from("out, x", "tl.store(out, x)"), 1, out, number)
    assert_same(out, torch.tensor([number], dtype=dtype))


# Memory


@cases(
    ("add", I32, operator.add),
    ("add", F32, operator.add),
    ("add", BF16, operator.add),
    ("and", I32, operator.and_),
    ("or", I64, operator.or_),
    ("xor", I32, operator.xor),
    ("max", I32, max),
    ("min", I64, min),
    ("max", U32, max),
    ("min", U32, min),
    ("max", F32, max),
    ("xchg", F32, lambda old, x: x),
    ("cas", I32, lambda old, x: x if old == 0 else old),
)
def test_atomics_apply_one_lane_after_another(name, dtype, reference):
    places, x = numbers(48, dtype=I32) % 5, numbers(48, dtype=I32).to(dtype)
    memory, seen = [torch.zeros((), dtype=dtype).item()] * 5, []
    for place, each in zip(places.tolist(), x.tolist(), strict=True):
        seen.append(memory[place])
        memory[place] = torch.tensor(reference(memory[place], each), dtype=dtype).item()
    operands = "x * 0, x" if name == "cas" else "x"
    call = f"tl.atomic_{name}(out + tl.load(places + i), {operands})"
    for line in (call, f"tl.store(found + i, {call})"):
        lines = "i = tl.program_id(0) * 16 + tl.arange(0, 16)", "x = tl.load(xs + i)", line
        out, found = torch.zeros(5, dtype=dtype), torch.zeros(48, dtype=dtype)
        run(kernel_from("out, places, xs, found", *lines), 3, out, places, x, found)
        assert out.tolist() == memory
    # Triton makes two atomics of a maximum of floats, one for each sign.
    assert found.tolist() == seen or (name, dtype) == ("max", F32)


@cases(
    ("tl.load(A + 63 - i)", lambda a, b, i: a.flip(0)),
    ("tl.load(A + i * i % 64, i % 3 == 0, b)", lambda a, b, i: a[i * i % 64].where(i % 3 == 0, b)),
    ("tl.load(A + i + 5, i < 59)", lambda a, b, i: torch.cat([a[5:], a[:5] * 0])),
    ("tl.load(A + i - 5, i >= 5, 7)", lambda a, b, i: torch.cat([a[:5] * 0 + 7, a[:-5]])),
    ("tl.load(A + 3, volatile=True) + b", lambda a, b, i: a[3] + b),
    ("tl.load(A + (a & 31) + 9 + (b & 15))", lambda a, b, i: a[(a & 31) + 9 + (b & 15)]),
    ("tl.load(tl.where(a > b, A + i, B + 1))", lambda a, b, i: a.where(a > b, b[1])),
    ("tl.load((A + 1).to(tl.pointer_type(tl.int8)) + i)", lambda a, b, i: a[1:17].view(I8)),
    (
        "tl.load((A + i * i % 64).to(tl.pointer_type(tl.int8)))",
        lambda a, b, i: a[i * i % 64].to(I8),
    ),
    ("tl.load((B.to(tl.int64) + 4 * i).to(A.dtype))", lambda a, b, i: b),
    ("(B + i).to(tl.int64) - A.to(tl.int64)", lambda a, b, i: 256 + 4 * i),
)
def test_loads_through_every_kind_of_pointer(expression, reference):
    a, b = numbers(2, 64, dtype=I32)
    assert_same(lanewise(expression, a, b), reference(a, b, torch.arange(64)).int())


@triton.jit
def shifted_copy(source, target, rows, columns, PADDING: tl.constexpr):
    reading = tl.make_tensor_descriptor(source, [rows, columns], [24, 1], [8, 8], PADDING)
    writing = tl.make_tensor_descriptor(target, [rows, columns], [24, 1], [8, 8])
    row, column = tl.program_id(0) * 8, tl.program_id(1) * 8
    writing.store([row, column], reading.load([row - 1, column + 8]))


@cases(("zero", 0.0), ("nan", nan))
def test_a_descriptor_pads_its_loads_and_cuts_its_stores(padding, fill):
    source, target = numbers(10, 24, dtype=F16), torch.ones(10, 24, dtype=F16)
    expected = target.clone()
    expected[:, :20] = fill
    expected[1:, :12] = source[:-1, 8:20]
    run(shifted_copy, (2, 3), source, target, 10, 20, PADDING=padding)
    assert_same(target, expected)


# The tables


@cases()
def test_approximate_division():
    a, b = pairs(F32)
    has_it = hasattr(ir.builder, "create_approx_divf")
    assert_same(lanewise("tl.fdiv(a, b, approx=True)" if has_it else "tl.fdiv(a, b)", a, b), a / b)


def test_every_entry_of_the_tables_is_exercised():
    launching.EXERCISED.clear()
    for case in CASES:
        case()
    entries = {
        *batch.INSTRUCTIONS,
        *libdevice.FUNCTIONS,
        *libdevice.ASSEMBLY,
        *elementwise.INTEGER_COMPARISONS,
        *elementwise.FLOAT_COMPARISONS,
        *atomics.CHANGES.keys() - {"CAS"},
    }
    # Triton 3.9 made instructions of the inline assembly that orders launches.
    if hasattr(ir.builder, "create_grid_dependency_wait"):
        entries -= {each for each in entries if each.startswith("griddepcontrol")}
    else:
        entries -= {each for each in entries if each.startswith(("tt.grid_", "tt.approx_"))}
    assert entries - launching.EXERCISED == set()


@triton.jit
def doubled(x):
    return x * 2


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("lib.add_rz(a, a)", "the libdevice function __nv_fadd_rz"),
        (ASSEMBLY("ex2.approx.f32 $0, $1;", "=f,f", "a"), "the inline assembly 'ex2.approx.f32"),
        ("tl.map_elementwise(doubled, a)", "the instruction tt.map_elementwise"),
        ("tl.load((A.to(tl.int64) * 0 + 64).to(A.dtype)) + a", "outside the kernel's arguments"),
        ("tl.load((A.to(tl.pointer_type(tl.int8)) + 1).to(A.dtype)) + a", "no multiple of 4"),
    ],
)
def test_what_we_lack_is_named(expression, named):
    with pytest.raises(Unsupported, match=named):
        lanewise(expression, torch.ones(4))


def test_a_constant_whose_lanes_differ_is_not_taken_for_its_first():
    with pytest.raises(Unsupported, match="lanes differ"):
        written_by_hand("", "%c = arith.constant dense<[1, 2]> : tensor<2xi32>\ntt.return")


def test_a_descriptor_from_the_host_is_refused():
    with pytest.raises(Unsupported, match="made on the host"):
        written_by_hand("%d: !tt.tensordesc<8x8xf32>", "tt.return")


def test_arguments_that_do_not_fit_are_refused():
    function = function_of(numbering, torch.zeros(1, dtype=I32))
    with pytest.raises(TypeError, match="has 1 parameters, but was given 0"):
        launching.run_function(function, 1)
    with pytest.raises(TypeError, match="must be a tensor"):
        launching.run_function(function, 1, 3)
    with pytest.raises(Unsupported, match="not in the CPU's memory"):
        launching.run_function(function, 1, torch.zeros(1, dtype=I32, device="meta"))
