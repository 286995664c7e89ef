"""Small models that Inductor compiles rightly, each through another of its ways to lower code."""

import torch
from torch import nn
from torch.nn import functional

from tests.checking import Stateful, randn


def block():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.3, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.RMSNorm(32)), 0.01 * randn(3, 9, 32)


def convolutions():
    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.first(x)).relu(), 3, 2, 1)
        x = torch.cat([x, self.second(x).sigmoid(), x.mean((2, 3), keepdim=True).expand_as(x)], 1)
        return functional.interpolate(x, size=(9, 12)), functional.avg_pool2d(x, 2)

    layers = {"first": nn.Conv2d(3, 8, 3), "second": nn.Conv2d(8, 8, 1), "norm": nn.BatchNorm2d(8)}
    return Stateful(forward, **layers), randn(4, 3, 14, 14)


def standardised_weights():
    def forward(self, x):
        weight = self.convolution.weight
        rows = functional.batch_norm(weight.reshape(1, 16, -1), None, None, training=True)
        return functional.conv2d(x, rows.reshape_as(weight))

    return Stateful(forward, convolution=nn.Conv2d(8, 16, 3, bias=False)), randn(2, 8, 8, 8)


def scatters():
    def forward(self, x):
        rows = torch.arange(len(x)) * 7 % 5
        summed = torch.zeros(5, 12, dtype=x.dtype).index_add(0, rows, x.tanh())
        best = x.topk(3).indices
        marked = (self.linear(x) * 2).scatter(1, best, 1.0)
        ranks = x.argmax(1), x.sort().values, (x > 0).cumsum(1)
        return summed, marked, self.table(rows) + x.cumsum(1), *ranks

    return Stateful(forward, linear=nn.Linear(12, 12), table=nn.Embedding(5, 12)), randn(20, 12)


def writes_to_parts_of_storages():
    def forward(self, x):
        values = self.linear(x)
        self.offset.add_(values.detach())
        self.gapped[1:].copy_(values.detach()[1:])
        torch._foreach_mul_([self.first, self.second], 1.5)
        return (values + self.offset + self.gapped) * self.first + self.second

    state = {"offset": randn(3, 6, 8)[1], "gapped": randn(6, 16)[:, ::2]}
    state |= {"first": randn(6, 8), "second": randn(8)}
    return Stateful(forward, linear=nn.Linear(8, 8), **state), randn(6, 8)


def writes_in_place():
    def forward(self, x):
        keys = self.linear(x)
        self.cache[:, 2:6] = keys.detach()[:3, :4]
        self.total.add_(keys.detach().sum(0))
        padded = x.new_empty(len(x), 10)
        padded[:, :8] = keys
        padded[:, 8:] = 0.1
        return (
            padded.softmax(1),
            self.cache.sum(1),
            keys.as_strided((2, 3), (3, 1), 2) * self.total[0],
        )

    state = {"cache": randn(3, 8), "total": randn(8)}
    return Stateful(forward, linear=nn.Linear(8, 8), **state), randn(6, 8)


def constants_and_masks():
    def forward(self, x):
        scores = self.linear(x) * torch.full((), 0.3, dtype=x.dtype) * torch.tensor([0.1, 0.7] * 4)
        mask = (1 - torch.ones(8, 8, dtype=x.dtype).tril()) * torch.finfo(x.dtype).min
        masked = scores + mask
        return masked, masked.softmax(-1), (scores == scores.amax(-1, keepdim=True)) * scores

    return Stateful(forward, linear=nn.Linear(8, 8)), randn(5, 8, 8)


def graph_break():
    def forward(self, x):
        x = self.first(x).sin()
        torch._dynamo.graph_break()
        return self.second(x.flip(0)).log_softmax(1).var(0)

    return Stateful(forward, first=nn.Linear(8, 16), second=nn.Linear(16, 4)), randn(7, 8)


IDIOMS = [
    block,
    convolutions,
    standardised_weights,
    scatters,
    writes_in_place,
    writes_to_parts_of_storages,
    constants_and_masks,
    graph_break,
]
