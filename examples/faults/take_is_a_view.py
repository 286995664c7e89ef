"""In a whole graph, `take` from a single element is a view of the input, and no copy."""

import torch


def pick(x, index):
    return torch.take(x, index)


def input_after_write(function, dtype):
    x = torch.ones(1, dtype=dtype)
    function(x, torch.tensor(0)).zero_()
    return x.float()


exact = input_after_write(pick, torch.float64)
torch.testing.assert_close(input_after_write(pick, torch.float32), exact)
print("fp64, and eager agrees:", exact)
whole = torch.compile(pick, fullgraph=True)
print("compiled:", compiled := input_after_write(whole, torch.float32))
torch.testing.assert_close(compiled, exact)
