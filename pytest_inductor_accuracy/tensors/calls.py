"""Calls a model. A diagnosis copies this file into its script, so it imports only torch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def split_inputs(
    inputs: Sequence[Any] | Mapping[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def invoke(model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any]) -> Any:
    args, kwargs = split_inputs(inputs)
    return model(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # A bound method brings its module, whose weights and buffers must be found.
        self.owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
