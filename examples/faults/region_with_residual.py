"""A residual connection around `nested_compile_region` gives wrong weight gradients."""

import torch

region = torch.compiler.nested_compile_region(lambda x, w: x @ w)


def stack(x, *weights):
    for w in weights:
        x = x + region(x, w)
    return x.sum()


def gradients(function, dtype):
    leaves = [t.to(dtype).requires_grad_() for t in values]
    return torch.stack(torch.autograd.grad(function(*leaves), leaves)).float()


torch.manual_seed(0)
values = [torch.randn(2, 2) for _ in range(4)]
exact = gradients(stack, torch.float64)
torch.testing.assert_close(gradients(stack, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := gradients(torch.compile(stack), torch.float32))
torch.testing.assert_close(compiled, exact)
