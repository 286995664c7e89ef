"""With bfloat16 as the default dtype, `rand` is float32, and the gradients are wrong."""

import torch


def loss(x):
    return (3 * x + torch.rand(4)).sum()  # The gradient does not depend on the draws.


def gradient(function, dtype):
    x = torch.ones(4, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].float()


torch.manual_seed(0)
torch.set_default_dtype(torch.bfloat16)
exact = gradient(loss, torch.float64)
torch.testing.assert_close(gradient(loss, torch.bfloat16), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := gradient(torch.compile(loss), torch.bfloat16))
torch.testing.assert_close(compiled, exact)
