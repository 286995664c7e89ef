"""In a whole graph, `unique` along the last dimension fails its own check of strides."""

import torch


def columns(x):
    return torch.unique(x, dim=-1)


x = torch.arange(25.0).view(5, 1, 5)
exact = columns(x.double())
torch.testing.assert_close(columns(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(columns, fullgraph=True)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
