"""What a launch of one of Inductor's kernels can do wrong, and whose fault each thing is."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention.flex_attention import flex_attention

from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.emulation import triton_kernel, tuning
from tests.checking import randn
from tests.emulation.cells import editing_kernels, emulated

LOAD, STORE = "tl.load(in_ptr0 + (x0), xmask)", "tl.store(out_ptr0 + (x0), tmp1, xmask)"
SIZE = 3000


def with_edit(old, new, **config):
    with editing_kernels(old, new):
        return emulated(torch.neg, randn(SIZE), **config)


@pytest.mark.parametrize("kernel_check", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        # The lanes that are read in excess are never stored, so every value is right.
        (LOAD, "tl.load(in_ptr0 + (x0))", FailureKind.STRAY_READ, "reads out of bounds of in_ptr0"),
        (", tmp1, xmask)", ", tmp1)", FailureKind.STRAY_WRITE, "writes out of bounds of out_ptr0"),
        # In the order of the programs, the right value is written last.
        (
            STORE,
            f"tl.store(out_ptr0 + {SIZE - 1} + 0 * x0, 0.0, x0 == 0)\n    {STORE}",
            FailureKind.RACE,
            "has a race on out_ptr0",
        ),
    ],
    ids=["read", "write", "race"],
)
def test_an_access_without_a_defined_result_fails_and_names_the_kernel(
    old, new, kind, words, kernel_check
):
    result = with_edit(old, new, kernel_check=kernel_check)
    assert (result.status, result.failure.kind) == (Status.FAIL_ACCURACY, kind)
    assert result.kernel == "triton_poi_fused_neg_0" and words in result.reason


def test_an_argument_that_breaks_a_promise_of_alignment_fails():
    run = CachingAutotuner._interpret_args_grid

    def shifted(tuner, args, config):
        return run(tuner, (torch.cat([args[0][:1], args[0]])[1:], *args[1:]), config)

    with mock.patch.object(CachingAutotuner, "_interpret_args_grid", shifted):
        result = emulated(torch.neg, randn(SIZE))
    assert result.failure.kind is FailureKind.MISALIGNED and "in_ptr0" in result.reason


def configurations():
    launched = []
    launch = triton_kernel.TritonKernel.launch

    def noting(kernel, arguments, grid):
        launched.append(SIZE // grid[0])
        launch(kernel, arguments, grid)

    with mock.patch.object(triton_kernel.TritonKernel, "launch", noting):
        assert emulated(torch.neg, randn(SIZE)).status is Status.PASS
    return launched


def test_each_configuration_runs_once_at_a_size_and_the_first_from_then_on():
    first, second, *later = configurations()
    assert first != second and set(later) == {first}


@pytest.mark.parametrize("block", [128, 256])
def test_a_fault_in_any_one_configuration_is_found(block):
    wrong = f"tl.store(out_ptr0 + (x0), tmp1 * (1.01 if XBLOCK == {block} else 1.0), xmask)"
    result = with_edit(STORE, wrong)
    assert (result.status, result.kernel) == (Status.FAIL_ACCURACY, "triton_poi_fused_neg_0")


def test_a_stray_read_in_a_later_configuration_names_it():
    result = with_edit(LOAD, "tl.load(in_ptr0 + (x0), xmask | (XBLOCK == 128))")
    assert result.failure.kind is FailureKind.STRAY_READ and "with XBLOCK=128" in result.reason


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_result_without_a_reference_is_held_to_that_of_the_first_configuration():
    inputs = [randn(1, 1, 128, 16, seed=seed).requires_grad_() for seed in range(3)]
    with editing_kernels("= tl.sum(", "= (1.0 if XBLOCK == 1 else 1.01) * tl.sum("):
        result = emulated(flex_attention, *inputs, mode="training")
    assert result.kernel.startswith("triton_per_") and "first configuration" in result.reason


@triton.autotune([triton.Config({"WIDTH": 64}), triton.Config({"WIDTH": 32})], key=[])
@triton.jit
def add_rows(rows, sums, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    tl.store(sums + row, tl.sum(tl.load(rows + row * 64 + tl.arange(0, WIDTH))))


def test_configurations_of_an_own_kernel_that_disagree_are_noted_and_no_choice_is_kept():
    def model(x):
        sums = x.new_empty(len(x))
        add_rows[(len(x),)](x.sin(), sums)
        return sums.cos()

    result = emulated(model, randn(4, 64))
    assert result.status is Status.PASS and result.kernel_coverage < 1
    assert any("other values" in note and "WIDTH=32" in note for note in result.notes)
    assert not add_rows.cache and "do_bench" not in vars(add_rows)


def test_configurations_beyond_the_limit_are_left_out():
    with mock.patch.object(tuning, "MOST_CONFIGURATIONS", 1):
        result = with_edit(LOAD, "tl.load(in_ptr0 + (x0), (XBLOCK == 128) | xmask)")
    assert result.status is Status.PASS


def test_an_instruction_that_we_lack_is_named_and_blames_nobody():
    assembly = 'tl.inline_asm_elementwise("neg.f32 $0, $1;", "=f,f", [tmp0], tl.float32, True, 1)'
    result = with_edit("-tmp0", assembly)
    assert result.status is Status.INFRA_ERROR and "neg.f32" in result.reason


def test_a_kernel_that_only_the_assembler_refuses_fails_to_run():
    assembly = 'tl.inline_asm_elementwise("nothing $0, $1;", "=f,f", [tmp0], tl.float32, True, 1)'
    result = with_edit("-tmp0", assembly)
    assert result.status is Status.FAIL_TO_RUN and "PTXAS" in result.reason


def test_a_kernel_that_needs_too_much_shared_memory_fails_to_run():
    with mock.patch.object(triton_kernel.H100, "shared_memory_per_block_optin", 0):
        result = emulated(lambda x: x.cos().sum(), randn(SIZE))
    assert result.status is Status.FAIL_TO_RUN and "shared memory" in result.reason


def test_a_failed_assertion_and_too_large_a_grid_fail_to_run():
    result = with_edit(STORE, f'tl.device_assert(x0 < 9, "too far")\n    {STORE}')
    assert result.status is Status.FAIL_TO_RUN and "too far" in result.reason
    run = CachingAutotuner._interpret_args_grid
    with mock.patch.object(
        CachingAutotuner, "_interpret_args_grid", lambda *args: (run(*args)[0], (1, 70000, 1))
    ):
        result = emulated(torch.neg, randn(SIZE))
    assert result.status is Status.FAIL_TO_RUN and "(1, 70000, 1)" in result.reason
