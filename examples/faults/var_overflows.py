"""`var` overflows before it divides, and gives infinity for a variance that float32 can hold."""

import torch

x = torch.tensor([1.5e19, -1.5e19, 1.5e19, -1.5e19])
exact = x.double().var().float()
torch.testing.assert_close(x.var(), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(lambda x: x.var())(x))
torch.testing.assert_close(compiled, exact)
