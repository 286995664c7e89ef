"""A product in `torch.bool` does not compile."""

import torch


def product(x):
    return (x > 0).prod(1, dtype=torch.bool)


x = torch.ones(37, 37)
exact = product(x.double())
torch.testing.assert_close(product(x), exact, check_dtype=False)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(product)(x))
torch.testing.assert_close(compiled, exact, check_dtype=False)
