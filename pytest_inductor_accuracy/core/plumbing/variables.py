"""Which of the compiler's environment variables reach a cell, and which are removed."""

import os

_COMPILER_PREFIXES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_", "TORCH_DYNAMO_", "TORCH_BISECT_"),
    *("AOT_INDUCTOR_", "ATEN_CPU_CAPABILITY", "TRITON_"),
)
# Every Python process that has these is watched. The files in `watch/startup/` read them.
WATCH_VARIABLE = "INDUCTOR_ACCURACY_WATCH"
STARTUP_VARIABLE = "INDUCTOR_ACCURACY_WATCH_STARTUP"
# A child that has this notes the lines that it runs. The value is a folder for cached bytecode.
FOOTPRINTS_VARIABLE = "INDUCTOR_ACCURACY_FOOTPRINTS"
# These are removed, because each would make a cell run in another way than its id says.
_OVERRIDING = (
    *("TORCHINDUCTOR_CPP_WRAPPER", "TORCHINDUCTOR_FX_WRAPPER", "TORCHINDUCTOR_FREEZING"),
    *("TORCHINDUCTOR_MAX_AUTOTUNE", "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM"),
    *("TORCHINDUCTOR_MAX_AUTOTUNE_POINTWISE", "TORCHINDUCTOR_CUDAGRAPHS"),
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_SUPPRESS_ERRORS"),
    *("TORCH_COMPILE_BACKEND", "TORCH_COMPILE_DYNAMIC_SOURCES", "TORCH_COMPILE_UNBACKED_SOURCES"),
    WATCH_VARIABLE,
    FOOTPRINTS_VARIABLE,
)
_OVERRIDING_PREFIXES = ("TORCH_BISECT_", "TORCH_COMPILE_OVERRIDE_")
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Without this variable, Inductor keeps Triton's cache inside its own, which we look after.
TRITON_CACHE_VARIABLE = "TRITON_CACHE_DIR"


def ignored_variables() -> list[str]:
    return sorted(n for n in os.environ if n in _OVERRIDING or n.startswith(_OVERRIDING_PREFIXES))


def inherited_variables() -> dict[str, str]:
    """The compiler's settings that reach the cells."""
    left_out = {*ignored_variables(), CACHE_VARIABLE, TRITON_CACHE_VARIABLE, "TRITON_HOME"}
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_COMPILER_PREFIXES) and name not in left_out
    }
