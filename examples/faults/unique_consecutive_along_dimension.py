"""In a whole graph, `unique_consecutive` with `dim` fails its own check of sizes."""

import torch


def runs(x):
    return torch.unique_consecutive(x, return_inverse=True, dim=-1)


x = torch.tensor([1.0, 1.0, 2.0])
exact = runs(x.double())
torch.testing.assert_close(runs(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(runs, fullgraph=True)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
