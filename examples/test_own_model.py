"""Does my model survive compilation?    pytest examples/test_own_model.py"""

import torch
from torch import nn

from pytest_inductor_accuracy import Workload, accuracy_model


def classifier():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    )


@accuracy_model
def served() -> Workload:
    """Four tests: static and dynamic shapes, each with the Python and the C++ wrapper."""
    return Workload(classifier(), inputs=(torch.randn(4, 3, 16, 16),))


@accuracy_model(mode="training", shape="dynamic", wrapper="default")
def trained() -> Workload:
    """Compares gradients and BatchNorm's statistics too, at two image sizes."""
    return Workload(
        classifier(),
        inputs=(torch.randn(4, 3, 16, 16),),
        more_inputs=[(torch.randn(4, 3, 21, 21),)],
        loss=lambda logits: -logits.log_softmax(-1)[:, 0].mean(),
    )
