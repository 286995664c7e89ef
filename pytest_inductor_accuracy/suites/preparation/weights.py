"""Makes random weights carry signal, so that a fault in any layer reaches the outputs.

Libraries initialise for training: zero final gains, layer scales of 1e-6, BatchNorm statistics
that fit no data. Whole blocks of such a model could be miscompiled with no effect.
"""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...core.workload import Inputs
from ...tensors.calls import invoke

# Keeps dropout in the compiled graph, but never drops anything.
NEGLIGIBLE_DROPOUT = 1e-30

_SPREAD = 0.1
_SMALLEST_REAL_GAIN = 0.1
_BATCH_NORM_SHIFT = 1.0
_KINKED = (nn.ReLU, nn.GELU)
_LARGEST_BOOST = 8.0
# Attention that is nearly uniform would hide faults in its queries and keys.
_QUERY_OR_KEY = re.compile(r"(q|k|qkv|query|key)(_proj|_lin)?")
_QUERY_AND_KEY_SIZE = 1.6
# Keep residual branches weaker than the main path, or a deep model amplifies rounding errors.
_BRANCH_SIZE = 0.35
_HIDDEN_SIZE = 0.6
# Calibration does not rescale a layer whose gain is below this, because it may be small on purpose:
# T5 folds attention's scale into its query weights.
_WEAK_GAIN = 0.14
_SAMPLED_ROWS = 64


def silence_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d) and module.p:
            module.p = NEGLIGIBLE_DROPOUT


@torch.no_grad()
def give_signal(model: nn.Module, calibration: Inputs) -> None:
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.numel() and _is_constant(weight):
            weight.copy_(_varied(name.rpartition(".")[2], weight))
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not _is_query_or_key(name):
            _strengthen_if_faint(layer)
    calls = _calibrate(model, calibration, Counter())
    if any(isinstance(layer, nn.Linear) and count > 1 for layer, count in calls.items()):
        _calibrate(model, calibration, calls)


