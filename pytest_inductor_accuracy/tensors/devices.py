"""All that differs between devices, as far as it needs torch. `core/devices.py` has the rest."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pytest_inductor_accuracy.core.devices import DEVICE_TYPES, device_type
from pytest_inductor_accuracy.tensors.flags import (
    backend_flag,
    deterministic_algorithms,
    repeatable_libraries,
)


class Device:
    """One card of an accelerator, driven through its module in torch, such as `torch.cuda`.

    Get one from `open_device`. A type of device needs a subclass only where it departs from this.
    """

    def __init__(self, kind: str, card: int = 0) -> None:
        self.kind = kind
        self.card = card
        self.type = device_type(kind)

    @property
    def target(self) -> torch.device:
        return torch.device(self.kind, self.card)

    @property
    def _module(self) -> Any:
        """None for a vendor's device whose package is not installed."""
        return getattr(torch, self.kind, None)

    def why_absent(self) -> str | None:
        if self._module is not None and self._module.is_available():
            return None
        return f"torch {torch.__version__} finds no {self.kind} device on this machine"

    def count(self) -> int:
        return int(self._module.device_count())

    def hardware(self) -> str:
        return str(self._module.get_device_name(self.card))

    def platform(self) -> dict[str, str]:
        """What a result records about this device."""
        return {"hardware": self.hardware()}

    def has_fp64(self) -> bool:
        return True

    def upstream_tolerates_unsteady_eager(self) -> bool:
        """The upstream harness demands equal eager runs, except from a ROCm build of torch."""
        return bool(torch.version.hip)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Make this the current card, with repeatable arithmetic and no TF32. Undo it on exit."""
        with repeatable_libraries(), self._current_card(), deterministic_algorithms():
            yield

    @contextlib.contextmanager
    def autocast(self, dtype: torch.dtype | None) -> Iterator[None]:
        with contextlib.nullcontext() if dtype is None else torch.autocast(self.kind, dtype=dtype):
            yield

    def synchronize(self) -> None:
        """Wait for queued kernels, so that their errors belong to the run that launched them."""
        self._module.synchronize(self.card)

    def release_memory(self) -> None:
        """Give back the memory that the allocators have kept from earlier runs."""
        self._module.empty_cache()
        _release_host_memory()

    def random_state(self) -> bytes:
        """It changes whenever a model on this device draws a random number through torch."""
        states = [torch.get_rng_state(), self._module.get_rng_state(self.card)]
        return torch.cat(states).numpy().tobytes()

    @contextlib.contextmanager
    def restoring_generators(self) -> Iterator[None]:
        """On exit, each card of this type that is in use has its earlier random state again."""
        module = self._module
        states = [
            module.get_rng_state(card) for card in range(self.count() if self._in_use() else 0)
        ]
        try:
            yield
        finally:
            with unless_the_card_is_broken():
                for card, state in enumerate(states):
                    module.set_rng_state(state, card)

    def _in_use(self) -> bool:
        """Whether this process has started the device. Most questions to it would start it."""
        module = self._module
        return module is not None and getattr(module, "is_initialized", module.is_available)()

    @contextlib.contextmanager
    def _current_card(self) -> Iterator[None]:
        # Selecting a card takes some of its memory. So a fresh child must not go "back" to card 0,
        # which may be running another cell.
        before = self._module.current_device() if self._in_use() else self.card
        self._module.set_device(self.card)
        try:
            yield
        finally:
            with unless_the_card_is_broken():
                self._module.set_device(before)


class _Cpu(Device):
    @property
    def target(self) -> torch.device:
        return torch.device("cpu")

    def hardware(self) -> str:
        return f"{_processor_name()} ({torch.backends.cpu.get_cpu_capability()})"

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        # CPU kernels repeat without deterministic algorithms. That flag would also replace some of
        # Inductor's lowerings by fallbacks, and so hide their faults.
        with repeatable_libraries():
            yield

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        _release_host_memory()

    def random_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()


class _Cuda(Device):
    def platform(self) -> dict[str, str]:
        return super().platform() | ({"rocm": torch.version.hip} if torch.version.hip else {})


class _Xpu(Device):
    def has_fp64(self) -> bool:
        return bool(self._module.get_device_properties(self.card).has_fp64)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        with super().activated(), backend_flag(torch.backends.mkldnn, "allow_tf32", False):
            yield


_SUBCLASSES = {"cpu": _Cpu, "cuda": _Cuda, "xpu": _Xpu}


def open_device(kind: str, card: int = 0) -> Device:
    return _SUBCLASSES.get(kind, Device)(kind, card)


def accelerators() -> list[Device]:
    """The first card of each known type, whether or not this machine has one."""
    return [open_device(name) for name, known in DEVICE_TYPES.items() if known.is_accelerator]


def unless_the_card_is_broken() -> contextlib.suppress:
    """After a kernel's illegal access, calls to its card raise. That must not hide the result."""
    return contextlib.suppress(RuntimeError)


def _release_host_memory() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
            ctypes.CDLL(None).malloc_trim(0)


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
