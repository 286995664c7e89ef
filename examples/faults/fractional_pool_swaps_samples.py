"""`fractional_max_pool3d` applies its random samples to the wrong dimensions."""

import torch


def pool(x):
    samples = torch.tensor([[[0.1, 0.5, 0.9]]], dtype=x.dtype)
    return torch.nn.functional.fractional_max_pool3d(x, 2, (4, 4, 4), _random_samples=samples)


x = torch.arange(1000.0).view(1, 1, 10, 10, 10)
exact = pool(x.double()).float()
torch.testing.assert_close(pool(x), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(pool)(x))
torch.testing.assert_close(compiled, exact)
