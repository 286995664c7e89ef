"""A workload made ready for one cell, from which every run takes a fresh copy."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pytest_inductor_accuracy.check.copying import Copier, share_state
from pytest_inductor_accuracy.check.devices import Device
from pytest_inductor_accuracy.check.faults import CellEnded, headline
from pytest_inductor_accuracy.check.leaves import attribute_state, tensors_in
from pytest_inductor_accuracy.check.precision import ORDINARY_FLOATS, PRECISIONS
from pytest_inductor_accuracy.check.seeding import seed_everything
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.suites.loaded import Loaded
from pytest_inductor_accuracy.workload import Inputs

Calls = list[Inputs]


def split_inputs(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def invoke(model: Callable[..., Any], inputs: Inputs) -> Any:
    args, kwargs = split_inputs(inputs)
    return model(*args, **kwargs)


@dataclass
class Instance:
    """One run's own model and inputs."""

    model: torch.nn.Module
    calls: Calls


class Subject:
    def __init__(self, job: Job, load: Callable[[Job], Loaded], dtype: str | None = None) -> None:
        self.job = job
        self.config = job.cell.config
        self.device = Device(self.config.device, job.card)
        self.dtype = dtype or self.config.dtype
        self.precision = PRECISIONS[self.dtype]
        self.notes: list[str] = []
        self._load = load
        self.loaded, built = self._build()
        self.model, self.calls = built.model, built.calls
        self.notes += self.loaded.notes
        if self.config.channels_last and not any(
            tensor.ndim in (4, 5) for _, tensor in tensors_in([self.model, self.calls])
        ):
            self.notes.append("channels_last changes nothing: no weight or input is an image")

    def instance(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        share_weights: bool | None = None,
    ) -> Instance:
        """A copy with its own mutable state, by default in the cell's dtype and on its device."""
        if share_weights is None:
            share_weights = self.loaded.read_only_weights and dtype is None and device is None
        copier = Copier(dtype, device)
        try:
            return Instance(copier.copy_model(self.model, share_weights), copier.copy(self.calls))
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
        # It holds something that deepcopy refuses, such as a lock.
        copier = Copier(dtype, device)
        model = self._build()[1].model
        if share_state(model, self.model):  # Its function hands out one object, such as a global.
            model = self._copy_what_can_be(copier, share_weights)
        else:
            _convert_in_place(model, dtype or self.precision.storage, device or self.device.target)
        return Instance(model, copier.copy(self.calls))

    def _copy_what_can_be(self, copier: Copier, share_weights: bool) -> torch.nn.Module:
        copier.keep_uncopyable(self.model)
        try:
            return copier.copy_model(self.model, share_weights)
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            reason = (
                "each run needs its own model, but this one cannot be copied, and its function "
                f"does not build a new one ({headline(error)})"
            )
            raise CellEnded(Result(Status.MODEL_FAIL_TO_LOAD, reason)) from None

    def _build(self) -> tuple[Loaded, Instance]:
        seed_everything(self.job.seed)
        loaded = self._load(self.job)
        workload = loaded.workload
        model = workload.model
        if not isinstance(model, torch.nn.Module):
            model = _Function(model)
        if not (self.config.training and loaded.trains_in_train_mode):
            model.eval()
        elif not any(module.training for module in model.modules()):
            model.train()  # A mixture of modes is deliberate, as with frozen BatchNorm.
        if any(torch.nn.parameter.is_lazy(weight) for weight in model.parameters()):
            with torch.no_grad():
                invoke(model, Copier().copy(workload.inputs))
        _convert_in_place(model, self.precision.storage, self.device.target)
        given = [workload.inputs, *workload.more_inputs]
        calls = Copier(self.precision.storage, self.device.target).copy(given)
        if self.config.channels_last:
            for _, tensor in tensors_in([model, calls]):
                if tensor.ndim in (4, 5):
                    layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
                    tensor.data = tensor.data.contiguous(memory_format=layout)
        return loaded, Instance(model, calls)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # A bound method brings its module, whose weights and buffers must be found.
        self.owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _convert_in_place(model: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """One tensor at a time, so that a large model is never held twice."""
    model.to(device)
    attributes = [value for _, value in attribute_state(model) if isinstance(value, torch.Tensor)]
    for tensor in (*model.parameters(), *model.buffers(), *attributes):
        wanted = dtype if tensor.dtype in ORDINARY_FLOATS else tensor.dtype
        if (tensor.dtype, tensor.device) != (wanted, device):
            tensor.data = tensor.data.to(device, wanted)
