"""The backward pass of two chained scans overwrites a tensor that it still needs."""

import torch
from torch._higher_order_ops import scan


def recur(xs, w):
    def step(state, x):
        state = (w * state + x).tanh()
        return state.clone(), state * 2

    for _ in range(2):
        xs = scan(step, torch.zeros_like(w), xs.sin())[1]
    return xs.sin().sum()


def gradient(function, dtype):
    xs, w = (t.to(dtype).requires_grad_() for t in (values[1:], values[0]))
    return torch.autograd.grad(function(xs, w), w)[0].float()


torch.manual_seed(0)
values = torch.randn(4, 4)
exact = gradient(recur, torch.float64)
torch.testing.assert_close(gradient(recur, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := gradient(torch.compile(recur, fullgraph=True), torch.float32))
torch.testing.assert_close(compiled, exact)
