"""What differs between devices and needs torch. `core/device_types.py` has the rest."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..core.device_types import DEVICE_TYPES, device_type
from ..core.errors import suggest
from .calls import invoke
from .eager_internals import plain_eager, vendors_device
from .flags import backend_flag, repeatable_libraries

# Added to 1, this is lost in float32 but not in float64.
_FINER_THAN_FLOAT32 = 2.0**-40
_DRIVER_QUERY_SECONDS = 30


class Device:
    """One card of an accelerator, driven through its module in torch, such as `torch.cuda`.

    Get one from `open_device`. Few modules have all that `torch.cuda` has. What one lacks is asked
    of `torch.accelerator`, or else done without.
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

    def _call(self, name: str, *args: Any, common: str | None = None) -> Any:
        """The module's function, or the one named `common` in torch.accelerator. Else None."""
        if function := getattr(self._module, name, None):
            return invoke(function, args)
        current = torch.accelerator.current_accelerator()
        if common and current is not None and current.type == self.kind:
            with contextlib.suppress(RuntimeError):  # A backend need not implement all of it.
                return invoke(getattr(torch.accelerator, common), args)
        return None

    def is_known_to_torch(self) -> bool:
        try:
            torch.device(self.kind)
        except RuntimeError:
            return False
        return True

    def why_absent(self) -> str | None:
        if self.is_known_to_torch() and self._call("is_available", common="is_available"):
            return None
        return f"torch {torch.__version__} finds no {self.kind} device on this machine"

    def count(self) -> int:
        return int(self._call("device_count", common="device_count") or 1)

    def hardware(self) -> str:
        return str(self._call("get_device_name", self.card) or self.kind)

    def platform(self) -> dict[str, str]:
        """What a result records: the card, and the software that makes and runs its kernels."""
        packages = {"triton", getattr(self._module, "__name__", "").partition(".")[0]} - {"torch"}
        owners = importlib.metadata.packages_distributions()
        versions = {
            package: importlib.metadata.version(owners[package][0])
            for package in sorted(packages & owners.keys())
        }
        return {"hardware": self.hardware(), **versions}

    def free_memory(self) -> int | None:
        """In bytes. None if it is unknown, and then cells do not share the card."""
        with contextlib.suppress(RuntimeError):  # Some of Intel's drivers cannot tell.
            if free_and_total := self._call("mem_get_info", self.card, common="get_memory_info"):
                return int(free_and_total[0])
        return None

    def ran_out_of_memory(self) -> bool:
        """Whether an allocation of this process has failed, even if the error was caught."""
        with unless_the_card_is_broken():
            if self._in_use():
                counts = self._call("memory_stats", self.card, common="memory_stats") or {}
                return bool(counts.get("num_ooms"))
        return False

    @functools.cached_property
    def has_fp64(self) -> bool:
        """Some devices refuse float64, and others silently work in float32."""
        try:
            one = torch.ones(1, dtype=torch.float64).to(self.target)
            return bool(((one + _FINER_THAN_FLOAT32) - one).cpu() > 0)
        except (TypeError, RuntimeError):
            return False

    def upstream_tolerates_unsteady_eager(self) -> bool:
        """The upstream harness demands equal eager runs, except from a ROCm build of torch."""
        return bool(torch.version.hip)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Make this the current card, with repeatable libraries and no TF32. Undo it on exit."""
        with repeatable_libraries(), self._current_card():
            yield

    def batch_invariant_libraries(self) -> contextlib.AbstractContextManager[None]:
        """Settings with which the device's libraries treat a row alike in any batch."""
        return contextlib.nullcontext()

    def autocast(self, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.kind, dtype=dtype)

    def synchronize(self) -> None:
        """Wait for queued kernels, so that their errors belong to the run that launched them."""
        self._call("synchronize", common="synchronize")

    def is_broken(self) -> bool:
        """Whether a kernel's fault, such as an illegal access, has spoilt it for this process."""
        with unless_the_card_is_broken():
            self.synchronize()
            return False
        return True

    def release_memory(self) -> None:
        """Give back the memory that the allocators have kept from earlier runs."""
        self._call("empty_cache", common="empty_cache")
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
                ctypes.CDLL(None).malloc_trim(0)

    def random_state(self) -> bytes:
        """It changes whenever a model on this device draws a random number through torch."""
        with plain_eager():
            states = [torch.get_rng_state(), self._call("get_rng_state", self.card)]
            return b"".join(state.numpy().tobytes() for state in states if state is not None)

    @contextlib.contextmanager
    def restoring_generators(self) -> Iterator[None]:
        """On exit, each card of this type that is in use has its earlier random state again."""
        cards = range(self.count() if self._in_use() else 0)
        states = [self._call("get_rng_state", card) for card in cards]
        try:
            yield
        finally:
            with unless_the_card_is_broken():
                for card, state in enumerate(states):
                    self._call("set_rng_state", state, card)

    def _in_use(self) -> bool:
        """Whether this process has started the device. Most questions to it would start it."""
        started = self._call("is_initialized")
        return not self.why_absent() if started is None else bool(started)

    @contextlib.contextmanager
    def _current_card(self) -> Iterator[None]:
        # Selecting a card takes some of its memory. So a fresh child must not go "back" to card 0,
        # which may be running another cell.
        before = self.card
        if self._in_use():
            before = self._call("current_device", common="current_device_index") or 0
        self._call("set_device", self.card, common="set_device_index")
        try:
            yield
        finally:
            with unless_the_card_is_broken():
                self._call("set_device", before, common="set_device_index")


