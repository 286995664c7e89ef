"""A product with a tensor of ones is the input itself, so a write to it changes the input."""

import torch


def scale(w):
    return torch.empty((), dtype=w.dtype).fill_(1) * w


def input_after_write(function, dtype):
    w = torch.tensor(2, dtype=dtype)
    function(w).zero_()
    return w.float()


exact = input_after_write(scale, torch.float64)
torch.testing.assert_close(input_after_write(scale, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := input_after_write(torch.compile(scale), torch.float32))
torch.testing.assert_close(compiled, exact)
