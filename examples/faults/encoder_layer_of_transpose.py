"""In inference, `TransformerEncoderLayer` fails its own check of strides on a transposed input."""

import copy

import torch

torch.set_grad_enabled(False)
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval()
x = torch.randn(3, 16, 9).transpose(1, 2)
exact = copy.deepcopy(layer).double()(x.double()).float()
torch.testing.assert_close(layer(x), exact)
print("fp64, and eager agrees:", exact.sum())
print("compiled:", (compiled := torch.compile(layer)(x)).sum())
torch.testing.assert_close(compiled, exact)
