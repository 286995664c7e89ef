"""Wraps torch's private API, which any release may change. `dynamo` and `cpp_builds` hold more."""

import contextlib
import importlib
import itertools
import logging
import os
import re
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._dynamo.utils
import torch._inductor
import torch._inductor.config
import torch._inductor.utils
from torch.utils._config_module import ConfigModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_inductor_accuracy.core.boundary import hands_over
from pytest_inductor_accuracy.core.errors import InputError, suggest
from pytest_inductor_accuracy.tensors.cpp_builds import build_atomically
from pytest_inductor_accuracy.tensors.dynamo import DEFAULT_RECOMPILE_LIMIT
from pytest_inductor_accuracy.tensors.patches import Patch, call_compiler, private

__all__ = ["TorchDispatchMode", "tree_map_only"]

without_autocast: Callable[[], Any] = torch._C._DisableAutocast

TRACE_LOGGER = logging.getLogger("torch.__trace")

_IMPORTED_ON_FIRST_USE = (
    *("sympy.physics.units", "sympy.combinatorics", "torch._inductor.choices"),
    *("torch._inductor.codegen.cpp", "torch._inductor.codegen.cpp_wrapper_cpu"),
    *("torch._inductor.codegen.triton", "torch._inductor.codegen.cuda_combined_scheduling"),
    *("torch._inductor.codegen.halide", "torch._inductor.codegen.wrapper_fxir"),
    *("torch._inductor.codegen.cpp_wrapper_gpu", "torch._inductor.codegen.pallas"),
    *("torch._inductor.codegen.mps", "torch._inductor.runtime.caching", "torch.export._trace"),
    *("torch.distributed.tensor.experimental", "torch.fx.experimental.validator"),
)


def warm_up() -> None:
    """Do the imports and probes that every compilation needs, so that forked cells inherit them."""
    import torch._dynamo.trace_rules
    import torch._inductor.codecache
    import torch._inductor.compile_fx
    import torch._inductor.cpu_vec_isa

    build_atomically()
    for module in _IMPORTED_ON_FIRST_USE:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # Ignore a missing C++ compiler here. A cell that needs one will report it.
    with contextlib.suppress(Exception):
        torch._inductor.cpu_vec_isa.valid_vec_isa_list()
        torch._inductor.codecache.torch_key()
        torch._dynamo.trace_rules.get_torch_obj_rule_map()


def warm_up_inductor() -> None:
    """Inductor hashes all of Triton for its cache keys. That can take seconds."""
    from torch._inductor.codecache import CacheBase

    with contextlib.suppress(Exception):
        CacheBase.get_system()


@contextlib.contextmanager
def without_dynamos_rule_for_seed() -> Iterator[None]:
    """Keep Dynamo from putting a stand-in for `torch.seed` into a graph.

    Dynamo finds torch's functions by name, and again whenever a process group starts. It would take
    the stand-in for the real one, and use up a seed by running it while tracing.
    """
    from torch._dynamo import trace_rules

    rules = trace_rules.get_torch_obj_rule_map
    try:
        with mock.patch.dict(trace_rules.torch_non_c_binding_in_graph_functions) as names:
            names.pop("torch.random.seed", None)
            yield
    finally:
        if torch.random.seed not in rules():  # They were found again meanwhile.
            rules.cache_clear()


def build_identity() -> list[Any]:
    """A value that identifies this build of torch, and differs between two builds of one commit."""
    from torch._inductor.codecache import torch_key

    libraries = sorted(Path(torch.__file__).with_name("lib").glob("*torch*"))
    built = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in libraries]
    return [str(torch.__version__), torch.version.git_version, torch_key(), built]


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """For our own work in the midst of the model's: no autocast, gradients or dispatch modes."""
    with _disable_current_modes(), without_autocast(), torch.no_grad():
        yield


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    call_compiler(torch._dynamo.maybe_mark_dynamic, tensor, dim)


def set_lazy_signs(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    """Set the flags with which torch puts off a conjugation or a negation. No memory changes."""
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)
    return tensor


def in_transform() -> bool:
    """Whether vmap, grad or the like is under way. Its tensors are valid only until it ends."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def schema(operator: Any) -> Any:
    return operator._schema


def cxx_compiler() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def inductor_setting(key: str) -> Any:
    return getattr(torch._inductor.config, key)


@contextlib.contextmanager
def restoring_compiler_settings() -> Iterator[None]:
    """Undo what a model or its libraries set meanwhile, as torchao's `quantize_` does."""

    def current() -> dict[tuple[Any, str], Any]:
        modules: list[Any] = [torch._dynamo.config, torch._inductor.config]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
            return {(each, key): getattr(each, key) for each in modules for key in each._config}

    before = current()
    try:
        yield
    finally:
        for (module, key), value in current().items():
            if value is not before[module, key]:
                setattr(module, key, before[module, key])


