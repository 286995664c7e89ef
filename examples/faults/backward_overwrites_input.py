"""After `_foreach_copy_` into an input, the backward pass uses that input as scratch memory."""

import torch


def copy_and_scale(a, b, w):
    torch._foreach_copy_([a], [b])
    return a * -w


def input_after_backward(function, dtype):
    a, b = torch.zeros(1, 1, dtype=dtype), torch.full((1, 1), 3, dtype=dtype)
    function(a, b, torch.tensor(2, dtype=dtype, requires_grad=True)).sum().backward()
    return a.float()


exact = input_after_backward(copy_and_scale, torch.float64)
torch.testing.assert_close(input_after_backward(copy_and_scale, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := input_after_backward(torch.compile(copy_and_scale), torch.float32))
torch.testing.assert_close(compiled, exact)
