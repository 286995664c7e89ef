"""The code is CUDA's, eager is a fair reference for it, and the process is left as it was."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import lowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check import proof
from pytest_inductor_accuracy.compiler.card_patches import CardPatch
from pytest_inductor_accuracy.core.notes import CautionKind, is_caution
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.emulation.cuda import cudas_operators
from tests.check.faults import wrong_lowering
from tests.checking import mlp, randn
from tests.emulation.cells import editing_kernels, emulated, generated_code

aten = torch.ops.aten


def assert_passes_with_all_checked(result):
    assert (result.status, result.kernel_coverage) == (Status.PASS, 1), result.reason
    assert not [note for note in map(str, result.notes) if "were not checked" in note]


@pytest.mark.parametrize(
    ("mode", "dtype", "shape"),
    [
        ("inference", "float32", "dynamic"),
        ("inference", "float16", "static"),
        ("training", "bfloat16", "static"),
        ("training", "amp_bf16", "dynamic"),
        ("training", "amp_fp16", "static"),
    ],
)
def test_a_model_gets_only_triton_kernels_and_all_are_checked(mode, dtype, shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.LayerNorm(16))
    with generated_code() as sources:
        result = emulated(model, randn(6, 8), mode=mode, dtype=dtype, shape=shape)
    assert_passes_with_all_checked(result)
    assert result.reference == "fp64" and result.counters["triton_launches"]
    assert any(note.startswith("CUDA was emulated") for note in result.notes)
    assert all("@triton.jit" in s and "cpp_pybinding" not in s for s in sources)
    assert "cc=90" in sources[0] and "multi_processor_count=132" in sources[0]


def test_a_view_of_a_scattered_buffer_is_not_taken_for_the_copy_that_starts_it():
    def model(x):
        return x.scatter(0, torch.zeros_like(x, dtype=torch.long), 2.5)

    assert_passes_with_all_checked(emulated(model, torch.tensor(1.0)))


def test_a_wrong_triton_kernel_is_named_by_the_one_call():
    with wrong_lowering(aten.tanh.default), pytest.raises(AssertionError, match="kernel triton_"):
        assert_compiles_accurately(torch.tanh, (randn(40),), emulate="cuda")


def test_an_overflow_of_indices_is_found():
    def ticks(start):
        second = torch.tensor([10**9], device=start.device)
        return start + torch.arange(len(start), device=start.device) * second

    result = emulated(ticks, torch.arange(12))
    # Should a later torch mend this, the cell must pass with the kernel checked.
    if torch.__version__ < "2.15" or result.status is not Status.PASS:
        assert result.status is Status.FAIL_ACCURACY and result.kernel.startswith("triton_")
    assert result.kernel_coverage == 1


AUTOCAST_CALLS = {
    "linear": lambda x, half: F.linear(x, x),
    "softmax": lambda x, half: half.softmax(0),
    "softmax with a dtype": lambda x, half: half.softmax(0, dtype=half.dtype),
    "sum": lambda x, half: half.sum(),
    "norm": lambda x, half: torch.ops.aten.norm(half, 2),
    "layer_norm": lambda x, half: F.layer_norm(half, (4,)),
    "exp": lambda x, half: half.exp(),
    "addcmul": lambda x, half: half.addcmul(x, half),
    "einsum": lambda x, half: torch.einsum("ij,jk", x, x),
    "inside cross_entropy": lambda x, half: F.cross_entropy(half, x.softmax(1)),
    "float64": lambda x, half: x.double() @ x.double(),
    "only the CPU's casts this": lambda x, half: F.pad(half[None], (1, 1), mode="reflect"),
}


@pytest.mark.parametrize("name", AUTOCAST_CALLS)
def test_autocast_gives_the_dtypes_of_cudas(name):
    call, x = AUTOCAST_CALLS[name], randn(4, 4)
    with (
        FakeTensorMode(),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        torch.autocast("cuda", torch.float16),
    ):
        fake = torch.empty(4, 4, device="cuda")
        on_a_card = call(fake, fake.half())
    with cudas_operators(), torch.autocast("cpu", torch.float16):
        here = call(x, x.half())
    assert here.dtype == on_a_card.dtype
    torch.testing.assert_close(here.float(), call(x, x).float(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("made_earlier", [False, True])
def test_a_models_own_regions_for_cuda_count(made_earlier):
    def exact(x):
        product = x @ x
        assert product.dtype == torch.float32
        return product

    earlier = torch.autocast("cuda", enabled=False)(exact)

    def model(x):
        with torch.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
            region = earlier if made_earlier else torch.autocast("cuda", enabled=False)(exact)
            return region(x) + 1

    assert_passes_with_all_checked(emulated(model, randn(8, 8)))


def test_a_models_own_cuda_graphs_are_switched_off():
    def with_graphs(model):
        return torch.compile(model, mode="reduce-overhead")

    assert_passes_with_all_checked(emulated(mlp(), randn(4, 8), compile=with_graphs))


def test_what_the_cpu_lacks_is_no_fault_of_the_model():
    pool, volume = nn.Sequential(nn.Conv3d(1, 2, 1), nn.AvgPool3d(2)), randn(1, 1, 4, 4, 4)
    assert emulated(pool, volume, dtype="amp_bf16").status is Status.PASS
    result = emulated(pool, volume, dtype="bfloat16")
    assert result.status is Status.INFRA_ERROR and "avg_pool3d" in result.reason


@pytest.mark.parametrize("kernel_check", [True, False])
def test_ties_may_come_in_any_order_beside_control_flow(kernel_check):
    def ranks(x):
        return x.floor().sort().indices, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    result = emulated(ranks, randn(4, 16), kernel_check=kernel_check)
    assert result.status is Status.PASS and any("equal keys" in str(n) for n in result.notes)


def test_what_cudas_autocast_refuses_is_the_models_fault():
    def loss(x):
        return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))

    result = emulated(loss, randn(8), dtype="amp_bf16")
    assert result.status is Status.EAGER_1ST_RUN_FAIL and "unsafe to autocast" in result.reason
    assert result.notes[-1].startswith("CUDA was emulated")


def test_the_decompositions_and_the_joint_passes_are_cudas():
    def attend(x):
        heads = x.view(2, 2, 16, 16)
        return (heads @ heads.sin().transpose(-2, -1)).div(4.0).softmax(-1) @ heads.cos()

    with generated_code() as sources:
        assert emulated(attend, randn(2, 32, 16), dtype="bfloat16").status is Status.PASS
        assert "aten._scaled_dot_product_" in sources[0] and "_for_cpu" not in sources[0]
        assert_passes_with_all_checked(
            emulated(nn.Conv2d(3, 4, 3), randn(2, 3, 6, 6), mode="training")
        )
    # On CUDA the gradient of the bias is a sum, and no result of the convolution's.
    assert "[False, True, False])" in sources[-1]


WRITTEN_FOR_THE_CPU = {
    "constants": lambda x: x * torch.tensor([float(n) for n in range(12)]) + torch.tensor(2.0),
    "factories": lambda x: x.cpu() + torch.arange(12) + torch.ones(12, device="cpu"),
    "another layout": lambda x: [(2 * each).abs() for each in torch.linalg.svd(x)],
    "embedding_bag": lambda x: F.embedding_bag(torch.tensor([[0, 2], [1, 1]]), x),
    "a sparse gradient": lambda x: F.embedding(torch.tensor([0, 2]), x, sparse=True),
    "a checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        lambda y: F.dropout(y.sin(), 0.5).cos(), x, use_reentrant=False
    ),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)),
}


@pytest.mark.parametrize("name", WRITTEN_FOR_THE_CPU)
def test_code_that_was_written_for_the_cpu_is_moved_whole(name):
    mode = "inference" if name == "another layout" else "training"
    with generated_code() as sources:
        result = emulated(WRITTEN_FOR_THE_CPU[name], randn(12, 12).requires_grad_(), mode=mode)
    assert_passes_with_all_checked(result)
    assert not [source for source in sources if "cpp_pybinding" in source]


def test_frozen_weights_are_on_the_gpu_too():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    with generated_code() as sources:
        result = emulated(model, randn(2, 3, 8, 8), freezing=True)
    assert_passes_with_all_checked(result)
    assert result.counters["frozen_constants"] and "mkldnn" not in sources[0]


def test_max_autotune_runs_a_template_in_place_of_each_product():
    with generated_code() as sources:
        result = emulated(mlp(), randn(32, 8), max_autotune=True)
    assert_passes_with_all_checked(result)
    assert result.counters["autotunings"] == 2
    assert "triton_tem_" in sources[-1] and "extern_kernels.addmm(" not in sources[-1]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("mode", "queries"), [("training", 160), ("inference", 4)])
def test_flex_attentions_templates_run(mode, queries):
    mask = create_block_mask(lambda b, h, i, j: i + 100 >= j, None, None, queries, 160, "cpu")

    def attend(query, key, value):
        return flex_attention(query, key, value, lambda s, b, h, i, j: s + 0.01 * (i - j), mask)

    lengths = enumerate([queries, 160, 160])
    inputs = [randn(1, 1, length, 16, seed=seed).requires_grad_() for seed, length in lengths]
    with generated_code() as sources:
        assert_passes_with_all_checked(emulated(attend, *inputs, mode=mode))
    assert all("triton_tem_" in source for source in sources)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_fault_in_an_inner_kernel_of_flex_decoding_shows_in_its_last():
    inputs = [randn(1, 1, length, 16, seed=seed) for seed, length in enumerate([4, 160, 160])]
    with editing_kernels("tl.dot(q, k", "1.01 * tl.dot(q, k"):
        result = emulated(flex_attention, *inputs)
    assert "flex_attention" in result.kernel and "an earlier kernel" in result.detail


def test_a_graph_without_a_triton_kernel_says_that_nothing_was_emulated():
    result = emulated(torch.mm, randn(4, 4), randn(4, 4))
    assert result.status is Status.PASS
    assert [note for note in result.notes if is_caution(note, CautionKind.UNPROVEN)]


def test_an_error_of_the_compiler_stays_the_compilers():
    with mock.patch.dict(lowering.lowerings, {aten.tanh.default: lambda x: x.no_such_part}):
        assert emulated(torch.tanh, randn(8)).status is Status.FAIL_TO_RUN


def test_an_operator_that_only_a_gpu_has_is_no_fault_of_the_compiler():
    def only_for_a_gpu(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            node.target, node.args = aten.mm.dtype, (*node.args, torch.float32)

    options = {"post_grad_custom_post_pass": only_for_a_gpu}
    result = emulated(torch.mm, randn(4, 4), randn(4, 4), options=options)
    assert result.status is Status.INFRA_ERROR and "aten::mm.dtype" in result.reason


def test_a_setting_that_needs_a_gpus_generator_is_no_fault_of_the_compiler():
    options = {"align_random_eager": True, "fallback_random": False}
    result = emulated(lambda x: x + torch.rand(8), randn(8), options=options)
    assert result.status is Status.INFRA_ERROR and "own generator" in result.reason


def test_a_race_that_torch_has_is_found_with_its_call():
    def transpose_in_place(x):
        return x.copy_(x.transpose(-1, -2) * 1.0)

    result = emulated(transpose_in_place, randn(652, 5, 5))
    # Should a later torch mend this, the cell must pass with its kernels checked.
    if torch.__version__ < "2.15" or result.status is not Status.PASS:
        assert "has a race on in_ptr0" in result.reason and "call: triton_" in result.detail
        assert "def triton_" in result.kernel_source
    else:
        assert result.kernel_coverage == 1


def test_the_process_is_left_as_it_was():
    def state():
        with torch.autocast("cpu"):
            dtype = randn(4).bfloat16().softmax(0).dtype
        return dtype, [patch.original() for patch in CardPatch if patch.exists]

    def function(x):
        return x.sin() + torch.ones(4)

    before = state()
    assert_compiles_accurately(function, (randn(4),), emulate="cuda")
    assert state() == before
    with generated_code() as sources:
        assert_compiles_accurately(function, (randn(4),))
    assert "cpp_pybinding" in sources[-1] and "@triton.jit" not in sources[-1]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"emulate": "xpu"}, "unknown emulation 'xpu'"),
        ({"emulate": True}, "unknown emulation 'True'"),
        ({"emulate": "cuda", "wrapper": "cpp"}, "default wrapper"),
        ({"emulate": "cuda", "backend": "aot_eager"}, "inductor backend"),
        ({"emulate": "cuda", "device": "cuda"}, "cpu device"),
    ],
)
def test_wrong_keywords_are_refused(keywords, words):
    with pytest.raises(ValueError, match=words):
        assert_compiles_accurately(torch.sin, (randn(4),), **keywords)


def without_triton():
    find = importlib.util.find_spec
    return mock.patch(
        "importlib.util.find_spec", lambda n, *a: None if n == "triton" else find(n, *a)
    )


@contextlib.contextmanager
def never_called(patch):
    with (
        mock.patch(f"{patch.owner}.left_behind", patch.original(), create=True),
        mock.patch.dict(vars(patch), attribute="left_behind"),
    ):
        yield


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without_triton, "needs Triton"),
        (lambda: mock.patch("torch.version.cuda", None), "needs a CUDA build of torch"),
        (lambda: mock.patch.dict(vars(CardPatch.ALLOCATE), attribute="gone"), "it has no torch"),
        (lambda: never_called(CardPatch.COMPILE), "gets no Triton kernel"),
        (lambda: never_called(CardPatch.ALLOCATE), None),
    ],
)
def test_a_torch_that_does_not_fit_is_one_error_and_no_verdict(change, words):
    with (
        mock.patch.object(proof, "_IN_THIS_PROCESS", proof.Proofs()),
        change(),
        pytest.raises(RuntimeError, match=words),
    ):
        assert_compiles_accurately(torch.sin, (randn(4),), emulate="cuda")
