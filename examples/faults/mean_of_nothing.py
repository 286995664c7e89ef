"""`var_mean` gives 0 as the mean of an empty tensor."""

import torch


def mean(x):
    return torch.var_mean(x)[1]


x = torch.empty(0)
exact = mean(x.double()).float()
torch.testing.assert_close(mean(x), exact, equal_nan=True)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := torch.compile(mean)(x))
torch.testing.assert_close(compiled, exact, equal_nan=True)
