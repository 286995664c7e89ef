"""The backward pass reads a captured `item()` from its tensor, after that has been written to."""

import torch


def scale_and_count(count, weight):
    scaled = count.item() * weight
    count.add_(1)
    return scaled


def gradient(function, dtype):
    weight = torch.tensor(2, dtype=dtype, requires_grad=True)
    function(torch.tensor(3, dtype=dtype), weight).backward()
    return weight.grad.float()


exact = gradient(scale_and_count, torch.float64)
torch.testing.assert_close(gradient(scale_and_count, torch.float32), exact)
print("fp64, and eager agrees:", exact)
compiled = gradient(torch.compile(scale_and_count, fullgraph=True), torch.float32)
print("compiled:", compiled)
torch.testing.assert_close(compiled, exact)
