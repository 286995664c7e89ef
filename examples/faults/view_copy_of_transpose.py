"""`view_copy` of a transposed tensor does not compile."""

import torch


def flatten(x):
    return torch.view_copy(x.t(), (6,))


x = torch.arange(6.0).view(2, 3)
exact = flatten(x.double())
torch.testing.assert_close(flatten(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(flatten)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
