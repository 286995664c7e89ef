"""In a whole graph, `narrow` from a tensor's value does not compile if its input is written to."""

import torch


def window(x, start):
    x = x.clone()
    return torch.narrow(x, -1, start, 2), x.neg_()


x, start = torch.arange(25.0).view(5, 5), torch.tensor(1)
exact = window(x.double(), start)[0].float()
torch.testing.assert_close(window(x, start)[0], exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(window, fullgraph=True)(x, start)[0])
torch.testing.assert_close(compiled, exact)