def _is_constant(weight: torch.Tensor) -> bool:
    # Check three elements first, which rules out most weights without reading all of them.
    ends = weight.flatten()[[0, len(weight.flatten()) // 2, -1]]
    return bool(ends.min() == ends.max() and weight.min() == weight.max())


def _varied(name: str, weight: torch.Tensor) -> torch.Tensor:
    value, noise = float(weight.flatten()[0]), torch.randn(weight.shape)
    if "bias" in name or "beta" in name:
        return value + _SPREAD * noise
    if value == 0 and weight.squeeze().ndim > 1:
        return noise * (weight[0].numel() ** -0.5 if name == "weight" else _SPREAD)
    return (value if abs(value) >= _SMALLEST_REAL_GAIN else 1.0) * (1 + _SPREAD * noise)


def _strengthen_if_faint(layer: nn.Linear) -> None:
    """Scale up weights so small that the output is just the bias (BEiT's head, gMLP's gates)."""
    gain = _rms(layer.weight[:_SAMPLED_ROWS]) * math.sqrt(layer.in_features)
    if 0 < gain < _WEAK_GAIN:
        layer.weight.div_(gain)


def _calibrate(model: nn.Module, inputs: Inputs, repeats: Counter[nn.Module]) -> Counter[nn.Module]:
    """Run the model once, and adjust each layer to the first input that it gets.

    Returns how often each layer was called. `repeats` is that count from an earlier pass, if any.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    calls: Counter[nn.Module] = Counter()

    def once(fit: Callable[..., Any]) -> Callable[..., Any]:
        def hook(module: nn.Module, args: tuple[Any, ...], *output: Any) -> Any:
            if len(args) != 1:
                return None
            calls[module] += 1
            return fit(module, args[0], *output) if calls[module] == 1 else None

        return hook

    modes = {module: module.training for module in model.modules()}
    activated_first = set(_activated_before_their_norm(model))
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            variance = getattr(module, "running_var", None)
            if isinstance(variance, torch.Tensor) and bool((variance == 1).all()):
                hooks.enter_context(module.register_forward_pre_hook(once(_fit_batch_norm)))
            elif module in activated_first:
                hooks.enter_context(module.register_forward_hook(once(_shift_off_the_kink)))
            elif isinstance(module, nn.Linear | nn.Conv2d) and uses[id(module.weight)] == 1:
                fit = once(functools.partial(_fit_layer, name, repeats[module] or 1))
                hooks.enter_context(module.register_forward_hook(fit))
        model.eval()
        invoke(model, inputs)
    for module, training in modes.items():
        module.training = training
    return calls


def _fit_batch_norm(norm: Any, features: torch.Tensor) -> None:
    variance, mean = torch.var_mean(features.transpose(0, 1).flatten(1), 1, correction=0)
    norm.running_mean.copy_(mean)
    # Pad the variance, or a channel that is nearly constant in this batch would blow up in another.
    norm.running_var.copy_(variance + _SPREAD * variance.mean() + 1e-5)
    # Shift the output away from zero. With values centred on a ReLU's kink, each layer amplifies
    # rounding errors, until they are large enough to hide a real fault.
    if norm.bias is not None:
        norm.bias.add_(norm.weight.abs() * _BATCH_NORM_SHIFT)


def _activated_before_their_norm(model: nn.Module) -> Iterator[nn.Module]:
    """Convolutions that are followed by an activation and only then a BatchNorm, as in ConvMixer.

    That BatchNorm cannot shift values away from the activation's kink, so the convolution must.
    """
    for chain in model.modules():
        steps = list(chain) if isinstance(chain, nn.Sequential) else []
        for layer, activation, norm in zip(steps, steps[1:], steps[2:], strict=False):
            biased = isinstance(layer, nn.Conv2d) and layer.bias is not None
            if biased and isinstance(activation, _KINKED) and isinstance(norm, nn.BatchNorm2d):
                yield layer


def _shift_off_the_kink(layer: Any, features: torch.Tensor, output: torch.Tensor) -> Any:
    deviation, mean = torch.std_mean(output.transpose(0, 1).flatten(1), 1, correction=0)
    layer.bias.add_(_BATCH_NORM_SHIFT * deviation - mean)
    return layer.forward(features)


def _fit_layer(name: str, repeats: int, layer: Any, features: torch.Tensor, output: Any) -> Any:
    """Rescale a layer's weights, so that its output is large enough to affect the model's."""
    if not isinstance(output, torch.Tensor):
        return None
    on_tokens = isinstance(layer, nn.Linear) and output.ndim > 2
    common = None
    if on_tokens and layer.bias is not None:
        # Subtract the mean over tokens. It would otherwise grow with depth, until all tokens look
        # alike and attention is uniform.
        common = (output - layer.bias).flatten(0, -2).mean(0)
        output = output - layer.bias - common
    size, wanted = _rms(output), _token_layer_size(name, layer, repeats) if on_tokens else 1.0
    if size <= _WEAK_GAIN * _rms(features) or (size > wanted and not on_tokens):
        return None
    factor = min(wanted / size, _LARGEST_BOOST)
    layer.weight.mul_(factor)
    if common is not None:
        layer.bias.sub_(factor * common)
    return layer.forward(features)


def _token_layer_size(name: str, layer: nn.Linear, repeats: int) -> float:
    if _is_query_or_key(name):
        return _QUERY_AND_KEY_SIZE
    if layer.out_features > layer.in_features:
        return _HIDDEN_SIZE
    # Weaken a block that is applied repeatedly, as in ALBERT, or all tokens converge to one value.
    return _BRANCH_SIZE / math.sqrt(repeats)


def _is_query_or_key(name: str) -> bool:
    return bool(_QUERY_OR_KEY.fullmatch(name.rpartition(".")[2]))


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())
