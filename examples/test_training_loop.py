"""A training loop with gradient accumulation, clipping and a compiled AdamW."""

import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy import assert_compiles_accurately


def train(model, batches, labels):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    step = torch.compile(optimizer.step)  # Only the compiled run honours this.
    for number, (batch, label) in enumerate(zip(batches, labels, strict=True), 1):
        loss = functional.cross_entropy(model(batch), label) / 2
        loss.backward()
        yield loss  # Each yield also compares the gradients and the weights' updates.
        if number % 2 == 0:
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
            step()
            yield norm, optimizer.state
            optimizer.zero_grad()


def test_training_loop():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    batches, labels = torch.randn(4, 8, 16), torch.randint(4, (4, 8))
    assert_compiles_accurately(model, (batches, labels), mode="training", program=train)
