"""CUDA's fused attention: its stand-in on the host, and how the kernel check treats it."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_inductor_accuracy.emulation import attention_kernels
from pytest_inductor_accuracy.emulation.attention import cudas_attention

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


def with_gradients(tensors, keywords):
    output = F.scaled_dot_product_attention(*tensors, **keywords)
    leaves = [x for x in (*tensors, *keywords.values()) if getattr(x, "requires_grad", False)]
    direction = torch.arange(output.numel()).view(output.shape).sin().to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, direction)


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
