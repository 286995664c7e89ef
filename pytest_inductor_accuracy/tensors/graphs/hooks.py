"""Patches Inductor to make a plan of each graph. The code that it generates stays the same."""

import contextlib
import copy
import functools
import logging
import pickle
import uuid
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import codecache, config, pattern_matcher, scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V

from pytest_inductor_accuracy.tensors.graphs import plain_graph
from pytest_inductor_accuracy.tensors.graphs.plan import Plan
from pytest_inductor_accuracy.tensors.graphs.recording import Recording

log = logging.getLogger(__name__)

# The attributes that hold our own data on Inductor's objects.
_RECORDING = "accuracy_recording"
_PLAN = "accuracy_plan"

# Gets a wrapper's module and its plan, or None if no plan could be made. The module is None if the
# graph's own options, given to torch.compile, keep its kernels from being watched.
OnLoad = Callable[[ModuleType | None, Plan | None], None]
# Gets the graph that Dynamo captured, and a function that compiles it. Returns what Dynamo calls.
OnCapture = Callable[[fx.GraphModule, Callable[[], Any]], Any]


@contextlib.contextmanager
def planning_graphs(on_load: OnLoad, on_capture: OnCapture, cached: bool) -> Iterator[None]:
    """If `cached`, a plan is stored with its graph, so that a warm run has it too."""
    # Even within one run, Inductor takes a graph that it has seen before from its cache.
    plans: dict[str | None, Plan | None] = {}

    def load(compiled: Any) -> None:
        replayed = config.triton.cudagraphs and "cuda" in compiled.device_types
        if config.cpp_wrapper or config.fx_wrapper or replayed:
            on_load(None, None)
            return
        name, stored = getattr(compiled, _PLAN, (None, None))
        plan = plans.get(name)
        if plan is None and stored:
            with _harmless():
                plan = pickle.loads(stored)
        modules = reversed(codecache.PyCodeCache.modules)
        if module := next((each for each in modules if each.key == compiled.cache_key), None):
            on_load(module, plan)

    def create(original: Any, compiled: Any, *args: Any, **kwargs: Any) -> None:
        original(compiled, *args, **kwargs)
        graph = next(each for each in (*args, *kwargs.values()) if isinstance(each, GraphLowering))
        recording = vars(graph).pop(_RECORDING, None)
        name, stored = uuid.uuid4().hex, None
        plans[name] = recording and recording.plan
        if cached:
            # As bytes, it does not keep a process without this package from loading the graph.
            with _harmless():
                stored = pickle.dumps(plans[name])
        setattr(compiled, _PLAN, (name, stored))
        load(compiled)

    def restore(original: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        path = original(compiled, *args, **kwargs)
        load(compiled)
        return path

    def capture(original: Any, output: Any, module: fx.GraphModule, *args: Any) -> Any:
        compile_graph, captured = functools.partial(original, output, module, *args), None
        with _harmless():  # It is copied, since Inductor's first passes change it in place.
            captured = fx.GraphModule(module, copy.deepcopy(module.graph))
        return compile_graph() if captured is None else on_capture(captured, compile_graph)

    with contextlib.ExitStack() as patches:
        for owner, name, hook in (
            (OutputGraph, "call_user_compiler", capture),
            (pattern_matcher.LoweringPatternEntry, "apply", _apply_pattern),
            (GraphLowering, "run", _run),
            (GraphLowering, "run_node", _run_node),
            (GraphLowering, "codegen", _codegen),
            (scheduler.BaseSchedulerNode, "mark_run", _mark_run),
            (scheduler.Scheduler, "codegen_extern_call", _call_external),
            (PythonWrapperCodegen, "generate_kernel_call", _call_generated),
            (CompiledFxGraph, "__init__", create),
            (CompiledFxGraph, "after_deserialization", restore),
        ):
            patches.enter_context(mock.patch.object(owner, name, _method(hook, owner, name)))
        yield


def _method(hook: Callable[..., Any], owner: type, name: str) -> Callable[..., Any]:
    original = getattr(owner, name)
    return functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """An error of ours must not fail the compilation. It only leaves something unchecked."""
    try:
        yield
    except Exception:
        log.warning("cannot plan the check of a graph", exc_info=True)


def _tell(graph: Any, event: Callable[..., None], *args: Any) -> None:
    """An error ends the recording, and so leaves the graph without a plan."""
    if recording := getattr(graph, "__dict__", {}).get(_RECORDING):
        with _harmless():
            event(recording, *args)
            return
        delattr(graph, _RECORDING)


def _apply_pattern(original: Any, entry: Any, match: Any, *args: Any) -> None:
    with _harmless():
        plain_graph.remember(match)
    original(entry, match, *args)


def _run(original: Any, graph: Any, *args: Any) -> Any:
    # The subclass is for the branches of control flow, which have no wrapper of their own.
    with _harmless():
        if type(graph) is GraphLowering and not (graph.cpp_wrapper or graph.fx_wrapper):
            setattr(graph, _RECORDING, Recording(graph))
    return original(graph, *args)


def _run_node(original: Any, graph: Any, node: fx.Node) -> Any:
    lowered = original(graph, node)
    _tell(graph, Recording.node_lowered, node, lowered)
    return lowered


def _codegen(original: Any, graph: Any) -> Any:
    _tell(graph, Recording.scheduling_starts)
    wrapper, kernels = original(graph)
    _tell(graph, Recording.wrapper_written, wrapper)
    if hasattr(wrapper, "line_map"):
        Recording.remove_marks(wrapper)
    return wrapper, kernels


def _mark_run(original: Any, node: Any) -> None:
    original(node)
    _tell(V.graph, Recording.node_scheduled, node)


def _call_external(original: Any, owner: Any, node: Any) -> None:
    """The call lies between `mark_run`, which allocates, and `free_buffers`. Both run once."""
    kernel = getattr(node.node, "python_kernel_name", None) or type(node.node).__name__

    def mark_run() -> None:
        del node.mark_run
        node.mark_run()
        _tell(V.graph, Recording.call_starts, kernel, None)

    def free_buffers() -> None:
        del owner.free_buffers
        _tell(V.graph, Recording.call_ends)
        owner.free_buffers()

    node.mark_run, owner.free_buffers = mark_run, free_buffers
    original(owner, node)


def _call_generated(
    original: Any, wrapper: Any, kernel_name: str, call_args: Any, *args: Any, **kwargs: Any
) -> Any:
    _tell(V.graph, Recording.call_starts, kernel_name, call_args)
    result = original(wrapper, kernel_name, call_args, *args, **kwargs)
    _tell(V.graph, Recording.call_ends)
    return result
