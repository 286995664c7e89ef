"""In its vector loop, argmax of negative int8 values gives a wrong position."""

import torch

x = torch.arange(-37, 0, dtype=torch.int8).roll(19)
exact = x.double().argmax()
torch.testing.assert_close(x.argmax(), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(torch.argmax)(x))
torch.testing.assert_close(compiled, exact)
