"""Layout optimisation cannot sort symbolic strides, so ConvNeXt's stem does not compile."""

import torch
from torch import nn

torch.manual_seed(0)
stem, norm = nn.Conv2d(3, 128, 4, stride=4), nn.LayerNorm(128)
depthwise = nn.Conv2d(128, 128, 7, padding=3, groups=128)


def block(x):
    return depthwise(norm(stem(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


x = torch.randn(2, 3, 32, 32)
eager = block(x)
print("eager:", eager.norm())
compiled = torch.compile(block, dynamic=True)(x)
print("compiled:", compiled.norm())
torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
