"""The environment variables of a child."""

import os
import sys
from pathlib import Path

_COMPILER_PREFIXES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_", "TORCH_DYNAMO_", "TORCH_BISECT_"),
    *("AOT_INDUCTOR_", "ATEN_CPU_CAPABILITY"),
)
# Each would make a cell something other than its id says.
_OVERRIDING = (
    *("TORCHINDUCTOR_CPP_WRAPPER", "TORCHINDUCTOR_FX_WRAPPER", "TORCHINDUCTOR_FREEZING"),
    *("TORCHINDUCTOR_MAX_AUTOTUNE", "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM"),
    *("TORCHINDUCTOR_MAX_AUTOTUNE_POINTWISE", "TORCHINDUCTOR_CUDAGRAPHS"),
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS"),
    *("TORCH_COMPILE_BACKEND", "TORCH_COMPILE_DYNAMIC_SOURCES", "TORCH_COMPILE_UNBACKED_SOURCES"),
)
_OVERRIDING_PREFIXES = ("TORCH_BISECT_", "TORCH_COMPILE_OVERRIDE_")
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def ignored_variables() -> list[str]:
    return sorted(n for n in os.environ if n in _OVERRIDING or n.startswith(_OVERRIDING_PREFIXES))


def inherited_variables() -> dict[str, str]:
    """The compiler's settings that reach the cells."""
    left_out = {*ignored_variables(), CACHE_VARIABLE}
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_COMPILER_PREFIXES) and name not in left_out
    }


def python_path() -> str:
    """Lets a child import what this process can."""
    return os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)


def child_environment(device: str, cache: Path, compile_threads: int) -> dict[str, str]:
    ignored = ignored_variables()
    environment = {
        # Cells share cores, so an idle thread must not spin.
        "OMP_WAIT_POLICY": "passive",
        # NumPy's BLAS would start threads on import, which rules out forking.
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONIOENCODING": "utf-8",
        # Large tensors get huge pages, which spares most page faults.
        "THP_MEM_ALLOC_ENABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads),
        **{n: v for n, v in os.environ.items() if n not in ignored and not n.startswith("PYTEST_")},
        CACHE_VARIABLE: str(cache),
        "PYTHONPATH": python_path(),
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    return environment
