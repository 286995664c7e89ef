"""Resets and reads what Dynamo and Inductor keep between compilations, by torch's private API."""

import contextlib
import itertools
import logging
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.utils
import torch._inductor
import torch._inductor.config
import torch._inductor.utils

from ..core.result import CACHE_HITS
from .dynamo import DEFAULT_RECOMPILE_LIMIT
from .patches import Patch
from .patching import private

TRACE_LOGGER = logging.getLogger("torch.__trace")


def recompile_options() -> dict[str, Any]:
    """Dynamo's settings that keep it from running any layer eagerly, and so unchecked.

    A graph break inside a repeated block costs one compilation per layer, which soon passes the
    default limit. A limit that the user has changed is kept.
    """
    config = torch._dynamo.config
    untouched = config.recompile_limit == DEFAULT_RECOMPILE_LIMIT
    limit = config.accumulated_recompile_limit if untouched else config.recompile_limit
    return {"recompile_limit": limit, "fail_on_recompile_limit_hit": True}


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
            torch.compiler.reset()


@contextlib.contextmanager
def fresh_compiler(options: Mapping[str, Any], cache_tag: str | None) -> Iterator[None]:
    """Reset Dynamo and its counters, and make it raise instead of falling back to eager.

    Inductor reuses a graph from its cache only if that was compiled under the same tag. Without a
    tag, the graphs go to a cache that starts empty and is removed on exit.
    """
    torch.compiler.reset()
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
def uncached_graphs() -> Iterator[None]:
    """Every graph is compiled anew, and an error is raised. What Dynamo has compiled stays."""
    with torch._dynamo.config.patch(suppress_errors=False), _own_caches(graphs_too=True):
        yield


def compiling_in_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Python starts no work in a pool once it has begun to exit."""
    return torch._inductor.config.patch(compile_threads=1)  # type: ignore[no-any-return]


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


def inductors_count(name: str) -> int:
    return int(torch._dynamo.utils.counters["inductor"][name])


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
        CACHE_HITS: counted["inductor"]["fxgraph_cache_hit"],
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


def compiled_a_symbolic_size() -> bool:
    return any(
        re.search(r"\bs\d+\b[^']*'[,\]]", getattr(entry, "graph_node_shapes", None) or "")
        for entry in torch._dynamo.utils.get_compilation_metrics()
    )
