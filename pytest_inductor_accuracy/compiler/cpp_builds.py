"""Patches to the way that Inductor builds C++. A child applies them for the rest of its life."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from ..core.plumbing.files import read_json, write_json
from .patches import Patch
from .patching import Original

# These decide which compiler runs, and where it finds a header.
_HEADER_VARIABLES = (
    *("PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "SDKROOT"),
)


@functools.cache
def build_atomically() -> None:
    """Have the C++ compiler write to a temporary file, which is moved into place when complete.

    Inductor loads whatever file is at a kernel's path in its cache. A partial file from a killed
    linker would fail every cell that needs the kernel, and look like a bug in the compiler. For the
    symptom ("file too short"), see https://github.com/pytorch/pytorch/issues/102539.
    """

    def build_and_move(build: Original, builder: Any) -> Any:
        target, flag = Path(builder.get_target_file_path()), getattr(builder, "_output", "")
        if flag != f"-o {target}":  # MSVC, or a torch that words its command in another way.
            return build()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            unfinished = Path(folder, target.name).absolute()
            with mock.patch.object(builder, "_output", f"-o {unfinished}"):
                built = build()
            unfinished.replace(target)
        return built

    Patch.BUILD.hook_for_good(build_and_move)


def share_header_lookups(folder: Path) -> None:
    """Cache the path of each precompiled header in `folder`, for all the cells of a run.

    Otherwise every cell runs the preprocessor on the header just to compute that path. That step is
    also how Inductor notices a changed header, so `folder` must not outlive the run.
    """
    from torch.utils._filelock import FileLock

    def look_up_once(look_up: Original, header: str, command: str) -> str:
        key = repr([header, command, [os.environ.get(name) for name in _HEADER_VARIABLES]])
        note = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.header"
        with FileLock(f"{note}.lock"):
            found: str | None = read_json(note)
            if found is None or not Path(found).exists():
                found = look_up()
                write_json(note, found)
        return found

    if Patch.FIND_HEADER.exists:
        Patch.FIND_HEADER.hook_for_good(look_up_once)


def precompile_headers(wrappers: Sequence[str]) -> None:
    """Precompile the headers that CPU cells with these wrappers will need, without building more.

    This assumes that Inductor's probes of the CPU's vector instructions will succeed, so that it
    need not wait for them. If one fails, the cells make the headers that they do need.
    """
    from torch._inductor import codecache, config

    caches = {"default": codecache.CppPythonBindingsCodeCache, "cpp": codecache.CppWrapperCodeCache}
    with config.patch({"cpp.vec_isa_ok": True}):
        for wrapper in wrappers:
            if wrapper in caches:
                caches[wrapper].load_async("")
