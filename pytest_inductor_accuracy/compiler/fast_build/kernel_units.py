"""Makes Inductor build the C++ kernels of a graph together, from its own sources and command.

A graph's generated Python module calls `async_compile.cpp_pybinding` for each kernel, and then
`async_compile.wait`. The first is patched to hold the kernel back, and the second to build them.

In Inductor's cache, a kernel is a symbolic link to the library of the unit that holds it. So any
later graph finds it there, whichever kernels it was built with.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._inductor import async_compile, codecache, exc
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ...core.boundary import hands_over
from ..patches import Patch
from ..patching import Original
from .unit_source import KernelSource, split_into_units, unit_source

log = logging.getLogger(__name__)

_NAME_LENGTH = 32
# A compiler inlines differently in a larger file. With these flags, that changes no rounding.
_EXACT_ARITHMETIC = {"-ffp-contract=off", "-fno-unsafe-math-optimizations"}


class _InexactArithmetic(Exception):
    """The C++ compiler's flags let it reorder or fuse floating-point operations."""


@dataclass(frozen=True, eq=False)
class _HeldKernel:
    """Stands in the generated module for a kernel that is not built yet."""

    argtypes: list[str]
    code: str
    build_alone: Callable[[], Any]

    @hands_over
    def __call__(self, *args: Any) -> Any:
        """Hand-written code may call a kernel that it never passed to `wait`."""
        built = self.build_alone()
        return (built if callable(built) else built.result())(*args)


def build_kernels_in_units(on_use: Callable[[], None], fall_back: Callable[[str], None]) -> None:
    """A kernel that cannot be put in a unit is left to Inductor, so any error is Inductor's own."""
    has_failed = False

    def hold_back(build_alone: Original, compiler: Any, argtypes: list[str], code: str) -> Any:
        given = build_alone.given
        if given.kwargs or given.args != (compiler, argtypes, code):
            fall_back("this torch passes further arguments with a kernel")
            return build_alone()
        return build_alone() if has_failed else _HeldKernel(argtypes, code, build_alone)

    def build_and_wait(wait: Original, compiler: Any, scope: dict[str, Any]) -> Any:
        nonlocal has_failed
        held = {name: value for name, value in scope.items() if type(value) is _HeldKernel}
        built = {}
        try:
            built = _build(list(held.values()), on_use) if held else {}
        except Exception as error:
            log.debug("cannot build kernels in units", exc_info=True)
            fall_back(_explain(error))
            has_failed = True  # The next graph would fail in the same way.
        for name, kernel in held.items():
            scope[name] = built.get(kernel) or kernel.build_alone()
        return wait()

    Patch.BUILD_KERNEL.original()  # Neither is patched unless both are there.
    Patch.AWAIT_KERNELS.hook_for_good(build_and_wait)
    Patch.BUILD_KERNEL.hook_for_good(hold_back)


def _explain(error: Exception) -> str:
    """The text is the same for every cell, so that a run's summary gives it only once."""
    if isinstance(error, _InexactArithmetic):
        return "the C++ compiler's flags do not rule out a change in rounding"
    if isinstance(error, exc.CppCompileError):
        return "the C++ compiler refused a unit of kernels"
    return f"units of kernels do not work with this torch ({type(error).__name__})"


def _build(held: Sequence[_HeldKernel], on_use: Callable[[], None]) -> dict[_HeldKernel, Any]:
    """Build the kernels that no unit holds yet. Return the functions of all that are in units."""
    command = _stock_command()
    if not _EXACT_ARITHMETIC.issubset(command.split()):
        raise _InexactArithmetic
    sources = {kernel: _source(kernel, command) for kernel in held}
    sources = {kernel: source for kernel, source in sources.items() if source.can_share_a_file}
    if sources:
        on_use()
    missing = [source for source in dict.fromkeys(sources.values()) if not _link(source).exists()]
    with ThreadPoolExecutor(max(1, async_compile.get_compile_threads())) as pool:
        # Inductor's settings may be local to this thread, so only the compiler runs in the pool.
        cache = _private_cache(_load_library=staticmethod(lambda path, key: Path(path)))
        builds = [
            (unit, cache.load_async(unit_source(unit), submit_fn=pool.submit))
            for unit in split_into_units(missing)
        ]
        for unit, finish in builds:
            library = finish()
            for source in unit:
                _load(source, library)  # Do not lead other cells to a unit that does not load.
                _point(_link(source), library)
    for kernel in sources:
        async_compile.kernel_code_log.info("CPP+Bindings Kernel:\n%s", kernel.code)
    return {kernel: _load(source, _link(source)) for kernel, source in sources.items()}


def _private_cache(**overrides: Any) -> Any:
    """A subclass of Inductor's cache of kernels, which leaves no entry in the real one."""
    return type("Cache", (codecache.CppPythonBindingsCodeCache,), {"cache": {}, **overrides})


def _stock_command() -> str:
    """Inductor's command for an empty source, which is prepared but never built.

    It names the precompiled header by a hash of torch's headers and of the compiler's version.
    """
    submitted: list[Any] = []
    _private_cache().load_async("", submit_fn=submitted.append)
    _lock, (builder,) = submitted[0].args
    return str(builder.get_command_line())


def _source(kernel: _HeldKernel, command: str) -> KernelSource:
    # For an empty kernel, the text that Inductor would compile is just the bindings.
    texts: list[str] = []
    cache = _private_cache(load_async=staticmethod(lambda text, *_, **__: texts.append(text)))
    cache.load_pybinding_async(kernel.argtypes, "")
    (bindings,) = texts
    digest = hashlib.sha256("\0".join([command, kernel.code, bindings]).encode()).hexdigest()
    return KernelSource(f"kernel_{digest[:_NAME_LENGTH]}", kernel.code, bindings)


def _link(source: KernelSource) -> Path:
    return Path(cache_dir(), "unit_kernels", f"{source.name}.so")


def _point(link: Path, library: Path) -> None:
    """Another cell may have made the link meanwhile. It dangles if its unit has been evicted."""
    link.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        if link.is_symlink() and not link.exists():
            link.unlink(missing_ok=True)
        link.symlink_to(library)


def _load(source: KernelSource, library: Path) -> Any:
    cache = _private_cache(entry_function=source.name)
    return cache._load_library(str(library), source.name).kernel