class _Cpu(Device):
    has_fp64 = True

    def free_memory(self) -> None:
        """The queue measures the host's memory itself."""

    @property
    def target(self) -> torch.device:
        return torch.device("cpu")

    def hardware(self) -> str:
        return f"{_processor_name()} ({torch.backends.cpu.get_cpu_capability()})"

    def platform(self) -> dict[str, str]:
        return {"hardware": self.hardware()}

    def activated(self) -> Any:
        return repeatable_libraries()


class _Cuda(Device):
    has_fp64 = True

    def platform(self) -> dict[str, str]:
        rocm = torch.version.hip
        versions = {
            "rocm" if rocm else "cuda": rocm or torch.version.cuda,
            "miopen" if rocm else "cudnn": _unless_it_fails(torch.backends.cudnn.version),
            "driver": _unless_it_fails(_amd_driver if rocm else _nvidia_driver),
        }
        return super().platform() | {name: str(v) for name, v in versions.items() if v}

    @contextlib.contextmanager
    def batch_invariant_libraries(self) -> Iterator[None]:
        """cuBLAS splits a sum by the size of the batch, unless told not to. Only cuBLASLt obeys."""
        cuda: Any = torch.backends.cuda
        names = [f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")]
        before = {
            name: (getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k"))
            for name in names
        }
        library = cuda.preferred_blas_library()
        cuda.preferred_blas_library("cublaslt")
        try:
            for name in names:
                setattr(cuda.matmul, name, (False, False))
            yield
        finally:
            for name, value in before.items():
                setattr(cuda.matmul, name, value)
            cuda.preferred_blas_library(library)


class _Xpu(Device):
    def platform(self) -> dict[str, str]:
        driver = self._module.get_device_properties(self.card).driver_version
        return super().platform() | {"driver": str(driver)}

    @functools.cached_property
    def has_fp64(self) -> bool:
        return bool(self._module.get_device_properties(self.card).has_fp64)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        with super().activated(), backend_flag(torch.backends.mkldnn, "allow_tf32", False):
            yield


class _Mps(Device):
    has_fp64 = False

    def hardware(self) -> str:
        return str(torch.backends.mps.get_name())

    def platform(self) -> dict[str, str]:
        """Metal's compiler and driver come with the system."""
        return {"hardware": self.hardware(), "driver": f"macOS {platform.mac_ver()[0]}"}

    def free_memory(self) -> None:
        """Its memory is the host's, so a figure of its own would count it twice."""


_SUBCLASSES = {"cpu": _Cpu, "cuda": _Cuda, "xpu": _Xpu, "mps": _Mps}


def open_device(kind: str, card: int = 0) -> Device:
    # torch loads most vendors' packages by itself. The others register their device on import.
    if not hasattr(torch, kind) and importlib.util.find_spec(f"torch_{kind}"):
        importlib.import_module(f"torch_{kind}")
    return _SUBCLASSES.get(kind, Device)(kind, card)


def why_unknown(kind: str) -> str | None:
    """A listed device that this machine lacks is absent. Any other name is probably mistyped."""
    if kind in DEVICE_TYPES or open_device(kind).is_known_to_torch():
        return None
    names = ["cpu", *accelerator_names()]
    hint = suggest(kind, names) or f" Choose from {', '.join(names)}, or install torch_{kind}."
    return f"unknown device {kind!r}.{hint}"


def accelerator_names() -> list[str]:
    """The listed types, and a vendor's if one is registered. This machine need not have them."""
    names = [name for name, known in DEVICE_TYPES.items() if known.is_accelerator]
    vendors = vendors_device()
    return list(dict.fromkeys([*names, vendors] if hasattr(torch, vendors) else names))


def accelerators() -> list[Device]:
    """The first card of each type that has a module in torch."""
    return [open_device(name) for name in accelerator_names() if hasattr(torch, name)]


def unless_the_card_is_broken() -> contextlib.suppress:
    """After a kernel's illegal access, calls to its card raise. That must not hide the result."""
    return contextlib.suppress(RuntimeError)


def _unless_it_fails(find_version: Callable[[], Any]) -> Any:
    with contextlib.suppress(RuntimeError, OSError, subprocess.SubprocessError):
        return find_version()


def _nvidia_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.check_output(query, text=True, timeout=_DRIVER_QUERY_SECONDS)
    return answer.partition("\n")[0].strip()


def _amd_driver() -> str:
    return Path("/sys/module/amdgpu/version").read_text().strip()


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
