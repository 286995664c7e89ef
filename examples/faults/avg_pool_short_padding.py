"""The backward pass of `avg_pool2d` does not compile with a padding of one element."""

import torch


def pool(x):
    return torch.nn.functional.avg_pool2d(x, (2, 2), (), (0,))


def gradient(function, dtype):
    x = torch.ones(1, 1, 4, 4, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].float()


exact = gradient(pool, torch.float64)
torch.testing.assert_close(gradient(pool, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := gradient(torch.compile(pool), torch.float32))
torch.testing.assert_close(compiled, exact)
