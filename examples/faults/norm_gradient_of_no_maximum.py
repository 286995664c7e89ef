"""In bfloat16, the backward pass of a matrix's 1-norm finds no maximum, and divides by zero."""

import torch


def norm(x):
    return torch.linalg.matrix_norm(x, 1)


def gradient(function, dtype):
    x = torch.tensor([[1, 0.5], [2**-9, 0.25]], dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].float()


exact = gradient(norm, torch.float64)
torch.testing.assert_close(gradient(norm, torch.bfloat16), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := gradient(torch.compile(norm), torch.bfloat16))
torch.testing.assert_close(compiled, exact)
