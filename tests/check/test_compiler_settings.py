"""Each setting takes effect, as the generated code or the compiler's counters show."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from pytest_inductor_accuracy.core.result import Status
from tests.checking import Stateful, check, compiling, randn


def generated_code(model, *inputs, **config):
    result, sources = run_and_get_code(check, model, *inputs, backend="inductor", **config)
    assert result.status is Status.PASS, result.detail
    return "\n".join(sources)


def convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))


def test_the_cpp_wrapper():
    assert "inductor_entry" in generated_code(torch.sin, randn(8), wrapper="cpp")
    assert "inductor_entry" not in generated_code(torch.sin, randn(8))


def test_freezing():
    assert "_frozen_param" in generated_code(convolution(), randn(2, 3, 8, 8), freezing=True)


def test_max_autotune_times_its_kernels_whatever_ran_before():
    for _ in range(2):
        counters.clear()
        layer = nn.Linear(32, 32)
        check(layer, randn(16, 32), backend="inductor", max_autotune=True, freezing=True)
        assert counters["inductor"]["select_algorithm_autotune"] > 0


def test_channels_last():
    code = generated_code(convolution(), randn(2, 3, 8, 8), channels_last=True)
    inputs = [line for line in code.splitlines() if "assert_size_stride" in line and "arg" in line]
    assert any("(192, 1, 24, 3)" in line for line in inputs)


@pytest.mark.parametrize(("threads", "parallel"), [(1, False), (3, True)])
def test_threads(threads, parallel):
    assert (
        "omp parallel" in generated_code(torch.sin, randn(1 << 16), threads=threads)
    ) == parallel


def test_aoti_builds_one_package_for_both_sizes_and_carries_state(monkeypatch):
    def forward(self, x):
        self.total.add_(x.sum(0))
        return (x + self.total).relu()

    def run(kernel_check=False, **options):
        model = Stateful(forward, total=torch.zeros(3))
        config = {"backend": "inductor", "wrapper": "aoti", "shape": "dynamic"}
        return check(model, randn(4, 3), options=options, kernel_check=kernel_check, **config)

    assert run(kernel_check=True).kernel_coverage == 1
    monkeypatch.setattr(torch, "compile", None)  # Only the kernel check's twin needs it.
    right = run()
    assert (right.status, right.symbolic, right.counters["unique_graphs"]) == (Status.PASS, True, 1)
    assert run(**{"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}).status is Status.FAIL_ACCURACY


@pytest.mark.parametrize(
    ("dtype", "produced"),
    [
        ("float32", (torch.float32, torch.float32)),
        ("bfloat16", (torch.bfloat16, torch.bfloat16)),
        ("float16", (torch.float16, torch.float16)),
        ("amp_bf16", (torch.float32, torch.bfloat16)),
        ("amp_fp16", (torch.float32, torch.float16)),
    ],
)
def test_dtypes(dtype, produced):
    layer, seen = nn.Linear(3, 3), []
    note = torch.compiler.disable(lambda m, args, out: seen.append((m.weight.dtype, out.dtype)))
    layer.register_forward_hook(note)
    assert check(nn.Sequential(layer, nn.Tanh()), randn(2, 3), dtype=dtype).status is Status.PASS
    wide = (torch.float64, torch.float64)
    # Two eager runs, the reference, the compiled run, and the eager one that counts operators.
    assert seen == [produced] * 4 + [wide] * 2 + [produced] * 4


class NumberedLayer(nn.Module):
    """Dynamo compiles it once for each number."""

    def __init__(self, number, wrong):
        super().__init__()
        self.number, self.wrong = number, wrong

    def forward(self, x):
        x = x + self.number
        torch._dynamo.graph_break()
        return x * (2 if self.wrong and compiling() else 1) + self.number


def twelve_layers(wrong=None):
    return nn.Sequential(*(NumberedLayer(number, number == wrong) for number in range(12)))


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_layers_past_the_default_recompile_limit_are_compiled_and_checked(protocol):
    right = check(twelve_layers(), randn(4, 3), protocol=protocol)
    assert right.status is Status.PASS, right.detail
    assert right.counters["unique_graphs"] >= 24  # Two a layer, and upstream's own wrapper.
    wrong = check(twelve_layers(wrong=11), randn(4, 3), protocol=protocol)
    assert wrong.status is Status.FAIL_ACCURACY


@pytest.mark.parametrize("limit", ["recompile_limit", "accumulated_recompile_limit"])
def test_a_recompile_limit_of_the_users_own_is_kept_and_never_falls_back_to_eager(limit):
    with torch._dynamo.config.patch({limit: 3}):
        result = check(twelve_layers(), randn(4, 3))
    assert result.status is Status.FAIL_TO_RUN
    assert f"more graphs than torch._dynamo.config.{limit} (3) allows" in result.reason
