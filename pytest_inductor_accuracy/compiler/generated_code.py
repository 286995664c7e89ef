"""Saves the code that Inductor generates. A child applies this for the rest of its life."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .patches import Patch
from .patching import Original

# With the default wrapper, a module starts with a line such as: # AOT ID: ['0_backward']
_KIND_OF_GRAPH = re.compile(r"^# AOT ID: \['\d+_(\w+)'", re.MULTILINE)


def save_generated_code(
    folder: Path, of_packages: bool, is_wanted: Callable[[], bool]
) -> list[str]:
    """Write each graph's code to `folder`, whether it is compiled or comes from a cache.

    A file is written before its code is built, so that it is there after a build error or a crash.
    `of_packages` says whether AOTInductor will be used. If this torch does not hand out its code,
    the returned list has a note that says so.
    """
    seen: set[bytes] = set()

    def save(code: str, name: str) -> None:
        content = code.encode(errors="backslashreplace")
        if code and is_wanted() and (digest := hashlib.sha256(content).digest()) not in seen:
            seen.add(digest)
            with contextlib.suppress(OSError):  # A full disk must not look like a compiler's fault.
                folder.mkdir(exist_ok=True)
                (folder / f"{len(seen):04}-{name}").write_bytes(content)

    def save_module(code: Any = "", *more: Any, **named: Any) -> None:
        if isinstance(code, str):
            kind = _KIND_OF_GRAPH.search(code)
            save(code, f"{kind[1] if kind else 'graph'}.py")

    def save_package(build: Original, graph: Any, wrapper_code: str, kernel_code: str) -> Any:
        save(wrapper_code, "wrapper.cpp")
        save(kernel_code, "kernels.cpp")
        return build()

    if of_packages:
        Patch.BUILD_PACKAGE.hook_for_good(save_package)
    if not Patch.SAVE_CODE.exists:
        return [f"the generated code is not kept, as this torch has no {Patch.SAVE_CODE}"]
    Patch.SAVE_CODE.replace_for_good(save_module)
    return []
