"""What the watching of a job needs to know of the compiler. None of it changes the job's state."""

import contextlib
import hashlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext

from .patches import Patch
from .patching import Original

# Dynamo puts this before the name of a function that goes on after a graph break.
_RESUMED = "torch_dynamo_resume_in_"


def current_compilation() -> Any:
    """The same object while Dynamo compiles a frame, and later while its backward graph does."""
    return CompileContext.try_get()


def name_of_traced_function() -> str:
    """While Dynamo compiles a frame. It prefers the user's own code to wrappers around that."""
    codes: list[types.CodeType] = TracingContext.get_traced_code() or []

    def rank(code: types.CodeType) -> tuple[bool, bool, bool]:
        is_torchs = Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)
        is_wrapper = bool(code.co_flags & inspect.CO_VARARGS) and code.co_name != "forward"
        return is_wrapper, is_torchs and code.co_name != "forward", is_torchs

    code = min(codes, key=rank, default=None)
    if code is None:
        return "a graph"
    name = code.co_name.replace(_RESUMED, "the rest of ")
    return f"{name} ({Path(code.co_filename).name}:{code.co_firstlineno})"


def kernels_in(compiled: Any) -> int:
    """How many Inductor has generated for one of its graphs."""
    return int(compiled.metrics_deltas.generated_kernel_count)


def has_compiled_autograd() -> bool:
    """Whether a backward pass that began now would be compiled."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.compiled_autograd_enabled)


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Nothing may then wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def graphs_cached_in(folder: Callable[[], Path]) -> Iterator[None]:
    """A graph from the job's own caches would have no plan, and ours must not get into them.

    Each of its cache folders gets a stand-in, so a job that switches to an empty one still can.
    """

    def stand_in(original: Original) -> str:
        return str(folder() / hashlib.sha256(os.fsencode(original())).hexdigest()[:16])

    with contextlib.ExitStack() as patches:
        for cache in (Patch.GRAPH_CACHE, Patch.AUTOGRAD_CACHE):
            patches.enter_context(cache.hooked_by(stand_in))
        for cache in (Patch.REMOTE_GRAPHS, Patch.REMOTE_AUTOGRAD):
            patches.enter_context(cache.hooked_by(lambda _: None))
        yield
