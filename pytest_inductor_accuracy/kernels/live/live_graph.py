"""One of Inductor's graphs in a job that is being watched."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..graph_plan import GraphPlan, Role
from ..watching.loaded_graph import Graph
from ..wrapper import Observable
from .non_finite import Worst
from .score import GraphName

if TYPE_CHECKING:
    from .source_graph import SourceGraph


@dataclass(eq=False)
class HiddenGraph:
    """A graph whose kernels cannot be watched. They count against the coverage."""

    name: GraphName
    why: str
    kernels: int


@dataclass(eq=False)
class LiveGraph:
    """A graph that has a plan."""

    name: GraphName
    module: ModuleType
    plan: GraphPlan
    # None if it did not come through Dynamo.
    source: "SourceGraph | None"
    # If so, its first call at each shape allocates from the memory pool of a CUDA graph. Nothing of
    # ours may stay in there.
    may_be_recorded: bool
    is_on_the_host: bool
    # The positions of the outputs whose memory only its backward graph sees, once they are known.
    private_outputs: list[int] | None = None
    # The positions of the visible outputs that hold infinities which are meant.
    masks: set[int] = field(default_factory=set)
    # How often a call that was not checked has been looked into, by what it gave.
    inquiries: Counter[Worst] = field(default_factory=Counter)
    # What `Tally` remembers from one checked call to the next.
    passed_kinds: dict[Any, list[float]] = field(default_factory=dict)

    @functools.cached_property
    def by_function(self) -> dict[str, Graph]:
        return {each.function: Graph(self.module, each) for each in self.plan.with_subgraphs()}

    @functools.cached_property
    def partitions(self) -> dict[str, GraphPlan]:
        return {name: each for each in self.plan.with_subgraphs() for name in each.partitions}

    @functools.cached_property
    def observable(self) -> Observable:
        plans = {name: graph.plan for name, graph in self.by_function.items()} | self.partitions
        return Observable(self.module, {name: plan.steps for name, plan in plans.items()})

    @functools.cached_property
    def roles(self) -> set[Role]:
        plans = self.plan.with_subgraphs()
        return {operation.role for plan in plans for operation in plan.operations.values()}

    @functools.cached_property
    def updated(self) -> list[int]:
        """The positions of the arguments that it writes to."""
        return [at for at, name in enumerate(self.plan.inputs) if name in self.plan.updates]

    def visible(self, outputs: Any) -> list[Any]:
        """The outputs that are not merely kept for the backward pass."""
        positions = self.plan.visible
        return list(outputs) if positions is None else [outputs[at] for at in positions]
