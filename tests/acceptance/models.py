"""Each model comes twice: as it is, and with a fault planted in the compiler of its process."""

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy import Workload, accuracy_model

twice = pytest.mark.parametrize("fault", [False, True], ids=["sound", "faulty"])


def scale_tanh(factor):
    from torch._inductor.lowering import lowerings

    tanh, mul = (lowerings[op] for op in (torch.ops.aten.tanh.default, torch.ops.aten.mul.Tensor))
    lowerings[torch.ops.aten.tanh.default] = lambda x: mul(tanh(x), factor)


def replay_without_new_inputs():
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    run = CUDAGraphNode.run

    def run_on_old_inputs(node, inputs):
        node._copy_inputs_and_remove_from_src = lambda *_: None
        return run(node, inputs)

    CUDAGraphNode.run = run_on_old_inputs


def two_layers():
    layers = nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)
    return Workload(nn.Sequential(*layers), (torch.randn(32, 64),))


@twice
@accuracy_model
def lowering(fault):
    if fault:
        scale_tanh(1.01)
    return two_layers()


@twice
@accuracy_model
def replay(fault):
    if fault:
        replay_without_new_inputs()
    return two_layers()


@twice
@accuracy_model(mode="training")
def attention(fault):
    if fault:
        scale_tanh(1.1)
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation=torch.tanh, batch_first=True)
    return Workload(layer, (torch.randn(2, 10, 64),))


class Damped(nn.Module):
    """Its tanh adds too little to the output for a small fault to show there."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + 0.01 * self.second(self.first(x).tanh())


@twice
@accuracy_model(dtype="amp_bf16")
def damped(fault):
    if fault:
        scale_tanh(1.05)
    return Workload(Damped(), (torch.randn(40, 64),))
