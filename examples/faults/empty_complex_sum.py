"""Adding complex matrices without elements does not compile."""

import torch

x = torch.empty(0, 0, dtype=torch.complex64)
exact = torch.add(x.cdouble(), x.cdouble()).cfloat()
torch.testing.assert_close(torch.add(x, x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(torch.add)(x, x))
torch.testing.assert_close(compiled, exact)
