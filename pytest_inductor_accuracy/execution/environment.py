"""The environment variables of a child."""

import os
import sys
from pathlib import Path

from ..core.device_types import DEVICE_TYPES, device_type
from ..core.plumbing.variables import (
    CACHE_VARIABLE,
    FOOTPRINTS_VARIABLE,
    TRITON_CACHE_VARIABLE,
    ignored_variables,
)


def python_path() -> str:
    """Return a PYTHONPATH with which a child can import whatever this process can."""
    return os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)


def child_environment(
    device: str, cache: Path, compile_threads: int, probed_code: Path | None = None
) -> dict[str, str]:
    """With a folder for `probed_code`, the child notes which lines of the compiler it runs."""
    ignored = {*ignored_variables(), TRITON_CACHE_VARIABLE}
    # On Windows, Inductor's pool of compilers cannot start, and so its own default is one thread.
    pool = (
        {} if sys.platform == "win32" else {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads)}
    )
    environment = {
        # Cells share cores, so an idle thread must not spin.
        "OMP_WAIT_POLICY": "passive",
        # NumPy's BLAS would start threads on import, which rules out forking.
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONIOENCODING": "utf-8",
        # Make torch allocate large tensors in huge pages, which avoids most page faults.
        "THP_MEM_ALLOC_ENABLE": "1",
        **pool,
        **{n: v for n, v in os.environ.items() if n not in ignored and not n.startswith("PYTEST_")},
        CACHE_VARIABLE: str(cache),
        "PYTHONPATH": python_path(),
    }
    if probed_code:
        environment[FOOTPRINTS_VARIABLE] = str(probed_code)
        if device_type(device).is_accelerator:
            # Triton's kernels would be compiled in other processes, whose lines nobody notes.
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if not device_type(device).is_accelerator:
        # Hide the GPUs from CPU cells, because once torch has queried a GPU, a forked process fails
        # when it touches CUDA: https://github.com/pytorch/pytorch/issues/83973
        for accelerator in DEVICE_TYPES.values():
            environment.update(accelerator.hidden_by)
    return environment
