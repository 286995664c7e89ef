"""Patches Inductor to make a plan of each graph. The code that it generates stays the same."""

import copy
import pickle
import uuid
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from torch import fx

from ...compiler.lowering_names import GraphLowering, SubgraphLowering, V, codecache, config
from ...compiler.patches import Patch
from ...compiler.patching import Hook, Original, misfit
from ..graph_plan import GraphPlan
from . import plain_graph
from .recording import Recording

# The attributes that hold our own data on Inductor's objects.
_RECORDING = "accuracy_recording"
_PLAN = "accuracy_plan"


class Listener(Protocol):
    """Learns of each graph. `compiled` is Inductor's object, which a call of it goes through."""

    def cannot_check(self, what: str, error: Exception) -> None: ...

    def graph_captured(self, graph: fx.GraphModule, compile_graph: Callable[[], Any]) -> Any:
        """Gets the graph that Dynamo captured. Returns what Dynamo is to call."""

    def graph_hidden(self, compiled: Any) -> None:
        """Its kernels are not called from Python."""

    def graph_loaded(self, compiled: Any, module: ModuleType, plan: GraphPlan | None) -> None: ...


class Hooks:
    def __init__(self, check: Listener, cached: bool, with_cuda_graphs: bool = False) -> None:
        """If `cached`, a plan is stored with its graph, so that a warm run has it too.

        A graph that will be recorded as a CUDA graph counts as hidden, unless `with_cuda_graphs`.
        """
        self._with_cuda_graphs = with_cuda_graphs
        self._check = check
        self._cached = cached
        # Even within one run, Inductor takes a graph that it has seen before from its cache.
        self._plans: dict[str | None, GraphPlan | None] = {}

    def by_patch(self) -> dict[Patch, Hook]:
        """In the order in which a compilation reaches them."""
        hooks: dict[Patch, Hook] = {
            Patch.COMPILE_GRAPH: self._compile_graph,
            Patch.APPLY_PATTERN: self._apply_pattern,
            Patch.LOWER_GRAPH: self._lower_graph,
            Patch.LOWER_NODE: self._lower_node,
            Patch.GENERATE_CODE: self._generate_code,
            Patch.CALL_EXTERNAL: self._call_external,
            Patch.SCHEDULE_NODE: self._schedule_node,
            Patch.FREE_BUFFERS: self._free_buffers,
            Patch.CALL_GENERATED: self._call_generated,
            Patch.CREATE_GRAPH: self._create_graph,
            Patch.RESTORE_GRAPH: self._restore_graph,
        }
        if self._with_cuda_graphs:
            hooks[Patch.DEFINE_PARTITION] = self._define_partition
        return hooks

    def _compile_graph(self, original: Original, output: Any, module: fx.GraphModule) -> Any:
        try:  # It is copied, since Inductor's first passes change it in place.
            captured = fx.GraphModule(module, copy.deepcopy(module.graph))
            for node in captured.graph.nodes:  # Its weak references would forbid swap_tensors.
                node.meta.pop("grapharg", None)
        except Exception as error:
            self._check.cannot_check("the rewrites of a graph", error)
        else:
            return self._check.graph_captured(captured, original)
        return original()

    def _apply_pattern(self, original: Original, entry: Any, match: Any) -> Any:
        plain_graph.remember(match)
        return original()

    def _lower_graph(self, original: Original, graph: Any) -> Any:
        parent = vars(graph.parent).get(_RECORDING) if type(graph) is SubgraphLowering else None
        if (parent or type(graph) is GraphLowering) and not (graph.cpp_wrapper or graph.fx_wrapper):
            setattr(graph, _RECORDING, Recording(graph, parent))
        return original()

    def _lower_node(self, original: Original, graph: Any, node: fx.Node) -> Any:
        lowered = original()
        self._tell(graph, Recording.node_lowered, node, lowered)
        return lowered

    def _generate_code(self, original: Original, graph: Any) -> Any:
        self._tell(graph, Recording.scheduling_starts)
        generated = original()
        wrapper = generated[0]
        self._tell(graph, Recording.wrapper_written, wrapper)
        if hasattr(wrapper, "line_map"):
            Recording.remove_marks(wrapper)
        return generated

    def _call_external(self, original: Original, scheduler: Any, node: Any) -> Any:
        self._tell(V.graph, Recording.external_comes, node)
        written = original()
        self._tell(V.graph, Recording.external_is_written)
        return written

    def _schedule_node(self, original: Original, node: Any) -> Any:
        scheduled = original()
        self._tell(V.graph, Recording.node_scheduled, node)
        return scheduled

    def _free_buffers(self, original: Original) -> Any:
        self._tell(V.graph, Recording.freeing_starts)
        return original()

    def _call_generated(self, original: Original, wrapper: Any, name: str, arguments: Any) -> Any:
        self._tell(V.graph, Recording.call_starts, name, arguments)
        written = original()
        self._tell(V.graph, Recording.call_ends)
        return written

    def _define_partition(self, original: Original, wrapper: Any, name: str, code: Any) -> Any:
        self._tell(V.graph, Recording.partition_written, name, code)
        return original()

    def _create_graph(self, original: Original, compiled: Any, function: Any, graph: Any) -> None:
        original()
        recording = vars(graph).pop(_RECORDING, None)
        name = uuid.uuid4().hex
        plan = self._plans[name] = recording and recording.plan
        # The plan is stored as bytes, so that a process without this package can load the graph.
        setattr(compiled, _PLAN, (name, pickle.dumps(plan) if self._cached else None))
        self._load(compiled)

    def _restore_graph(self, original: Original, compiled: Any) -> Any:
        path = original()
        self._load(compiled)
        return path

    def _load(self, compiled: Any) -> None:
        replayed = may_be_recorded(compiled) and not self._with_cuda_graphs
        if config.cpp_wrapper or config.fx_wrapper or replayed:
            self._check.graph_hidden(compiled)
            return
        name, stored = getattr(compiled, _PLAN, (None, None))
        plan = self._plans.get(name) or (pickle.loads(stored) if stored else None)
        modules = reversed(codecache.PyCodeCache.modules)
        module = next((each for each in modules if each.key == compiled.cache_key), None)
        if module is None:
            raise misfit("the module of a compiled graph is not in PyCodeCache.modules")
        self._check.graph_loaded(compiled, module, plan)

    def _tell(self, graph: Any, event: Callable[..., None], *args: Any) -> None:
        """An error ends the recording, and so leaves the graph without a plan."""
        if recording := getattr(graph, "__dict__", {}).get(_RECORDING):
            try:
                event(recording, *args)
            except Exception as error:
                delattr(graph, _RECORDING)
                self._check.cannot_check("the kernels of a graph", error)


def may_be_recorded(compiled: Any) -> bool:
    """Whether a graph that is being loaded may come to be replayed as a CUDA graph."""
    return bool(config.triton.cudagraphs and "cuda" in compiled.device_types)
