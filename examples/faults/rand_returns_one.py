"""In bfloat16, `rand` returns exactly 1, which is outside its range of [0, 1)."""

import torch


def draw():
    return torch.rand(100_000, dtype=torch.bfloat16)


torch.manual_seed(0)
eager = int((draw() == 1).sum())
torch.testing.assert_close(eager, 0)
print("ones in eager:", eager)
print("compiled:", compiled := int((torch.compile(draw)() == 1).sum()))
torch.testing.assert_close(compiled, eager)
