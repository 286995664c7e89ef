"""An ordinary training loop. torch 2.14.1 compiles its backward pass wrongly on the CPU.

inductor-accuracy watch -- python examples/jobs/train_classifier.py
"""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(144, 10)

    def forward(self, images):
        features = nn.functional.avg_pool2d(self.conv(images).tanh(), 3, 2, ceil_mode=True)
        return self.head(features.flatten(1))


torch.manual_seed(0)
model = torch.compile(Classifier())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
images, labels = torch.randn(8, 3, 12, 12), torch.randint(10, (8,))
for _ in range(100):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss: {loss.item():.3f}")
