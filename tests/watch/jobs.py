"""Small jobs. Most tests share one model, so that its kernels are built only once."""

import json
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(16, 32), nn.Dropout(0.25), nn.Linear(32, 8)

    def forward(self, x):
        return self.last(self.dropout(torch.tanh(self.first(x))))


def train(steps=4, model=None, **options):
    """Returns all that the job could see of its own state."""
    torch.manual_seed(1)
    model = model or Net()
    compiled, optimizer = torch.compile(model, **options), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        compiled(torch.randn(12, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*(weight.tolist() for weight in model.parameters()), torch.get_rng_state().tolist()]


def records(folder="."):
    (path,) = Path(folder).glob("**/results.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]
