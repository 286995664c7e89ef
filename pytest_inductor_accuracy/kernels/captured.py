"""Runs the graph that Dynamo captured in a wide dtype, with plain versions of its subgraphs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from ..compiler.triton_launches import body_of
from ..numerics.float64 import Float64, in_float64
from ..tensors.eager_internals import plain_eager, tensor_arguments
from ..tensors.subclasses import is_wrapper, plain_parts, rewrapped
from . import operators
from .answering import CapturedCalls
from .definitions import control_flow, flex
from .planning.origins import origin_of
from .room import make_for, where_fp64_is
from .ties import Ties

Definitions = Mapping[str, Callable[..., Any]]
_PLAIN: Definitions = {**control_flow.DEFINITIONS, **flex.DEFINITIONS}
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cfloat", "cdouble")
_CUT_GRADIENTS = (
    "torch.while_loop gives wrong gradients here, in eager too: none flows through a carried tensor"
    " that needs no gradient at the start. Call requires_grad_() on it"
)


@dataclass(frozen=True)
class Reading:
    """One way to run a captured graph. The final graphs are right if they agree with any."""

    definitions: Definitions = field(default_factory=lambda: _PLAIN)
    pairs_draws_by_place: bool = True
    # What the user should know if it is the one that agrees.
    remark: str | None = None


def other_readings(module: torch.nn.Module, has_draws: bool) -> Iterator[Reading]:
    if has_draws:
        yield Reading(pairs_draws_by_place=False)
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    if any(str(node.target) == "while_loop" for graph in graphs for node in graph.nodes):
        loop = control_flow.while_loop_with_cut_gradients
        yield Reading({**_PLAIN, "while_loop": loop}, remark=_CUT_GRADIENTS)


class WideRun(Float64):
    """Enter it after `calls`, to which it leaves the operators that those answer."""

    def __init__(
        self, dtype: torch.dtype, calls: CapturedCalls | None, ties: Ties, on_host: bool
    ) -> None:
        super().__init__(itertools.repeat(torch.float32), dtype)
        self._calls, self._ties, self._on_host = calls, ties, on_host

    def lacks_fp64(self, error: RuntimeError) -> bool:
        """The call has succeeded in the real run, so only its dtype can be at fault."""
        return not isinstance(error, torch.OutOfMemoryError)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._on_host:
            args, kwargs = where_fp64_is((args, kwargs))
        if self._calls and self._calls.answers(func, args, kwargs):
            body = body_of(func) if hasattr(func, "overloadpacket") else None
            if body is None or self._calls.is_called(func):
                return func(*args, **kwargs)
            with self._calls.in_triton_op():
                return body(in_float64(self), args, kwargs)
        # A subclass may narrow what it holds, so its own calls must come here too. DTensor does
        # not, and would remember the wide dtypes for the user's later calls.
        wrappers = filter(is_wrapper, tensor_arguments(args, kwargs)) if types else ()
        if any(not hasattr(each, "device_mesh") for each in wrappers):
            return NotImplemented
        make_for(() if getattr(func, "is_view", False) else args)
        run = functools.partial(super().__torch_dispatch__, func, types, args, kwargs)
        return self._ties.settle(func, args, run)


class CapturedGraph(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, calls: CapturedCalls, definitions: Definitions
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._calls, self._definitions = calls, definitions

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    def run_node(self, n: fx.Node) -> Any:
        self._calls.origin = origin_of(n)
        if n.op == "call_function" and (definition := self._definitions.get(str(n.target))):
            args, kwargs = self.fetch_args_kwargs_from_env(n)
            return definition(*map_aggregate(args, self._runnable), **kwargs)
        if n.op == "call_method" and n.target == "view" and isinstance(n.args[-1], torch.dtype):
            source = n.all_input_nodes[0]
            traced = source.meta["example_value"].dtype
            return operators.reinterpret(self.env[source], traced, n.args[-1])
        try:
            return self._copied_as_traced(n, super().run_node(n))
        except Exception:
            if not any(
                is_wrapper(x) for x in map(self.env.get, n.all_input_nodes) if torch.is_tensor(x)
            ):
                raise
            return self._run_as_traced(n)

    def _copied_as_traced(self, node: fx.Node, value: Any) -> Any:
        """A cast copies only if the dtype changes, and so at other places in a wide run."""
        if node.op != "call_method" or node.target not in _CASTS or not torch.is_tensor(value):
            return value
        source = node.all_input_nodes[0]
        before, after = (each.meta.get("example_value") for each in (source, node))
        if before is None or after is None:
            return value
        if before is after:
            return self.env[source]
        return value.clone() if value is self.env[source] and before.dtype != after.dtype else value

    def _run_as_traced(self, node: fx.Node) -> Any:
        """Quantised weights run Python code that refuses float64.

        So the node is traced in its own dtypes, and the operators that it comes to are run wide.
        """
        tensors = (each for each in node.all_input_nodes if torch.is_tensor(self.env[each]))
        examples = {each: each.meta["example_value"] for each in tensors}
        wide = [part for each in examples for _, part in plain_parts(self.env[each])]
        traced = [part for example in examples.values() for _, part in plain_parts(example)]

        def run(*parts: torch.Tensor) -> Any:
            remaining = iter(parts)

            def rebuilt(example: torch.Tensor) -> torch.Tensor:
                return rewrapped(example, rebuilt) if is_wrapper(example) else next(remaining)

            values = self.env | {each: rebuilt(example) for each, example in examples.items()}
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return getattr(self, node.op)(node.target, args, kwargs)

        with plain_eager():
            narrow = [
                torch.empty_like(part, dtype=like.dtype, device=like.device)
                for part, like in zip(wide, traced, strict=True)
            ]
            graph = make_fx(run, tracing_mode="fake")(*narrow)
        return graph(*wide)

    def _runnable(self, value: Any) -> Any:
        is_graph = isinstance(value, fx.GraphModule)
        return CapturedGraph(value, self._calls, self._definitions) if is_graph else value
