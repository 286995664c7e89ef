"""All that differs between cpu, cuda and xpu."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


class Device:
    def __init__(self, kind: str, card: int = 0) -> None:
        self.kind = kind
        self.card = card

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def target(self) -> torch.device:
        return torch.device("cpu") if self.is_cpu else torch.device(self.kind, self.card)

    @property
    def _module(self) -> Any:
        return getattr(torch, self.kind)

    def why_absent(self) -> str | None:
        if self._module.is_available():
            return None
        return f"torch {torch.__version__} finds no {self.kind} device on this machine"

    def count(self) -> int:
        return int(self._module.device_count())

    def hardware(self) -> str:
        if self.is_cpu:
            return f"{_processor_name()} ({torch.backends.cpu.get_cpu_capability()})"
        return str(self._module.get_device_name(self.card))

    def has_fp64(self) -> bool:
        return self.kind != "xpu" or bool(self._module.get_device_properties(self.card).has_fp64)

    def activate(self) -> None:
        """Make this the current card, with repeatable arithmetic and no TF32."""
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if not self.is_cpu:
            self._module.set_device(self.card)
            # CPU kernels repeat anyway, and there the flag swaps some of Inductor's lowerings
            # for fallbacks, which would hide their faults.
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.mkldnn.deterministic = True  # type: ignore[assignment]
        if self.kind == "xpu":
            torch.backends.mkldnn.allow_tf32 = False  # type: ignore[assignment]

    @contextlib.contextmanager
    def autocast(self, dtype: torch.dtype | None) -> Iterator[None]:
        if dtype is None:
            yield
            return
        with torch.autocast(self.kind, dtype=dtype):
            yield

    def synchronize(self) -> None:
        """Wait for queued kernels, so that their errors belong to the run that launched them."""
        if not self.is_cpu:
            self._module.synchronize(self.card)

    def release_memory(self) -> None:
        """Give back what the allocators keep from earlier runs."""
        if not self.is_cpu:
            self._module.empty_cache()
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError):  # Only glibc has it.
                ctypes.CDLL(None).malloc_trim(0)

    def random_state(self) -> bytes:
        states = [torch.get_rng_state()]
        if not self.is_cpu:
            states.append(self._module.get_rng_state(self.card))
        return torch.cat(states).numpy().tobytes()


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
