"""In a whole graph, `masked_select` raises if it selects more than its input has."""

import torch


def select(x):
    return x.masked_select(torch.ones(4, 4, dtype=torch.bool))


x = torch.arange(4.0)
exact = select(x.double())
torch.testing.assert_close(select(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(select, fullgraph=True)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
