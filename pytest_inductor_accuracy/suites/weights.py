"""Makes random weights carry signal, so that a fault in any layer reaches the outputs.

Libraries initialise for training: zero final gains, layer scales of 1e-6, BatchNorm statistics
that fit no data. Whole blocks of such a model could be miscompiled with no effect.
"""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from pytest_inductor_accuracy.check.subject import invoke
from pytest_inductor_accuracy.workload import Inputs

# Keeps dropout in the compiled graph, but never drops anything.
NEGLIGIBLE_DROPOUT = 1e-30

_SPREAD = 0.1
_SMALLEST_REAL_GAIN = 0.1
_GAIN = 0.3
_LARGEST_BOOST = 4.0


def silence_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d) and module.p:
            module.p = NEGLIGIBLE_DROPOUT


@torch.no_grad()
def give_signal(model: nn.Module, calibration: Inputs) -> None:
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.numel() and _is_constant(weight):
            weight.copy_(_varied(name.rpartition(".")[2], weight))
    _calibrate(model, calibration)


def _is_constant(weight: torch.Tensor) -> bool:
    ends = weight.flatten()[[0, len(weight.flatten()) // 2, -1]]  # Spares a pass over most.
    return bool(ends.min() == ends.max() and weight.min() == weight.max())


def _varied(name: str, weight: torch.Tensor) -> torch.Tensor:
    value, noise = float(weight.flatten()[0]), torch.randn(weight.shape)
    if "bias" in name or "beta" in name:
        return value + _SPREAD * noise
    if value == 0 and weight.squeeze().ndim > 1:
        return noise * (weight[0].numel() ** -0.5 if name == "weight" else _SPREAD)
    return (value if abs(value) >= _SMALLEST_REAL_GAIN else _GAIN) * (1 + _SPREAD * noise)


def _calibrate(model: nn.Module, inputs: Inputs) -> None:
    """One pass that fits each layer to what really reaches it."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    fitted: set[nn.Module] = set()

    def fit_statistics(norm: Any, args: tuple[Any, ...]) -> None:
        if norm not in fitted and args:
            fitted.add(norm)
            variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), 1, correction=0)
            norm.running_mean.copy_(mean)
            # A channel that is nearly constant on this batch must not blow up on the next.
            norm.running_var.copy_(variance + _SPREAD * variance.mean() + 1e-5)

    def boost(layer: Any, args: tuple[Any, ...], output: Any) -> Any:
        if layer in fitted or not isinstance(output, torch.Tensor) or len(args) != 1:
            return None
        fitted.add(layer)
        size = float(output.square().mean().sqrt())
        if not 0 < size < 0.8:
            return None
        layer.weight.mul_(min(1 / size, _LARGEST_BOOST))
        return layer.forward(*args)

    modes = {module: module.training for module in model.modules()}
    with contextlib.ExitStack() as hooks:
        for module in modes:
            variance = getattr(module, "running_var", None)
            if isinstance(variance, torch.Tensor) and bool((variance == 1).all()):
                hooks.enter_context(module.register_forward_pre_hook(fit_statistics))
            elif isinstance(module, nn.Linear | nn.Conv2d) and uses[module.weight] == 1:
                hooks.enter_context(module.register_forward_hook(boost))
        model.eval()
        invoke(model, inputs)
    for module, training in modes.items():
        module.training = training
