"""The memory of one sparse embedding's gradient is reused for the gradient of another."""

import torch


def score(a, b):
    left, right = (torch.embedding(t, ids, sparse=True).mean(1) @ w.to(t.dtype) for t in (a, b))
    return left * right


def gradients(function, dtype):
    leaves = [t.to(dtype).requires_grad_() for t in tables]
    sparse = torch.autograd.grad(function(*leaves).sum(), leaves)
    return torch.stack([g.to_dense() for g in sparse]).float()


torch.manual_seed(0)
tables = [torch.randn(3, 32) for _ in range(2)]
w, ids = torch.randn(32, 32) / 8, torch.tensor([[0, 1, 2]])
exact = gradients(score, torch.float64)
torch.testing.assert_close(gradients(score, torch.float32), exact)
print("fp64, and eager agrees:", exact[:, 0, 0])
print("compiled:", (compiled := gradients(torch.compile(score), torch.float32))[:, 0, 0])
torch.testing.assert_close(compiled, exact)
