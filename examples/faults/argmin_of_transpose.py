"""Without `dim`, argmin of a transposed slice of a computed tensor gives a wrong position."""

import torch


def lowest(x):
    return (-x).transpose(0, -1)[..., 1:].argmin()


torch.manual_seed(0)
x = torch.randn(8, 7, 1, 3)
exact = lowest(x.double())
torch.testing.assert_close(lowest(x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(lowest)(x))
torch.testing.assert_close(compiled, exact)
