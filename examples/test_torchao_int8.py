"""A model whose weights torchao has quantized to int8. The dtype `as_given` casts nothing."""

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy import Workload, accuracy_model

quantization = pytest.importorskip("torchao.quantization")


@accuracy_model(dtype="as_given", shape="static", wrapper="default")
def int8_weights() -> Workload:
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return Workload(model, (torch.randn(32, 64),))
