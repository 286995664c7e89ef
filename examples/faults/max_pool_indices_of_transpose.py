"""Max pooling of a transposed input gives wrong indices."""

import torch


def indices(x):
    return torch.nn.functional.max_pool3d(x.transpose(0, -1), 3, return_indices=True)[1]


x = torch.randn(6, 6, 6, 2, generator=torch.Generator().manual_seed(0))
exact = indices(x.double())
torch.testing.assert_close(indices(x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(indices)(x))
torch.testing.assert_close(compiled, exact)
