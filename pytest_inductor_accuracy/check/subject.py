"""A workload made ready for one configuration. Every run takes a fresh copy of it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pytest_inductor_accuracy.check.options import CheckOptions
from pytest_inductor_accuracy.check.phases import CheckEnded
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import describe_error
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.workload import Inputs, Loaded
from pytest_inductor_accuracy.tensors.calls import as_module, invoke
from pytest_inductor_accuracy.tensors.copying import Copier, share_state
from pytest_inductor_accuracy.tensors.devices import Device, open_device
from pytest_inductor_accuracy.tensors.leaves import attribute_state, tensors_in
from pytest_inductor_accuracy.tensors.precision import ORDINARY_FLOATS, PRECISIONS, Precision
from pytest_inductor_accuracy.tensors.seeding import seed_everything

Calls = list[Inputs]
# Builds the workload. The check owns what it returns, and may call it again for another model.
Load = Callable[[], Loaded]

_IMAGE_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Instance:
    """One run's own model and inputs."""

    model: torch.nn.Module
    calls: Calls


@dataclass(frozen=True)
class Subject:
    """The model and inputs under test, in the dtype, layout and mode of the configuration.

    `build_subject` makes it. Its own model is never run: each run calls `instance` for a copy, so
    that no run sees the state that another left.
    """

    options: CheckOptions
    device: Device
    precision: Precision
    loaded: Loaded
    model: torch.nn.Module
    calls: Calls
    load: Load

    @property
    def config(self) -> Configuration:
        return self.options.config

    @property
    def notes(self) -> list[str]:
        notes = list(self.loaded.notes)
        if self.config.channels_last and not _images_in([self.model, self.calls]):
            notes.append("channels_last changes nothing: no weight or input is an image")
        if dtype := self.options.forced_dtype:
            notes.append(f"ran in {dtype}, as the upstream harness runs this model")
        return notes

    def with_calls(self, calls: Calls) -> "Subject":
        return dataclasses.replace(self, calls=calls)

    def instance(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        share_weights: bool | None = None,
    ) -> Instance:
        """A copy with its own mutable state, by default with the same dtype and device."""
        if share_weights is None:
            share_weights = self.loaded.read_only_weights and dtype is None and device is None
        copier = Copier(dtype, device)
        try:
            return Instance(copier.copy_model(self.model, share_weights), copier.copy(self.calls))
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
        # The model holds something that deepcopy refuses, such as a lock, so it is built again.
        copier = Copier(dtype, device)
        model = build_subject(self.load, self.options).model
        if share_state(model, self.model):  # Its function hands out one object, such as a global.
            model = copy_what_can_be(self.model, copier, share_weights)
        else:
            _convert_in_place(model, dtype or self.precision.storage, device or self.device.target)
        return Instance(model, copier.copy(self.calls))


def build_subject(load: Load, options: CheckOptions) -> Subject:
    """The model that `load` returns is converted in place, so a large one is never held twice."""
    config = options.config
    device = open_device(config.device, options.card)
    precision = PRECISIONS[options.forced_dtype or config.dtype]
    seed_everything(options.seed)
    loaded = load()
    workload = loaded.workload
    model = as_module(workload.model)
    if not (config.training and loaded.trains_in_train_mode):
        model.eval()
    elif not any(module.training for module in model.modules()):
        model.train()  # A mixture of modes is left alone: it is how BatchNorm layers are frozen.
    if any(torch.nn.parameter.is_lazy(weight) for weight in model.parameters()):
        with torch.no_grad():
            invoke(model, Copier().copy(workload.inputs))
    _convert_in_place(model, precision.storage, device.target)
    calls = Copier(precision.storage, device.target).copy([workload.inputs, *workload.more_inputs])
    if config.channels_last:
        for image in _images_in([model, calls]):
            image.data = image.data.contiguous(memory_format=_IMAGE_LAYOUTS[image.ndim])
    return Subject(options, device, precision, loaded, model, calls, load)


def copy_what_can_be(
    model: torch.nn.Module, copier: Copier, share_weights: bool = False
) -> torch.nn.Module:
    """A copy that shares with the model only the parts that deepcopy refuses, such as a lock."""
    copier.keep_uncopyable(model)
    try:
        return copier.copy_model(model, share_weights)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        reason = (
            "each run needs its own model, but this one cannot be copied, and its function "
            f"does not build a new one ({describe_error(error)})"
        )
        raise CheckEnded(Result(Status.MODEL_FAIL_TO_LOAD, reason)) from None


def _images_in(value: object) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(value) if tensor.ndim in _IMAGE_LAYOUTS]


def _convert_in_place(model: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    model.to(device)
    attributes = [value for _, value in attribute_state(model) if isinstance(value, torch.Tensor)]
    for tensor in (*model.parameters(), *model.buffers(), *attributes):
        wanted = dtype if tensor.dtype in ORDINARY_FLOATS else tensor.dtype
        if (tensor.dtype, tensor.device) != (wanted, device):
            tensor.data = tensor.data.to(device, wanted)
