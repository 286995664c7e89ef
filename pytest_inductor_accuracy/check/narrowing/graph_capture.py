"""Gets the graphs that Dynamo captures of a model, as snippets. Inductor compiles none of them."""

import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...compiler import internals
from ...tensors.calls import invoke
from ...tensors.eager_internals import plain_eager, tree_leaves
from ...tensors.precision import autocast_around
from ..phases import CheckEnded
from ..strict import StrictCheck
from .arguments import Argument
from .graph_reading import snippet_of
from .reruns import reconfigured
from .snippet import Snippet

log = logging.getLogger(__name__)

# Dynamo specialises in the first call and generalises in the second. The third may then be stale.
_CALLS_KEPT = 3


class _RecordedGraph:
    """Runs a graph eagerly, and keeps its last calls."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._graph = graph
        self._settings = internals.changed_settings()
        self._calls: deque[list[Argument]] = deque(maxlen=_CALLS_KEPT)
        self._autocast: tuple[str, torch.dtype] | None = None
        self._trains = False

    def __call__(self, *args: Any) -> Any:
        with plain_eager():
            self._calls.append([self._copy(*each) for each in enumerate(args)])
        self._autocast = autocast_around(args)
        outputs = invoke(self._graph, args)
        self._trains = any(getattr(each, "grad_fn", None) for each in tree_leaves(outputs))
        return outputs

    def _copy(self, position: int, arg: Any) -> Argument:
        """A weight that has not changed is kept once."""
        earlier = self._calls[-1][position] if self._calls else None
        is_weight = isinstance(arg, torch.nn.Parameter)
        if is_weight and earlier and earlier.is_plain and earlier.value.equal(arg):
            return earlier
        return Argument.copy_of(arg)

    def snippet(self) -> Snippet:
        return dataclasses.replace(
            snippet_of(self._graph, self._calls).without_unused_inputs(),
            settings=self._settings,
            autocast=self._autocast,
            trains=self._trains,
        )


def captured_snippets(check: StrictCheck, step: int | None) -> Iterator[Snippet]:
    """With the inputs that they get up to that call, from 1."""
    subject, graphs = check.subject, list[_RecordedGraph]()

    def record(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graphs.append(recorded := _RecordedGraph(graph))
        return lambda *args: recorded(*args)

    wrapper = "default" if subject.config.is_exported else subject.config.wrapper
    options = reconfigured(subject.options, backend=__name__, wrapper=wrapper, export=False)
    compiler = check.compiler(
        dataclasses.replace(options, backend_function=record, kernel_check=False)
    )
    if not subject.workload.program:
        calls, manners = subject.calls[:step], subject.manners[:step]
        subject = dataclasses.replace(subject, calls=calls, manners=manners)
    with compiler.active(), contextlib.suppress(CheckEnded):
        dataclasses.replace(check, subject=subject).run_compiled(compiler)
    while graphs:
        try:
            snippet = graphs.pop(0).snippet()
        except Exception:
            log.info("cannot read a captured graph", exc_info=True)
        else:
            yield snippet
