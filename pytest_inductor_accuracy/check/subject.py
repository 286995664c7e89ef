"""A workload made ready for one configuration. Every run takes a fresh copy of it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compiler import dynamo
from ..compiler.seeding import seed_everything
from ..core.configuration import AS_GIVEN, Configuration
from ..core.errors import BadWorkload, CannotRunHere, describe_error
from ..core.workload import Inputs, Loaded, Workload
from ..tensors.calls import as_module, invoke, reachable_from
from ..tensors.copies.borrowing import SavedState
from ..tensors.copies.conversion import convert_in_place
from ..tensors.copies.copier import Copier, share_state
from ..tensors.copies.outsiders import Outsiders
from ..tensors.devices import Device, open_device
from ..tensors.leaves import tensors_in
from ..tensors.precision import PRECISIONS, Precision, given_precision
from .check_options import CheckOptions
from .runs.optimizer import train_with_adamw, train_with_sgd
from .runs.program import Manner

Calls = list[Inputs]
# For each input tensor, by its path, the dimensions to compile as symbolic.
Dimensions = dict[str, list[int]]
# Builds the workload. The check owns what it returns, and may call it again for another model.
Load = Callable[[], Loaded]

_IMAGE_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_TRAINING_PROGRAMS = {"sgd": train_with_sgd, "adamw": train_with_adamw}


@dataclass(frozen=True)
class Instance:
    """One run's own model and inputs, and the loss, which may refer to that model's weights."""

    model: torch.nn.Module
    calls: Calls
    loss: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Subject:
    """The model and inputs under test, in the dtype, layout and mode of the configuration.

    Each run calls `instance` for a copy, so that no run sees the state that another left. Only if
    no copy can be had do the runs take turns with this model itself.
    """

    options: CheckOptions
    device: Device
    precision: Precision
    loaded: Loaded
    model: torch.nn.Module
    calls: Calls
    load: Load
    # Cleared if the model turns out to call none of the compiled parts that it holds.
    calls_compiled_parts: bool = True
    # Set if it turns out to call an AOTInductor package, even in eager.
    calls_a_package: bool = False
    # A variation sets these two. Its calls are then final, and the check plans no further ones.
    dynamic: Dimensions | None = None
    manners: Sequence[Manner] = ()
    outsiders: Outsiders = field(default_factory=Outsiders)
    # Once the runs take turns, this holds the state that each must start from.
    _saved: list[SavedState] = field(default_factory=list)

    @property
    def config(self) -> Configuration:
        return self.options.config

    @property
    def workload(self) -> Workload:
        return self.loaded.workload

    @property
    def step_name(self) -> str:
        """What a run takes a snapshot after."""
        return "yield" if self.workload.program else "call"

    @property
    def arrives_compiled(self) -> bool:
        """Whether it is to run as it is. Export and the upstream protocol take a model whole."""
        whole = self.config.is_exported or self.config.protocol == "upstream"
        keeps = self.options.is_users_own and not whole and self.workload.compile is None
        return keeps and self.calls_compiled_parts and dynamo.has_compiled_parts(self.model)

    @property
    def is_borrowed(self) -> bool:
        return bool(self._saved)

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
        self.outsiders.restore()
        if not self.is_borrowed:
            ways = (self._copied, self._built_again, self._copied_in_part)
            for make in () if self.loaded.is_lent else ways:
                if instance := make(Copier(dtype, device), share_weights):
                    return instance
            self._saved.append(SavedState(self.model))
        self._saved[0].restore()
        convert_in_place(self.model, dtype, device, for_a_while=True)
        return Instance(self.model, Copier(dtype, device).copy(self.calls), self.workload.loss)

    def _copied(self, copier: Copier, share_weights: bool) -> Instance | None:
        if (model := try_to_copy(self.model, copier, share_weights)) is None:
            return None
        return Instance(model, copier.copy(self.calls), copier.rebound(self.workload.loss))

    def _built_again(self, copier: Copier, share_weights: bool) -> Instance | None:
        try:
            other = build_subject(self.load, self.options)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The builder may not be repeatable, as when it joins a process group.
            return None
        if share_state(other.model, self.model):  # The builder returned the same object again.
            return None
        convert_in_place(other.model, copier.dtype, copier.device)
        return Instance(other.model, copier.copy(self.calls), other.workload.loss)

    def _copied_in_part(self, copier: Copier, share_weights: bool) -> Instance | None:
        """The copy shares with the model the parts that deepcopy refuses, such as a lock."""
        copier.keep_uncopyable(self.model)
        return self._copied(copier, share_weights)


def build_subject(load: Load, options: CheckOptions) -> Subject:
    """The model that `load` returns is converted in place, so a large one is never held twice."""
    config = options.config
    device = open_device(config.device, options.card)
    seed_everything(options.seed)
    loaded: Loaded = invoke(load, ())
    if config.optimizer:
        loaded = _with_optimizer(loaded, config.optimizer)
    workload = loaded.workload
    _check_fit(workload, config)
    model = as_module(workload.model)
    if not (config.training and loaded.trains_in_train_mode):
        invoke(model.eval, ())
    elif not any(module.training for module in model.modules()):
        # A mixture of modes is left alone: it is how BatchNorm layers are frozen.
        invoke(model.train, ())
    if any(torch.nn.parameter.is_lazy(weight) for weight in model.parameters()):
        with torch.no_grad(), dynamo.uncompiled():
            invoke(model, Copier().copy(workload.inputs))
    precision = _precision(model, workload, options)
    target = device.target if options.moves_tensors else None
    convert_in_place(model, precision.cast_to, target, for_a_while=loaded.is_lent)
    try:
        calls = Copier(precision.cast_to, target).copy([workload.inputs, *workload.more_inputs])
    except (TypeError, NotImplementedError) as error:
        raise BadWorkload(
            f"each run needs its own inputs, and copying raised {describe_error(error)}", "inputs"
        ) from error
    if config.channels_last:
        for image in _images_in([model, calls]):
            image.data = image.data.contiguous(memory_format=_IMAGE_LAYOUTS[image.ndim])
    return Subject(options, device, precision, loaded, model, calls, load)


def _with_optimizer(loaded: Loaded, name: str) -> Loaded:
    """Only a dynamic cell has later inputs that are worth three more steps."""
    given = loaded.workload
    shapes = [[t.shape for _, t in tensors_in(each)] for each in (given.inputs, *given.more_inputs)]
    later = given.more_inputs if any(each != shapes[0] for each in shapes) else ()
    workload = Workload(given.model, given.inputs, later, program=_TRAINING_PROGRAMS[name])
    return dataclasses.replace(loaded, workload=workload, read_only_weights=False)


def try_to_copy(
    model: torch.nn.Module, copier: Copier, share_weights: bool = False
) -> torch.nn.Module | None:
    try:
        return copier.copy_model(model, share_weights)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # Each library refuses in its own way. FSDP raises an AssertionError.
        return None


def why_it_does_not_fit(workload: Workload, config: Configuration) -> str | None:
    for name in ("compile", "program"):
        if getattr(workload, name) is not None and config.is_exported:
            exporter = "--export" if config.export else "the aoti wrapper"
            return f"{exporter} exports single calls, and cannot take {name}="
        if getattr(workload, name) is not None and config.protocol == "upstream":
            return f"the upstream protocol makes its own steps, and cannot take {name}="
    return None


def _check_fit(workload: Workload, config: Configuration) -> None:
    if reason := why_it_does_not_fit(workload, config):
        raise CannotRunHere(reason)
    if any(isinstance(held, torch.optim.Optimizer) for _, held in reachable_from(workload.program)):
        raise BadWorkload(
            "the program holds an optimizer that was made outside it. Each run has its own "
            "weights, so make it inside, from the model that the program is given",
            "program",
        )


def _precision(model: torch.nn.Module, workload: Workload, options: CheckOptions) -> Precision:
    name = options.forced_dtype or options.config.dtype
    if name == AS_GIVEN:
        inputs = [tensor for _, tensor in tensors_in(workload.inputs)]
        precision = given_precision(model.parameters(), inputs, model.buffers())
    else:
        precision = PRECISIONS[name]
    return dataclasses.replace(precision, autocast=precision.autocast or options.outer_autocast)


def _images_in(value: object) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(value) if tensor.ndim in _IMAGE_LAYOUTS]
