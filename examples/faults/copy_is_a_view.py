"""With gradients on, `unsqueeze_copy` of a clone is a view of the input, and no copy."""

import torch


def copies(x):
    clone = x.clone()
    return torch.unsqueeze_copy(clone, 0), clone.copy_(-clone)


def input_after_write(function, dtype):
    x = torch.ones(3, dtype=dtype, requires_grad=True)
    function(x)[0].detach().zero_()
    return x.detach().float()


exact = input_after_write(copies, torch.float64)
torch.testing.assert_close(input_after_write(copies, torch.float32), exact)
print("fp64, and eager agrees:", exact)
print("compiled:", compiled := input_after_write(torch.compile(copies), torch.float32))
torch.testing.assert_close(compiled, exact)
