"""A model for each way in which a cell can fail, and for each kind of caution on a pass.

Tests copy this file into a project as test_models.py. tests/released/71b5975 was recorded with it.
"""

import itertools
import os
import re
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config, lowering
from torch._inductor.graph import GraphLowering

from pytest_inductor_accuracy import Workload, accuracy_model

aten = torch.ops.aten
compiling = torch.compiler.is_compiling
# The options of each run, by the first word of its models' names.
RUNS = {
    "plain": ["--backend=eager"],
    "kernel": ["--stock-build"],
    "whole": ["--backend=eager", "--fullgraph"],
    "harness": ["--backend=eager", "--protocol=upstream"],
    "bits": ["--backend=eager", "--bitwise=eager,batch"],
    "varied": ["--backend=eager", "--explore"],
}
cell = accuracy_model(shape="static", wrapper="default", dtype="float32")
training_cell = accuracy_model(shape="static", wrapper="default", dtype="float32", mode="training")


def of(function, **more):
    return Workload(function, (torch.randn(4, 8),), **more)


def raising(error):
    raise error


@cell
def plain_right():
    breaks = "GRAPH_BREAK" in os.environ

    def model(x):
        x = x.sin()
        if breaks:
            torch._dynamo.graph_break()
        return x.cos()

    return of(model)


@cell
def plain_wrong_output():
    return of(lambda x: {"two words": x * (1.01 if compiling() else 1)})


@cell
def plain_wrong_integers():
    return of(lambda x: x.argmax(1) + compiling())


@cell
def plain_wrong_input():
    return of(lambda x: x.add_(1 + compiling()).shape[0])


@training_cell
def plain_wrong_gradient():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) + compiling() * (self.bias - self.bias.detach())

    return of(Net(8, 2))


