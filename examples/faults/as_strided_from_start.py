"""An offset of 0 in `as_strided` is taken for the start of the view, and not of its storage."""

import torch


def window(x):
    return (-x)[1:].as_strided((2,), (1,), storage_offset=0)


x = torch.arange(1.0, 9.0)
exact = window(x.double()).float()
torch.testing.assert_close(window(x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(window)(x))
torch.testing.assert_close(compiled, exact)
