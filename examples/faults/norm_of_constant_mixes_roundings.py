"""Under autocast, a norm sees a constant both rounded and not, which spoils the gradients."""

import copy

import torch
from torch import nn

torch.manual_seed(0)
layers = nn.Conv1d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm1d(8, affine=True)
x, direction = torch.randn(3, 4, 20), torch.randn(3, 8, 18)
x[0] = 0  # As the padding of a batch is.


def gradient(wrap, dtype):
    model = copy.deepcopy(nn.Sequential(*layers)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        output = wrap(model)(x.to(dtype))
    (output * direction).sum().backward()
    return model[1].weight.grad


exact = gradient(lambda model: model, torch.float64)
eager, compiled = (
    (gradient(wrap, torch.float32) - exact).norm() for wrap in (lambda model: model, torch.compile)
)
print(f"the error of eager is {eager:.3g}, and that of the compiled model {compiled:.3g}")
assert compiled < 5 * eager
