"""Counts what the variants of a cell really made Inductor do. It uses torch's private API."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.utils import counters

from ..core.configuration import Configuration
from .patches import Patch
from .patching import Original

# Our counts stand among Dynamo's, which are cleared for each compiled run.
_OURS = "inductor_accuracy"
# Inductor's counts of timings: of whole kernels against each other, and of one kernel's settings.
_TIMINGS = ("select_algorithm_autotune", "coordesc_tuning_bench")


@contextlib.contextmanager
def counting(config: Configuration) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        if config.freezing:
            patches.enter_context(Patch.FREEZE.hooked_by(_count_constants))
        if config.cudagraphs:
            patches.enter_context(Patch.REPLAY.hooked_by(_count_replay))
        yield


def counted(config: Configuration) -> dict[str, int]:
    counts = {}
    if config.max_autotune:
        counts["autotunings"] = sum(counters["inductor"][name] for name in _TIMINGS)
    if config.freezing:
        counts["frozen_constants"] = counters[_OURS]["frozen_constants"]
    if config.cudagraphs:
        counts["graph_replays"] = counters[_OURS]["graph_replays"]
    if config.emulate:
        counts["triton_launches"] = counters[_OURS]["triton_launches"]
    return counts


def count_triton_launch() -> None:
    counters[_OURS]["triton_launches"] += 1


def count_choice_of_template() -> None:
    counters["inductor"][_TIMINGS[0]] += 1


def _count_constants(freeze: Original) -> Any:
    frozen = freeze()
    names = [str(node.target) for node in frozen[0].graph.find_nodes(op="get_attr")]
    counters[_OURS]["frozen_constants"] += sum(n.startswith("_frozen_param") for n in names)
    return frozen


def _count_replay(execute: Original) -> Any:
    """The manager executes a node only once it has been warmed up and recorded."""
    counters[_OURS]["graph_replays"] += 1
    return execute()
