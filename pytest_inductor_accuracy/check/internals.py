"""The one place that uses torch's private API."""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._dynamo.testing
import torch._dynamo.utils
import torch._inductor
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_inductor_accuracy.files import read_json, write_json

__all__ = ["TorchDispatchMode", "tree_map_only"]

clone_inputs: Callable[..., Any] = torch._dynamo.utils.clone_inputs
collect_results: Callable[..., Any] = torch._dynamo.testing.collect_results
mark_dynamic: Callable[[torch.Tensor, int], None] = torch._dynamo.maybe_mark_dynamic
reduce_to_scalar_loss: Callable[[Any], Any] = torch._dynamo.testing.reduce_to_scalar_loss
same: Callable[..., bool] = torch._dynamo.utils.same

_DEFAULT_RECOMPILE_LIMIT = 8
_IMPORTED_ON_FIRST_USE = (
    *("sympy.physics.units", "sympy.combinatorics", "torch._inductor.choices"),
    *("torch._inductor.codegen.cpp", "torch._inductor.codegen.cpp_wrapper_cpu"),
    *("torch._inductor.codegen.triton", "torch._inductor.codegen.cuda_combined_scheduling"),
    *("torch._inductor.codegen.halide", "torch._inductor.codegen.wrapper_fxir"),
)


def warm_up() -> None:
    """Do what every compilation starts with, so that forked cells inherit it."""
    import torch._dynamo.trace_rules
    import torch._inductor.codecache
    import torch._inductor.compile_fx
    import torch._inductor.cpu_vec_isa

    build_atomically()
    for module in _IMPORTED_ON_FIRST_USE:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    with contextlib.suppress(Exception):  # The cell that needs a compiler reports its absence.
        torch._inductor.cpu_vec_isa.valid_vec_isa_list()
        torch._inductor.codecache.torch_key()
        torch._inductor.codecache.CacheBase.get_system()
        torch._dynamo.trace_rules.get_torch_obj_rule_map()


@functools.cache
def build_atomically() -> None:
    """Have the C++ compiler write elsewhere, and move its result into place once that is whole.

    Inductor takes any file at a kernel's path for the kernel. What a killed linker leaves there
    would otherwise fail every cell that needs it, and look like the compiler's fault.
    """
    from torch._inductor.cpp_builder import CppBuilder

    build = CppBuilder.build

    @functools.wraps(build)
    def build_and_move(builder: Any) -> None:
        target, flag = Path(builder.get_target_file_path()), getattr(builder, "_output", "")
        if flag != f"-o {target}":  # MSVC, or a torch that words its command in another way.
            return build(builder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            unfinished = Path(folder, target.name).absolute()
            with mock.patch.object(builder, "_output", f"-o {unfinished}"):
                build(builder)
            unfinished.replace(target)
        return None

    CppBuilder.build = build_and_move  # type: ignore[method-assign, assignment]


def share_header_lookups(folder: Path) -> None:
    """Each process would preprocess a header again, only to learn where its precompiled form is.

    That is how Inductor notices a changed header, so `folder` must not outlive the run.
    """
    from torch._inductor import codecache

    look_up = getattr(codecache, "_precompile_header", None)
    if look_up is None:
        return

    @functools.wraps(look_up)
    def look_up_once(header: str, command: str, **options: Any) -> str:
        key = repr([header, command, sorted(os.environ.items())])
        note = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.header"
        found: str | None = read_json(note)
        if found is None or not Path(found).exists():
            found = look_up(header, command, **options)
            write_json(note, found)
        return found

    codecache._precompile_header = look_up_once  # type: ignore[assignment]


def build_identity() -> list[Any]:
    """Tells apart even two builds of one commit."""
    from torch._inductor.codecache import torch_key

    libraries = sorted(Path(torch.__file__).with_name("lib").glob("*torch*"))
    built = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in libraries]
    return [str(torch.__version__), torch.version.git_version, torch_key(), built]


