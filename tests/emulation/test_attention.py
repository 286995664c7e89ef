"""CUDA's fused attention: its stand-in on the host, and how the kernel check treats it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import ir
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.emulation import attention, attention_kernels
from pytest_inductor_accuracy.emulation.attention import cudas_attention
from pytest_inductor_accuracy.emulation.cuda import emulating_cuda
from pytest_inductor_accuracy.numerics import fused_attention
from pytest_inductor_accuracy.numerics.float64 import Float64, in_float64
from pytest_inductor_accuracy.numerics.randomness import DrawRecorder
from pytest_inductor_accuracy.tensors.devices import open_device
from tests.check.faults import kernel_report, rewriting
from tests.emulation.spoiling import needs_emulation

pytestmark = needs_emulation
aten = torch.ops.aten
BF16, FP32 = torch.bfloat16, torch.float32


def parts(dtype=BF16, width=16, queries=12, keys=12, key_heads=4):
    torch.manual_seed(0)
    shapes = [(2, queries, 4, width), *[(2, keys, key_heads, width)] * 2]
    return [torch.randn(each, dtype=dtype).transpose(1, 2).requires_grad_() for each in shapes]


def backend_in(graph):
    names = (str(node.target) for node in graph.graph.nodes)
    found = [each.split("product_")[1] for each in names if "scaled_dot_product" in each]
    return found[0].replace("_attention", "").removesuffix(".default") if found else "math"


def blind_row():
    return (torch.arange(12)[:, None] > torch.arange(12)).expand(2, 1, 12, 12)


CALLS = {
    "half": ("cudnn", {}, {}),
    "a row without keys": ("cudnn", {}, {"attn_mask": blind_row()}),
    "causal, more keys": ("cudnn", {"keys": 20}, {"is_causal": True}),
    "grouped": ("cudnn", {"key_heads": 2}, {"enable_gqa": True, "scale": 0.5}),
    "tiny dropout": ("flash", {}, {"dropout_p": 1e-30, "is_causal": True}),
    "odd head": ("flash", {"width": 12}, {}),
    "one key": ("flash", {"keys": 1}, {}),
    "dropout and mask": ("efficient", {}, {"dropout_p": 1e-30, "attn_mask": blind_row()}),
    "learnt bias": (
        "efficient",
        {},
        {"attn_mask": torch.linspace(-2, 2, 576).view(4, 12, 12).to(BF16).requires_grad_()},
    ),
    "single": ("efficient", {"dtype": FP32, "keys": 20}, {"is_causal": True}),
    "single, odd head": ("math", {"dtype": FP32, "width": 6}, {}),
    "double": ("math", {"dtype": torch.float64}, {}),
}


def direction_for(output):
    return torch.arange(output.numel()).view(output.shape).double().sin().to(output.dtype)


def with_gradients(tensors, keywords):
    output = F.scaled_dot_product_attention(*tensors, **keywords)
    leaves = [x for x in (*tensors, *keywords.values()) if getattr(x, "requires_grad", False)]
    return output, *torch.autograd.grad(output, leaves, direction_for(output))


def widened(value):
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


@pytest.mark.parametrize("case", CALLS)
def test_each_call_comes_to_the_cards_backend_and_has_the_right_results(case, monkeypatch):
    monkeypatch.setattr(attention_kernels, "_MOST_SCORES_AT_ONCE", 500)
    backend, sizes, keywords = CALLS[case]
    tensors = parts(**sizes)
    wide = {name: widened(value) for name, value in keywords.items()}
    expected = with_gradients(list(map(widened, tensors)), wide)
    with cudas_attention():
        graph = make_fx(lambda *x: F.scaled_dot_product_attention(*x, **keywords))(*tensors)
        results = with_gradients(tensors, keywords)
    assert backend_in(graph) == backend
    tolerance = 0.06 if tensors[0].dtype == BF16 else 1e-5
    for result, right in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), right, atol=tolerance, rtol=tolerance)


@pytest.mark.filterwarnings("error:.*[Oo]verrid")
def test_the_switches_and_their_order_are_followed_and_nothing_is_left_behind():
    def chosen():
        return backend_in(make_fx(lambda *x: F.scaled_dot_product_attention(*x))(*parts()))

    order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with cudas_attention():
        with sdpa_kernel(order):
            assert chosen() == "cudnn"
        with sdpa_kernel(order, set_priority=True):
            assert chosen() == "efficient"
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No avail"):
            F.scaled_dot_product_attention(*parts(FP32))
        with pytest.raises(RuntimeError, match="float64"):
            torch.ops.aten._scaled_dot_product_flash_attention(*parts(torch.float64))
    assert chosen() == "flash_for_cpu"


@pytest.mark.parametrize("inference", [False, True])
def test_fake_cuda_tensors_get_the_layout_that_real_ones_on_the_host_get(inference):
    with cudas_attention(), torch.inference_mode(inference):
        real = F.scaled_dot_product_attention(*[torch.ones(2, 4, 12, 16)] * 3)
        with FakeTensorMode():
            fake = F.scaled_dot_product_attention(*[torch.empty(2, 4, 12, 16, device="cuda")] * 3)
    assert fake.stride() == real.stride() == (768, 16, 64, 1)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_other_lengths_need_no_other_graph(dtype):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", dynamic=True, fullgraph=True)
    with cudas_attention():
        for length, stance in ((13, "default"), (24, "fail_on_recompile")):
            x = torch.randn(2, 4, length, 16, dtype=dtype, requires_grad=True)
            with torch.compiler.set_stance(stance):
                compiled(x, torch.rand(2, 1, length, length) < 0.8).sum().backward()


@pytest.mark.parametrize(("dtype", "rate"), [(BF16, 0.25), (BF16, 0.3), (FP32, 0.3)])
def test_the_backward_pass_drops_what_the_forward_pass_dropped(dtype, rate):
    query, key, _ = parts(dtype, keys=16)
    value = torch.eye(16, dtype=dtype).repeat(2, 4, 1, 1).requires_grad_()
    with cudas_attention():
        weights = F.scaled_dot_product_attention(query, key, value, dropout_p=rate)
        again = F.scaled_dot_product_attention(query, key, value, dropout_p=rate)
        weights.sum().backward()
    assert not weights.equal(again)
    assert (weights == 0).float().mean() == pytest.approx(rate, abs=0.05)
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("case", [name for name in CALLS if CALLS[name][0] != "math"])
def test_the_plain_version_is_exact_in_float64(case, monkeypatch):
    monkeypatch.setattr(fused_attention, "_MOST_SCORES", 500)
    _, sizes, keywords = CALLS[case]
    tensors = parts(**sizes)
    wide = {name: widened(value) for name, value in keywords.items() if name != "dropout_p"}
    expected = with_gradients(list(map(widened, tensors)), wide)
    backend = getattr(SDPBackend, f"{CALLS[case][0].upper()}_ATTENTION")
    monkeypatch.setattr(attention, "choose_backend", lambda call: backend)
    with cudas_attention(), in_float64(Float64([])):
        torch.testing.assert_close(with_gradients(list(map(widened, tensors)), wide), expected)


@pytest.mark.parametrize(
    ("kind", "lead"), [("flash_attention", 8), ("fused_attention_overrideable", 0)]
)
def test_the_plain_version_aligns_the_causal_mask_as_its_operator_does(kind, lead):
    tensors = list(map(widened, parts(keys=20)))
    expected = with_gradients(tensors, {"attn_mask": torch.ones(12, 20).tril(lead).bool()})
    with in_float64(Float64([])):
        output = getattr(aten, f"_scaled_dot_product_{kind}")(*tensors, is_causal=True)[0]
        gradients = torch.autograd.grad(output, tensors, direction_for(output))
    torch.testing.assert_close((output, *gradients), expected)


def attending(**keywords):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **keywords).sin()


def two_layers(query, key, value):
    for _ in range(2):
        query = F.dropout(F.scaled_dot_product_attention(query, key, value, dropout_p=0.1), 0.2)
    return query


def spelt_out(query, key, value):
    """Inductor turns this into fused attention."""
    weights = (query @ key.transpose(-2, -1)).div(4.0).softmax(-1)
    return F.dropout(weights, 0.1, True) @ value


def report_on(model, tensors, **keywords):
    with emulating_cuda():
        return kernel_report(model, *tensors, training=True, **keywords)


def assert_all_checked(report):
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)


@pytest.mark.parametrize(
    "case", ["a row without keys", "grouped", "tiny dropout", "odd head", "learnt bias", "single"]
)
def test_right_attention_is_checked_closely_and_raises_no_alarm(case):
    _, sizes, keywords = CALLS[case]
    report = report_on(attending(**keywords), parts(**sizes))
    assert_all_checked(report)
    assert report.resolution < (1e-4 if case == "single" else 0.02)


def test_rows_that_a_fill_value_masks_wholly_raise_no_alarm():
    """The log-sum-exp then has no digits for the sum, and a fused backward pass is far off."""
    mask = torch.where(blind_row(), 0, torch.finfo(BF16).min).to(BF16)
    assert_all_checked(report_on(attending(attn_mask=mask), parts()))


@pytest.mark.parametrize(
    ("model", "own_generator"),
    [
        (two_layers, True),
        (spelt_out, True),
        (lambda *tensors: checkpoint(two_layers, *tensors, use_reentrant=False), False),
    ],
    ids=["among other draws", "fused by Inductor", "in a checkpoint"],
)
def test_the_rewrites_are_checked_in_spite_of_dropout(model, own_generator):
    tensors = [each.detach().contiguous().requires_grad_() for each in parts(keys=16)]
    targets = []
    with rewriting(lambda graph: targets.extend(str(node.target) for node in graph.nodes)):
        assert_all_checked(report_on(model, tensors, own_generator=own_generator))
    assert "aten._scaled_dot_product_flash_attention_backward.default" in targets


@pytest.mark.parametrize(
    ("suffix", "rate", "kind"),
    [
        ("cudnn_attention", 0, FailureKind.WRONG_KERNEL),
        ("cudnn_attention_backward", 0, FailureKind.WRONG_KERNEL),
        ("flash_attention_backward", 0.1, FailureKind.WRONG_ARGUMENT),
    ],
)
def test_a_wrong_argument_in_the_wrapper_is_blamed_on_the_call(suffix, rate, kind):
    name = f"aten._scaled_dot_product_{suffix}.default"
    right = ir.FallbackKernel.codegen_args

    def wrong(kernel):
        args = right(kernel)
        args[1] += " * 1.05" * (str(kernel.op_overload) == name)
        return args

    with mock.patch.object(ir.FallbackKernel, "codegen_args", wrong):
        failure = report_on(attending(dropout_p=rate), parts()).finding.failure
    assert (failure.kind, failure.kernel) == (kind, f"torch.ops.{name}")


@pytest.mark.parametrize("rate", [0, 1e-30, 0.1])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rewrite_that_changes_the_scale_is_caught(rate, in_backward):
    def change(graph):
        for node in graph.nodes:
            name = str(node.target)
            if "scaled_dot_product" in name and ("backward" in name) == in_backward:
                node.update_kwarg("scale", 0.251)

    with rewriting(change):
        finding = report_on(attending(dropout_p=rate), parts()).finding
    assert finding.failure.kind == FailureKind.WRONG_REWRITE
    assert ("backward graph" in finding.sentence) == in_backward
    assert "scaled_dot_product" in finding.kernel


@pytest.mark.parametrize(("dtype", "rate"), [(BF16, 0.25), (BF16, 0.1), (FP32, 0.1), (FP32, 1e-30)])
def test_the_run_in_float64_drops_what_fused_attention_dropped(dtype, rate):
    tensors = parts(dtype, keys=40, key_heads=2)
    keywords = {"dropout_p": rate, "enable_gqa": True}
    eager, reference = (DrawRecorder(open_device("cpu", 0)) for _ in range(2))
    with cudas_attention():
        torch.manual_seed(1)
        with eager:
            results = with_gradients(tensors, keywords)
        torch.manual_seed(1)
        with reference, in_float64(Float64(eager.draws.dtypes)):
            expected = with_gradients(list(map(widened, tensors)), keywords)
    assert eager.draws.made == reference.draws.made != []
    tolerance = 0.03 if dtype == BF16 else 1e-5
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_a_model_with_dropout_in_its_attention_keeps_its_fp64_reference():
    passed = assert_compiles_accurately(
        two_layers, tuple(parts(FP32)), emulate="cuda", mode="training"
    )
    assert passed.kernel_coverage == 1 and passed.resolution < 1e-4
    assert not [note for note in passed.notes if "reference" in note]


def test_a_product_with_an_out_dtype_has_a_version_in_float64():
    query, key, _ = (each.detach()[0] for each in parts())
    with in_float64(Float64([])):
        scores = torch.baddbmm(query[..., :12], query, key.mT, FP32, alpha=0.25)
    expected = query[..., :12] + query.double() @ key.double().mT / 4
    torch.testing.assert_close(scores, expected)
