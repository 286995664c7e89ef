"""A driver for Triton, through which a user's own kernels are launched on CPU tensors."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.driver import DriverBase

from ..compiler.card_patches import CardPatch
from ..core.boundary import hands_over
from .card import H100
from .triton_kernel import TARGET, TritonKernel

# Triton keeps the kernels that it has compiled by device. No real GPU has this number.
_DEVICE = -1
# The launcher's arguments start with the grid, the stream, the function and four for profilers.
_BEFORE_THE_KERNELS = 9
# By their hashes. Triton makes a new launcher whenever it finds no module loaded.
_kernels: dict[str, TritonKernel] = {}


@contextlib.contextmanager
def emulated_driver() -> Iterator[None]:
    tune, choices = CardPatch.TUNE_OWN_KERNEL.original(), collections.defaultdict[Any, Any](dict)

    @hands_over
    def tune_apart(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """A real GPU must not find what is chosen here, in this process or in Triton's cache."""
        with mock.patch.multiple(
            tuner, create=True, cache=choices[tuner], cache_results=False, do_bench=_run_untimed
        ):
            return tune(tuner, *args, **kwargs)

    with (
        mock.patch.object(triton.runtime.driver, "_active", _EmulatedDriver()),
        CardPatch.TUNE_OWN_KERNEL.replaced_by(torch.compiler.disable(tune_apart)),
    ):
        yield


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._kernel = _kernels.get(metadata.hash) or TritonKernel(source, metadata._asdict())
        _kernels[metadata.hash] = self._kernel

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *given: Any) -> None:
        self._kernel.launch(given[_BEFORE_THE_KERNELS:], given[:3])


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": H100.shared_memory_per_block_optin,
            "max_num_regs": H100.regs_per_multiprocessor,
            "multiprocessor_count": H100.multi_processor_count,
            "warpSize": H100.warp_size,
        }

    def load_binary(self, *binary: Any) -> tuple[Any, ...]:
        """The module and the function, the registers and the spills, and the most threads.

        Without a module, Triton has nothing to unload once a real driver is back.
        """
        return None, None, 1, 0, H100.max_threads_per_block


class _EmulatedDriver(DriverBase):  # type: ignore[misc]
    launcher_cls = _Launcher
    utils = _Utilities()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("no launcher is generated in C++")

    def get_current_target(self) -> Any:
        return TARGET

    def get_current_device(self) -> int:
        return _DEVICE

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Any]:
        return _run_untimed


@hands_over
def _run_untimed(launch: Callable[[], Any], quantiles: Sequence[float] = (), **_: Any) -> Any:
    """All configurations tie, so `triton.autotune` takes the first that can run."""
    launch()
    return [1.0] * len(quantiles) or 1.0
