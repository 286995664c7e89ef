"""`bmm` of narrow integers by a single column returns int64, and so does not wrap around."""

import torch

a, b = torch.full((2, 3, 8), 10, dtype=torch.int8), torch.full((2, 8, 1), 10, dtype=torch.int8)
exact = torch.bmm(a.double(), b.double()).long().to(torch.int8)
torch.testing.assert_close(torch.bmm(a, b), exact)
print("fp64, and eager agrees:", exact.flatten())
compiled = torch.compile(torch.bmm)(a, b)
print("compiled:", compiled.flatten())
torch.testing.assert_close(compiled, exact)