@cell
def plain_wrong_state():
    class Net(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean.add_(1 + compiling())
            return x * 2

    return of(Net(8))


@cell
def plain_not_a_number():
    return of(lambda x: x * (torch.nan if compiling() else 1))


@cell
def plain_other_dtype():
    return of(lambda x: x.sin().double() if compiling() else x.sin())


@cell
def plain_extra_alias():
    return of(lambda x: x.view(-1) if compiling() else x.flatten().clone())


@cell
def plain_lost_alias():
    return of(lambda x: x.flatten().clone() if compiling() else x.view(-1))


@cell
def plain_more_yields():
    def program(model, x):
        y, extra = model(x)
        yield from [y] * (2 + extra)

    def model(x):
        return x.sin(), compiling()

    return of(model, program=program)


@cell
def plain_compiler_raises_instead():
    def program(model, x):
        yield model(x)
        try:
            yield model(x[0])[100]
        except Exception as error:
            yield error

    def only_matrices(graph, inputs):
        return graph if inputs[-1].ndim == 2 else raising(OSError("no"))

    def compile(model):
        return torch.compile(model, backend=only_matrices, dynamic=False)

    return of(lambda x: x.sin(), program=program, compile=compile)


@cell
def plain_compiled_run_raises():
    return of(torch.sin, compile=lambda _: lambda x: raising(ValueError("buf3 has size [4, 8]")))


@cell
def plain_bare_error():
    return of(torch.sin, compile=lambda _: lambda x: raising(AssertionError()))


@cell
def plain_recompile_limit():
    torch._dynamo.config.recompile_limit = 2
    later = [(torch.randn([2] * rank),) for rank in (1, 3, 4)]
    return of(lambda x: x.sin(), more_inputs=later)


@cell
def plain_no_graph():
    return of(torch.compiler.disable(lambda x: x.sin()))


@cell
def plain_builder_raises():
    raise KeyError("weights")


@cell
def plain_builder_returns_nothing():
    return None


@cell
def plain_bare_inputs():
    return Workload(torch.sin, torch.randn(3))


@cell
def plain_compile_returns_a_number():
    return of(torch.sin, compile=lambda model: 3)


@cell
def plain_program_returns():
    return of(torch.sin, program=lambda model, x: model(x))


@cell
def plain_outside_optimizer():
    optimizer = torch.optim.SGD(nn.Linear(8, 2).parameters())
    return of(torch.sin, program=lambda model, x: iter([optimizer]))


@cell
def plain_eager_raises():
    return of(nn.Linear(3, 2))


@cell
def plain_yields_nothing():
    return of(torch.sin, program=lambda model, x: iter([]))


@cell
def plain_all_nan():
    return of(lambda x: x * torch.nan)


@cell
def plain_no_numbers():
    return of(lambda x: None)


@training_cell
def plain_nothing_trained():
    return of(torch.sin)


@training_cell
def plain_program_trains_nothing():
    return of(nn.Linear(8, 2), program=lambda model, x: iter([model(x)]))


CALLS = itertools.count(1)


@cell
def plain_unsteady():
    return of(lambda x: x * next(CALLS))


@cell
def plain_unsteady_shape():
    return of(lambda x: x.repeat(next(CALLS), 1))


@cell
def plain_second_run_raises():
    return of(lambda x: x * [1, 1, 1][next(CALLS)])


@cell
def plain_killed():
    return of(torch.sin, compile=lambda model: os.kill(os.getpid(), signal.SIGABRT))


@cell
def plain_exits():
    os._exit(3)


@cell
def plain_only_integers():
    return of(lambda x: x.argmax(1))


@cell
def plain_mostly_eager():
    rest = torch.compiler.disable(lambda x: x.sin().cos().tanh())
    return of(lambda x: rest(x * 2))


@cell
def whole_break():
    def model(x):
        torch._dynamo.graph_break()
        return x.sin()

    return of(model, compile=torch.compile)


@cell
def harness_wrong_output():
    return of(lambda x: x * (2 if compiling() else 1))


@cell
def harness_unsteady():
    return of(lambda x: x * next(CALLS))


@cell
def bits_unlike_eager():
    return of(lambda x: x.nextafter(2 * x) if compiling() else x.clone())


@cell
def bits_by_batch():
    return of(lambda x: x * (1 + 2**-22 * len(x)))


@cell
def varied_transposed():
    return of(lambda x: x * (1.1 if compiling() and not x.is_contiguous() else 1))


def damped(x):
    """Its tanh hardly reaches the output, so a fault there passes end to end."""
    return x + 1e-5 * torch.mm(x.tanh(), torch.eye(8))


@pytest.fixture
def plant():
    """Enters a patch for as long as the cell runs."""
    yield lambda patch: patch.start()
    mock.patch.stopall()


def wrong_tanh(factor):
    right = lowering.lowerings[aten.tanh.default]
    wrong = {aten.tanh.default: lambda x: lowering.mul(right(x), factor)}
    return mock.patch.dict(lowering.lowerings, wrong)


@cell
def kernel_wrong_kernel(plant):
    plant(wrong_tanh(1.02))
    return of(damped)


@cell
def kernel_wrong_kernel_and_output(plant):
    plant(wrong_tanh(1.02))
    return of(lambda x: x.tanh())


@cell
def kernel_stray_write(plant):
    original = GraphLowering._compile_to_module_lines

    def with_a_stray_write(graph, wrapper):
        name = re.search(r"^(cpp_\w*tanh\w*) = ", wrapper.value, re.M)[1]
        stray = "__import__('ctypes').memset(out.data_ptr() + out.nbytes, 0, 6)"
        faulty = f"def {name}(x, out, *rest, kernel={name}):\n  kernel(x, out, *rest)\n  {stray}"
        wrapper.value = wrapper.value.replace("del async_compile", f"del async_compile\n{faulty}")
        return original(graph, wrapper)

    plant(mock.patch.object(GraphLowering, "_compile_to_module_lines", with_a_stray_write))
    return of(damped)


@cell
def kernel_wrong_rewrite(plant):
    def scale(final):
        for node in final.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, 2.00001)

    plant(mock.patch.object(config, "post_grad_custom_post_pass", scale))
    return of(lambda x: x.tanh() * 2.0)
