"""Counts what the variants of a cell really made Inductor do. It uses torch's private API."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.utils import counters

from pytest_inductor_accuracy.core.configuration import Configuration

# Our counts stand among Dynamo's, which are cleared for each compiled run.
_OURS = "inductor_accuracy"
# Inductor's counts of timings: of whole kernels against each other, and of one kernel's settings.
_TIMINGS = ("select_algorithm_autotune", "coordesc_tuning_bench")


@contextlib.contextmanager
def counting(config: Configuration) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        if config.freezing:
            patches.enter_context(_counting_constants())
        if config.cudagraphs:
            patches.enter_context(_counting_replays())
        yield


def counted(config: Configuration) -> dict[str, int]:
    counts = {}
    if config.max_autotune:
        counts["autotunings"] = sum(counters["inductor"][name] for name in _TIMINGS)
    if config.freezing:
        counts["frozen_constants"] = counters[_OURS]["frozen_constants"]
    if config.cudagraphs:
        counts["graph_replays"] = counters[_OURS]["graph_replays"]
    return counts


def _counting_constants() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import freezing

    freeze = freezing.freeze

    def freeze_and_count(*args: Any, **kwargs: Any) -> Any:
        module, kept_inputs = freeze(*args, **kwargs)
        names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
        counters[_OURS]["frozen_constants"] += sum(n.startswith("_frozen_param") for n in names)
        return module, kept_inputs

    return mock.patch.object(freezing, "freeze", freeze_and_count)


def _counting_replays() -> contextlib.AbstractContextManager[Any]:
    """The manager executes a node only once it has been warmed up and recorded."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    execute = CUDAGraphTreeManager.execute_node

    def execute_and_count(*args: Any, **kwargs: Any) -> Any:
        counters[_OURS]["graph_replays"] += 1
        return execute(*args, **kwargs)

    return mock.patch.object(CUDAGraphTreeManager, "execute_node", execute_and_count)
