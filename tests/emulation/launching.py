"""Takes a `@triton.jit` kernel through Triton's front end, and runs it with the evaluator."""

import functools
import linecache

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

tl = triton.language
H100 = GPUTarget("cuda", 90, 32)
needs_recent_triton = pytest.mark.skipif(
    not hasattr(ir.operation, "get_int_attr"), reason="this Triton's bindings are too old"
)
# The names, and the attributes that are words, of the instructions in each kernel that has run.
EXERCISED = set()


@functools.cache
def kernel_from(parameters, *lines, helpers=()):
    """A kernel with these lines as its body. `helpers` are the functions that they may call."""
    source = f"def kernel({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"<kernel {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"tl": tl, "lib": tl.extra.cuda.libdevice, "__name__": __name__}
    scope |= {each.__name__: each for each in helpers}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def new_context():
    context = ir.context()
    ir.load_dialects(context)
    make_backend(H100).load_dialects(context)
    return context


@functools.cache
def _read(kernel, types, constants):
    backend, context, constants = make_backend(H100), new_context(), dict(constants)
    options = backend.parse_options({"debug": True, "sanitize_overflow": False})
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    signature = dict(zip(kernel.arg_names, types, strict=False))
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    module = source.make_ir(H100, options, *hooks, context)
    return read(backend.make_ttir(module, {}, options, H100.arch))


def function_of(kernel, *arguments, **constants):
    return _read(kernel, tuple(map(mangle_type, arguments)), tuple(constants.items()))


def run_function(function, grid, *arguments):
    """`grid` is a number of programs, or a tuple of up to three."""
    grid = grid if isinstance(grid, tuple) else (grid,)
    launch(function, arguments, (*grid, 1, 1)[:3])
    for instruction in walk(function.body):
        EXERCISED.add(instruction.name)
        EXERCISED.update(each for each in instruction.attributes.values() if isinstance(each, str))


def run(kernel, grid, *arguments, **constants):
    run_function(function_of(kernel, *arguments, **constants), grid, *arguments)


def assert_same(actual, expected):
    """Equal, with the same signs of zero. Any NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | actual.isnan())
    else:
        assert actual.tolist() == expected.tolist()
