"""Turns the keywords of `assert_compiles_accurately` into options, and refuses wrong ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..check.check_options import CheckOptions
from ..check.runs.compilation import why_no_backend
from ..check.subject import why_it_does_not_fit
from ..core.configuration import EMULATIONS, Configuration, parse_choice, parse_value
from ..core.device_types import HOST
from ..core.errors import InputError
from ..core.workload import Workload
from ..tensors.calls import as_module
from ..tensors.devices import open_device, why_unknown
from ..tensors.leaves import tensors_in

# What `Configuration.backend` says if the backend was given as a function.
_UNNAMED_BACKEND = "function"


def options_from_keywords(
    workload: Workload,
    axes: Mapping[str, Any],
    device: Any,
    backend: str | Callable[..., Any],
    explore: bool,
    kernel_check: bool,
    emulate: str | None,
) -> CheckOptions:
    target = _where_it_is(workload) if device is None else _named_device(device)
    values: dict[str, Any] = {
        # A torch.dtype will do for its name.
        axis: parse_value(axis, str(value).removeprefix("torch."))
        for axis, value in {**axes, "device": target.type}.items()
    }
    function = backend if callable(backend) else None
    for keyword, value in (("explore", explore), ("kernel_check", kernel_check)):
        if not isinstance(value, bool):
            raise TypeError(f"{keyword} must be True or False, not {value!r}")
    name = _UNNAMED_BACKEND if function else str(backend)
    if emulate is not None:
        emulate = parse_choice("emulation", str(emulate), EMULATIONS)
    config = Configuration(**values, backend=name, explore=explore, emulate=emulate)
    for problem in (
        config.conflict,
        why_it_does_not_fit(workload, config),
        open_device(config.device).why_absent(),
        None if function else why_no_backend(config.backend),
    ):
        if problem:
            raise InputError(problem)
    return CheckOptions(
        config,
        card=target.index or 0,
        kernel_check=kernel_check,
        backend_function=function,
        moves_tensors=device is not None,
    )


def _where_it_is(workload: Workload) -> torch.device:
    """An accelerator that holds a weight or an input, or else the CPU."""
    devices = (t.device for _, t in tensors_in([as_module(workload.model), workload.inputs]))
    return next((each for each in devices if each.type != HOST.name), torch.device(HOST.name))


def _named_device(device: Any) -> torch.device:
    if isinstance(device, str):
        if problem := why_unknown(parse_value("device", device.partition(":")[0])):
            raise InputError(problem)
        return torch.device(device.strip().lower())
    return torch.device(device)
