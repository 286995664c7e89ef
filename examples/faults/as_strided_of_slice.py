"""`as_strided` of a slice that Inductor has not stored reads out of bounds."""

import torch


def window(x):
    return (x + 1)[4:8].as_strided((4,), (1,), 4) * 2


x = torch.arange(16.0)
exact = window(x.double()).float()
torch.testing.assert_close(window(x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(window)(x))
torch.testing.assert_close(compiled, exact)
