"""With dynamic shapes, a branch of `torch.cond` that uses a Python float does not compile."""

import torch


def branch(x, scale):
    return torch.cond(x.sum() > 0, lambda x: x * scale, lambda x: x.cos(), (x,))


x = torch.ones(4)
exact = branch(x.double(), 0.5).float()
torch.testing.assert_close(branch(x, 0.5), exact)
print("fp64, and eager agrees:", exact)
torch.compiler.reset()  # An eager `cond` goes through Dynamo too.
print("compiled:", compiled := torch.compile(branch, dynamic=True, fullgraph=True)(x, 0.5))
torch.testing.assert_close(compiled, exact)
