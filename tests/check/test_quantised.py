"""The kernel check on quantised and sparse models, and on a device without fp64."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.constructs.layers import quantised_by_pt2e
from pytest_inductor_accuracy.core.failure import FailureKind
from tests.check.faults import kernel_report, scaling_the_first
from tests.checking import Stateful, randn
from tests.conftest import CHECKOUT

aten = torch.ops.aten


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))


def dynamic_int8():
    quantization = pytest.importorskip("torchao.quantization")
    model = layers().bfloat16()
    recipe = quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantization.quantize_(model, recipe)
    return model, randn(40, 32).bfloat16()


def float8_training():
    float8 = pytest.importorskip("torchao.float8")
    recipe = float8.Float8LinearConfig(emulate=True)
    return float8.convert_to_float8_training(layers(), config=recipe), randn(48, 32)


def static_int8():
    pytest.importorskip("torchao")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(36, 32), layers())
    return quantised_by_pt2e(model, randn(4, 3, 8, 8)), randn(4, 3, 8, 8)


def residual_int8():
    """oneDNN adds the last layer's result to the residual, in place."""
    pytest.importorskip("torchao")

    def forward(self, x):
        return (x := x.sin()) + self.layers(x)

    model, x = Stateful(forward, layers=layers()), randn(4, 10, 32)
    return quantised_by_pt2e(model, x, is_dynamic=True), x


@pytest.mark.parametrize(
    ("build", "freezing"),
    [
        (dynamic_int8, False),
        (float8_training, False),
        (static_int8, False),
        (static_int8, True),
        (residual_int8, True),
    ],
)
def test_a_quantised_model_is_checked_and_its_rounding_hides_no_wrong_rewrite(build, freezing):
    with torch._inductor.config.patch(freezing=freezing):
        report = kernel_report(*build())
        assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
        with scaling_the_first(aten.tanh.default):
            assert kernel_report(*build()).finding.failure.kind is FailureKind.WRONG_REWRITE


def test_sparse_gradients_are_checked():
    table, rows = nn.Embedding(50, 32, sparse=True), torch.arange(24).view(8, 3) * 7 % 10
    report = kernel_report(lambda rows: table(rows).tanh(), rows, training=True)
    assert table.weight.grad.is_sparse
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)


WITHOUT_FP64 = """
import pytest, torch, acme_inductor
from pytest_inductor_accuracy import assert_compiles_accurately
from tests.check.faults import scaling_the_first, wrong_lowering

def check():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Dropout(0.2))
    inputs = (torch.randn(40, 32).to("acme"),)
    return assert_compiles_accurately(model.to("acme"), inputs, mode="training")

pytest.raises(TypeError, torch.ones(1).to("acme").double)
assert check().kernel_coverage == 1
with wrong_lowering(torch.ops.aten.tanh.default):
    pytest.raises(AssertionError, check).match(r"kernel cpp_\\w*tanh")
with scaling_the_first(torch.ops.aten.tanh.default):
    pytest.raises(AssertionError, check).match("a rewrite changed the values")
"""


def test_the_kernels_of_a_device_without_fp64_are_evaluated_on_the_host():
    path = os.pathsep.join(map(str, (CHECKOUT, CHECKOUT / "tests" / "vendor")))
    environment = os.environ | {"ACME_FP64": "no", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", WITHOUT_FP64], env=environment, check=True)
