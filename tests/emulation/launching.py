"""Takes a `@triton.jit` kernel through Triton's front end, and runs it with the evaluator."""

import functools

import pytest
import torch

triton = pytest.importorskip("triton")

from triton._C.libtriton import ir  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from pytest_inductor_accuracy.emulation.evaluator.launch import launch  # noqa: E402
from pytest_inductor_accuracy.emulation.evaluator.reading import read  # noqa: E402
from pytest_inductor_accuracy.emulation.evaluator.ttir import walk  # noqa: E402

H100 = GPUTarget("cuda", 90, 32)
needs_attributes = pytest.mark.skipif(
    not hasattr(ir.operation, "get_int_attr"), reason="this Triton's bindings are too old"
)
# The names and attributes of the instructions in each kernel that has run to its end.
EXERCISED = set()


def module_of(kernel, signature, constants):
    backend, context = make_backend(H100), ir.context()
    options = backend.parse_options({"debug": True, "sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    module = source.make_ir(H100, options, *hooks, context)
    return backend.make_ttir(module, {}, options, H100.arch)


@functools.cache
def _read(kernel, types, constants):
    return read(
        module_of(kernel, dict(zip(kernel.arg_names, types, strict=False)), dict(constants))
    )


def function_of(kernel, *arguments, **constants):
    types = tuple(mangle_type(each) for each in arguments)
    return _read(kernel, types, tuple(constants.items()))


def run(kernel, grid, *arguments, **constants):
    """`grid` is a number of programs, or a tuple of up to three."""
    function = function_of(kernel, *arguments, **constants)
    grid = grid if isinstance(grid, tuple) else (grid,)
    launch(function, arguments, (*grid, 1, 1)[:3])
    for instruction in walk(function.body):
        EXERCISED.add(instruction.name)
        EXERCISED.update(each for each in instruction.attributes.values() if isinstance(each, str))


def assert_same(actual, expected):
    """Equal, with the same signs of zero. Any NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | actual.isnan())
    else:
        assert actual.tolist() == expected.tolist()
