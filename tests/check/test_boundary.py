"""An error is the compiler's if it comes out of its code, and ours if it comes out of ours."""

import pkgutil
from unittest import mock

import pytest
import torch

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.core.result import Status
from tests.checking import check, mlp, randn

PACKAGE = "pytest_inductor_accuracy"
# From Dynamo to the loading of the generated code. Our hooks are on the stack of all but the first.
STAGES = [
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step",
    "torch._dynamo.output_graph:OutputGraph._call_user_compiler",
    "torch._inductor.compile_fx:_recursive_pre_grad_passes",
    "torch._inductor.compile_fx:_recursive_joint_graph_passes",
    "torch._inductor.compile_fx:min_cut_rematerialization_partition",
    "torch._inductor.compile_fx:_recursive_post_grad_passes",
    "torch._inductor.graph:GraphLowering.call_function",
    "torch._inductor.graph:GraphLowering.run_node",
    "torch._inductor.scheduler:Scheduler.fuse_nodes",
    "torch._inductor.scheduler:Scheduler.free_buffers",
    "torch._inductor.ir:ExternKernelOut.codegen",
    "torch._inductor.codegen.cpp:CppScheduling.codegen_node",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_kernel_call",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate",
    "torch._inductor.async_compile:AsyncCompile.wait",
    "torch._inductor.output_code:CompiledFxGraph.__init__",
    "torch._inductor.output_code:CompiledFxGraph.__call__",
    "torch._inductor.select_algorithm:extern_kernels.addmm",
]
HOOKS = [
    *(
        f"kernels.planning.hooks:Hooks.{name}"
        for name in (
            *("_compile_graph", "_lower_graph", "_lower_node", "_generate_code", "_call_external"),
            *("_schedule_node", "_free_buffers", "_call_generated", "_create_graph", "_load"),
        )
    ),
    "kernels.planning.recording:Recording.remove_marks",
    "compiler.dynamo:_operators_in",
    "compiler.dynamo:_graph_break",
    "compiler.dynamo:Census._counting",
    "compiler.compiler_state:counters",
    "compiler.compiler_state:generated_kernels",
    "kernels.kernel_check:KernelCheck._note_call",
    "kernels.watching.watch:Watch.__init__",
    "kernels.watching.tally:Tally.count",
    "kernels.watching.memory:guarded",
    "kernels.watching.memory:release",
]


def planted_in(place):
    owner, _, name = place.replace(":", ".").rpartition(".")

    def broken(*args, **kwargs):
        raise ValueError("planted")

    return mock.patch.object(pkgutil.resolve_name(owner), name, broken)


def with_a_break():
    net = mlp()

    def model(x):
        hidden = net(x)
        torch._dynamo.graph_break()
        return hidden.sin()

    return model


def catching(model, x):
    try:
        yield model(x)
    except Exception as error:
        yield error


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_in_a_stage_of_the_compiler_is_the_compilers(stage):
    with planted_in(stage):
        result = check(mlp(), randn(4, 8), backend="inductor", mode="training")
    assert result.status is Status.FAIL_TO_RUN, result.reason
    assert "planted" in result.detail


@pytest.mark.parametrize("program", [None, catching])
@pytest.mark.parametrize("hook", HOOKS)
def test_an_error_in_a_hook_is_ours_even_if_the_program_catches_it(hook, program):
    with planted_in(f"{PACKAGE}.{hook}"):
        result = check(with_a_break(), randn(4, 8), backend="inductor", program=program)
    assert result.status is Status.INFRA_ERROR, result.reason
    assert result.reason.startswith("the check itself failed")
    assert "planted" in result.detail


@pytest.mark.parametrize(
    ("hook", "variant"),
    [
        ("kernels.planning.plain_graph:remember", {"freezing": True}),
        ("compiler.claims:_count_constants", {"freezing": True}),
        ("check.runs.exported:_layout", {"export": True}),
    ],
)
def test_an_error_in_a_hook_of_a_variant_is_ours(hook, variant):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.ReLU())
    with planted_in(f"{PACKAGE}.{hook}"):
        result = check(model, randn(2, 3, 4, 4), backend="inductor", **variant)
    assert result.status is Status.INFRA_ERROR, result.reason


def test_a_private_name_that_torch_has_lost_is_not_the_compilers_fault(monkeypatch):
    monkeypatch.delattr(torch._dynamo, "maybe_mark_dynamic")
    assert check(mlp(), randn(4, 8), shape="dynamic").status is Status.INFRA_ERROR


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("torch._dynamo.maybe_mark_dynamic", {"shape": "dynamic"}),
        ("torch._inductor.aoti_compile_and_package", {"wrapper": "aoti"}),
        ("torch.export.export", {"wrapper": "aoti"}),
    ],
)
def test_a_function_of_torch_with_other_parameters_is_not_the_compilers_fault(
    monkeypatch, name, config
):
    monkeypatch.setattr(name, lambda *, renamed: None)
    result = check(mlp(), randn(4, 8), backend="inductor", **config)
    assert result.status is Status.INFRA_ERROR and "takes other arguments" in result.reason


def test_an_earlier_error_that_the_caller_is_handling_takes_no_blame():
    def broken(graph, inputs):
        raise ValueError("the backend is broken")

    def run():
        assert_compiles_accurately(mlp(), (randn(4, 8),), backend=broken)

    try:
        run()
    except AssertionError:
        with pytest.raises(AssertionError, match=r"^fail_to_run"):
            run()
    else:
        pytest.fail("a broken backend passed")


def test_upstreams_comparison_with_other_parameters_is_not_a_wrong_result(monkeypatch):
    monkeypatch.setattr(torch._dynamo.utils, "same", lambda first, second: True)
    assert check(mlp(), randn(4, 8), protocol="upstream").status is Status.INFRA_ERROR


@pytest.mark.parametrize("part", ["loss", "compile", "program"])
def test_an_error_in_a_function_of_the_users_is_theirs(part):
    def broken(*args):
        raise ValueError("planted")

    result = check(mlp(), randn(4, 8), mode="training", **{part: broken})
    assert result.status is (Status.FAIL_TO_RUN if part == "compile" else Status.EAGER_1ST_RUN_FAIL)
