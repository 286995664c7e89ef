"""Saves the code that Inductor generates. A child applies this for the rest of its life."""

import contextlib
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from torch._inductor.codecache import AotCodeCompiler
from torch._inductor.graph import GraphLowering

# With the default wrapper, a module starts with a line such as: # AOT ID: ['0_backward']
_KIND_OF_GRAPH = re.compile(r"^# AOT ID: \['\d+_(\w+)'", re.MULTILINE)


def save_generated_code(folder: Path) -> None:
    """Write each graph's code to `folder`, whether it is compiled or comes from a cache.

    A file is written before its code is built, so that it is there after a build error or a crash.
    """
    seen: set[bytes] = set()

    def save(code: str, name: str) -> None:
        content = code.encode(errors="backslashreplace")
        if code and (digest := hashlib.sha256(content).digest()) not in seen:
            seen.add(digest)
            with contextlib.suppress(OSError):  # A full disk must not look like a compiler's fault.
                folder.mkdir(exist_ok=True)
                (folder / f"{len(seen):04}-{name}").write_bytes(content)

    def save_module(code: str) -> None:
        kind = _KIND_OF_GRAPH.search(code)
        save(code, f"{kind[1] if kind else 'graph'}.py")

    compile_ahead_of_time = AotCodeCompiler.compile

    @functools.wraps(compile_ahead_of_time)
    def save_and_compile(
        graph: Any, wrapper_code: str, kernel_code: str, *args: Any, **kwargs: Any
    ) -> Any:
        save(wrapper_code, "wrapper.cpp")
        save(kernel_code, "kernels.cpp")
        return compile_ahead_of_time(graph, wrapper_code, kernel_code, *args, **kwargs)

    GraphLowering.save_output_code = save_module
    AotCodeCompiler.compile = save_and_compile  # type: ignore[method-assign]