def schema(operator: Any) -> Any:
    return operator._schema


def cxx_compiler() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def inductor_config_keys() -> list[str]:
    return list(torch._inductor.config.get_config_copy())


def registered_backends() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


def max_autotune_options() -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options("max-autotune-no-cudagraphs"))


def recompile_options() -> dict[str, Any]:
    """A graph break inside a block can cost a graph per layer, and every layer is to be checked."""
    config = torch._dynamo.config
    untouched = config.recompile_limit == _DEFAULT_RECOMPILE_LIMIT
    limit = config.accumulated_recompile_limit if untouched else config.recompile_limit
    return {"recompile_limit": limit, "fail_on_recompile_limit_hit": True}


@contextlib.contextmanager
def fresh_compiler(options: Mapping[str, Any], cache_tag: str) -> Iterator[None]:
    """A compiler with no history, that raises where it would otherwise fall back to eager."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.clear_compilation_metrics()
    torch._dynamo.utils.set_compilation_metrics_limit(sys.maxsize)  # It would keep the last 64.
    dynamo = {"suppress_errors": False, "verbose": True} | recompile_options()
    with (
        torch._dynamo.config.patch(dynamo),
        torch._inductor.config.patch(dict(options)),
        torch.compiler.config.patch(cache_key_tag=cache_tag),  # type: ignore[attr-defined]
        _own_autotune_timings(),
    ):
        yield


@contextlib.contextmanager
def _own_autotune_timings() -> Iterator[None]:
    """Timings left by another cell would spare this one its tuning, and the faults in it."""
    from torch._inductor.codecache import CacheBase

    with tempfile.TemporaryDirectory() as folder:
        path = staticmethod(lambda: Path(folder, "timings.json"))
        with mock.patch.object(CacheBase, "get_local_cache_path", path):
            yield


def bisect_compiler(is_good: Callable[[str], bool]) -> tuple[str, str | None, str | None] | None:
    """(backend, subsystem, detail) of the first that is not good."""
    from torch._inductor.compiler_bisector import CompilerBisector

    found = CompilerBisector.do_bisect(lambda: is_good(CompilerBisector.get_backend() or ""))
    return None if found is None else (found.backend, found.subsystem, found.debug_info)


def compile_package(program: torch.export.ExportedProgram, path: str) -> Callable[..., Any]:
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    loaded: Callable[..., Any] = torch._inductor.aoti_load_package(path)
    return loaded


def passes_guards(exported: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an exported module was made for such inputs, without running it."""
    try:
        for hook in exported._forward_pre_hooks.values():
            hook(exported, args, kwargs)
        if hasattr(exported, "_guards_fn"):
            exported._guards_fn(*tree_leaves((args, kwargs)))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def counters() -> dict[str, int]:
    """Under the names of the upstream harness's columns."""
    counted = torch._dynamo.utils.counters
    metrics = torch._dynamo.utils.get_compilation_metrics()
    return {
        "calls_captured": counted["stats"]["calls_captured"],
        "unique_graphs": counted["stats"]["unique_graphs"],
        "fallbacks_to_eager": counted["frames"]["total"] - counted["frames"]["ok"],
        "graph_breaks": sum(counted["graph_break"].values()),
        "unique_graph_breaks": len(+counted["graph_break"]),
        "autograd_captures": counted["compiled_autograd"]["captures"],
        "autograd_compiles": counted["compiled_autograd"]["compiles"],
        "cudagraph_skips": counted["inductor"]["cudagraph_skips"],
        "compile_milliseconds": sum(entry.duration_us or 0 for entry in metrics) // 1000,
    }


def folded_convolutions() -> int:
    return int(torch._dynamo.utils.counters["inductor"]["binary_folding_conv"])


def compiled_a_symbolic_size() -> bool:
    return any(
        re.search(r"\bs\d+\b[^']*'[,\]]", getattr(entry, "graph_node_shapes", None) or "")
        for entry in torch._dynamo.utils.get_compilation_metrics()
    )
