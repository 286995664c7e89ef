"""`polygamma_` does not compile."""

import torch


def trigamma(x):
    return x.clone().polygamma_(1)


x = torch.arange(1.0, 5.0)
exact = trigamma(x.double())
torch.testing.assert_close(trigamma(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(trigamma)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