def custom_passes() -> list[str]:
    """The settings of Inductor in which the user has put a function, such as a graph pass."""
    config: Any = torch._inductor.config
    unset = (key for key, entry in config._config.items() if entry.default is None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
        return [key for key in unset if callable(getattr(config, key))]


def inductor_config_keys() -> list[str]:
    return list(torch._inductor.config.get_config_copy())


def find_setting(path: str) -> tuple[Any, str]:
    """The config module and the key of a path such as `_dynamo.config.compiled_autograd`."""
    steps = path.split(".")
    for length in range(1, len(steps)):
        name, key = ".".join(["torch", *steps[:length]]), ".".join(steps[length:])
        try:
            module = importlib.import_module(name)
        except ImportError:
            break
        if isinstance(module, ConfigModule):
            if key not in (known := module.get_config_copy()):
                raise InputError(f"{name} has no setting {key!r}.{suggest(key, known)}")
            return module, key
    raise InputError(f"{path!r} is in no config module of torch, such as _dynamo.config")


@contextlib.contextmanager
def patched_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """The keys are paths for `find_setting`."""
    with contextlib.ExitStack() as patches:
        for path, value in settings.items():
            module, key = find_setting(path)
            patches.enter_context(module.patch({key: value}))
        yield


def replace_tensors(model: torch.nn.Module, new: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `model.to` does it, which can exchange a tensor subclass and which FSDP takes note of."""
    model._apply(new)


def vendors_device() -> str:
    """The name under which a PrivateUse1 backend is registered, or would be."""
    return torch._C._get_privateuse1_backend_name()


def registered_backends() -> list[str]:
    return list(torch._dynamo.list_backends(exclude_tags=()))


def max_autotune_options() -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options("max-autotune-no-cudagraphs"))


def recompile_options() -> dict[str, Any]:
    """Dynamo's settings that keep it from running any layer eagerly, and so unchecked.

    A graph break inside a repeated block costs one compilation per layer, which soon passes the
    default limit. A limit that the user has changed is kept.
    """
    config = torch._dynamo.config
    untouched = config.recompile_limit == DEFAULT_RECOMPILE_LIMIT
    limit = config.accumulated_recompile_limit if untouched else config.recompile_limit
    return {"recompile_limit": limit, "fail_on_recompile_limit_hit": True}


def backend_flags_unfrozen() -> contextlib.AbstractContextManager[None]:
    """Importing torch's own test utilities forbids plain assignment to torch.backends' flags."""
    return torch.backends.__allow_nonbracketed_mutation()


@contextlib.contextmanager
def restoring_inductor_setting(key: str) -> Iterator[None]:
    with torch._inductor.config.patch({key: getattr(torch._inductor.config, key)}):
        yield


@contextlib.contextmanager
def borrowed_compiler() -> Iterator[None]:
    """Protect the caller's Dynamo statistics from `fresh_compiler`, which is used inside this.

    On exit Dynamo has its earlier records of compilations again, and its counters have the earlier
    counts added back. It is left with no compiled code, so the caller's functions compile anew.
    """
    utils = torch._dynamo.utils
    counted = {group: counts.copy() for group, counts in utils.counters.items()}
    records = utils._compilation_metrics.copy()
    utils.counters.clear()
    try:
        yield
    finally:
        for group, counts in counted.items():
            utils.counters[group].update(counts)
        utils._compilation_metrics = records
        # Resetting frees CUDA graphs, which raises if a kernel has crashed on the GPU.
        with contextlib.suppress(RuntimeError):
            torch._dynamo.reset()


@contextlib.contextmanager
def fresh_compiler(options: Mapping[str, Any], cache_tag: str | None) -> Iterator[None]:
    """Reset Dynamo and its counters, and make it raise instead of falling back to eager.

    Inductor reuses a graph from its cache only if that was compiled under the same tag. Without a
    tag, the graphs go to a cache that starts empty and is removed on exit.
    """
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.clear_compilation_metrics()
    torch._dynamo.utils.set_compilation_metrics_limit(sys.maxsize)  # The default keeps only 64.
    dynamo = {"suppress_errors": False, "verbose": True} | recompile_options()
    with (
        torch._dynamo.config.patch(dynamo),
        torch._inductor.config.patch(dict(options)),
        torch.compiler.config.patch(cache_key_tag=cache_tag or uuid.uuid4().hex),  # type: ignore[attr-defined]
        _own_caches(graphs_too=cache_tag is None),
        _trace_only_if_asked_for(),
    ):
        yield


@contextlib.contextmanager
def _own_caches(graphs_too: bool) -> Iterator[None]:
    """Give Inductor an empty cache of autotuning timings, and perhaps of graphs.

    With another cell's timings it would skip autotuning, and a fault there would go unnoticed.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
        patches.enter_context(Patch.TIMINGS_FILE.hooked_by(lambda _: Path(folder, "timings.json")))
        for cache in (Patch.GRAPH_CACHE, Patch.AUTOGRAD_CACHE) if graphs_too else ():
            patches.enter_context(cache.hooked_by(lambda _, at=Path(folder, cache.name): str(at)))
        # A wrapper's file holds its graph's number. Counting afresh gives the same file again.
        if graphs_too and Patch.GRAPH_NUMBERS.exists:
            patches.enter_context(Patch.GRAPH_NUMBERS.replaced_by(itertools.count()))
        yield


@contextlib.contextmanager
def _trace_only_if_asked_for() -> Iterator[None]:
    """torch writes a trace of each compilation as soon as its logger for that has any handler.

    pytest puts the root logger's handlers on it, and would show the trace as empty lines.
    """
    general = [handler for handler in TRACE_LOGGER.handlers if handler in logging.root.handlers]
    for handler in general:
        TRACE_LOGGER.removeHandler(handler)
    try:
        yield
    finally:
        for handler in general:
            TRACE_LOGGER.addHandler(handler)


def empty_caches() -> contextlib.AbstractContextManager[Any]:
    """Until exit, Inductor and Triton have a cache folder of their own, which starts empty."""
    return torch._inductor.utils.fresh_cache()


def forget_loaded_code() -> None:
    """Leave Inductor only what it has on disk, as a new process would find it."""
    torch._inductor.utils.clear_caches()


def graphs_from_cache() -> int:
    return int(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])


def bisect_compiler(is_good: Callable[[str], bool]) -> tuple[str, str | None, str | None] | None:
    """Runs torch's bisector. Returns the (backend, subsystem, detail) that it blames, if any."""
    from torch._inductor.compiler_bisector import CompilerBisector

    found = CompilerBisector.do_bisect(lambda: is_good(CompilerBisector.get_backend() or ""))
    return None if found is None else (found.backend, found.subsystem, found.debug_info)


def compile_package(program: torch.export.ExportedProgram, path: str) -> Callable[..., Any]:
    call_compiler(torch._inductor.aoti_compile_and_package, program, package_path=path)
    loaded: Callable[..., Any] = call_compiler(torch._inductor.aoti_load_package, path)
    return loaded


@hands_over
def passes_guards(exported: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the inputs satisfy an exported module's guards. The module itself is not run."""
    try:
        for hook in exported._forward_pre_hooks.values():
            hook(exported, args, kwargs)
        if hasattr(exported, "_guards_fn"):
            exported._guards_fn(*tree_leaves((args, kwargs)))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def counters() -> dict[str, int]:
    """What the compiler has counted, under the names of the upstream harness's columns."""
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


def has_cuda_graphs() -> bool:
    """Whether Inductor has recorded any since Dynamo was reset, as "reduce-overhead" makes it."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = trees.get_obj(trees.local, "tree_manager_containers") if trees else {}
    return any(container.tree_manager for container in containers.values())


def is_compiler_on() -> bool:
    """False if the user has made torch.compile do nothing, by a setting, a variable or a stance."""
    disabled = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return not disabled and private("torch._dynamo.eval_frame", "_stance").stance == "default"


def generated_kernels() -> int:
    """How many Inductor has generated, or taken from its cache, in this process."""
    return int(private("torch._inductor.metrics", "generated_kernel_count"))


def folded_convolutions() -> int:
    return int(torch._dynamo.utils.counters["inductor"]["binary_folding_conv"])


def compiled_a_symbolic_size() -> bool:
    return any(
        re.search(r"\bs\d+\b[^']*'[,\]]", getattr(entry, "graph_node_shapes", None) or "")
        for entry in torch._dynamo.utils.get_compilation_metrics()
    )
