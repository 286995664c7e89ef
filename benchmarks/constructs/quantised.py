"""The quantised ones among the twelve models. Only building them needs torchao."""

import torch
from torch import nn

from benchmarks.constructs import layers
from benchmarks.constructs.layers import WIDTH, FeedForward, block, head
from pytest_inductor_accuracy.core.workload import Workload


def pt2e_convnet() -> Workload:
    stack: list[nn.Module] = []
    for given, made in ((3, 16), (16, 16), (16, 32), (32, 32), (32, WIDTH)):
        stack += [nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()]
        stack += [nn.MaxPool2d(2)] if made == given else []
    model = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), FeedForward(), head())
    images = torch.randn(4, 3, 16, 16)
    return Workload(layers.quantised_by_pt2e(model, images), (images,))


def torchao_encoder() -> Workload:
    from torchao import float8  # type: ignore[import-untyped]
    from torchao import quantization as ao

    model = nn.Sequential(block(), FeedForward(), FeedForward(), FeedForward(), head()).bfloat16()
    ao.quantize_(model[0], ao.Int8WeightOnlyConfig(set_inductor_config=False))
    ao.quantize_(model[1], ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    ao.quantize_(model[2], ao.Float8WeightOnlyConfig(set_inductor_config=False))
    # Without a GPU, torchao casts activations to float8 only in this emulated form.
    float8.convert_to_float8_training(model[3], config=float8.Float8LinearConfig(emulate=True))
    return Workload(model, (layers.features().bfloat16(),))
