"""Runs the graph that Dynamo captured in a wide dtype, with plain versions of its subgraphs."""

import itertools
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from ..numerics.float64 import Float64
from . import operators
from .arithmetic import where_fp64_is
from .definitions import control_flow, flex
from .planning.origins import origin_of
from .replaying import CapturedCalls

_DEFINITIONS = {**control_flow.DEFINITIONS, **flex.DEFINITIONS}


class WideRun(Float64):
    """Enter it after `calls`, to which it leaves the operators that those answer."""

    def __init__(self, dtype: torch.dtype, calls: CapturedCalls | None, on_host: bool) -> None:
        super().__init__(itertools.repeat(torch.float32), dtype)
        self._calls, self._on_host = calls, on_host

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._on_host:
            args, kwargs = where_fp64_is((args, kwargs))
        if self._calls and self._calls.answers(func, args, kwargs):
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


class CapturedGraph(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, calls: CapturedCalls) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._calls = calls

    def __call__(self, *args: Any) -> Any:
        return CapturedGraph(self.module, self._calls).run(*args)  # type: ignore[arg-type]

    def run_node(self, n: fx.Node) -> Any:
        self._calls.origin = origin_of(n)
        if n.op == "call_function" and (definition := _DEFINITIONS.get(str(n.target))):
            args, kwargs = self.fetch_args_kwargs_from_env(n)
            return definition(*map_aggregate(args, self._runnable), **kwargs)
        if n.op == "call_method" and n.target == "view" and isinstance(n.args[-1], torch.dtype):
            source = n.all_input_nodes[0]
            traced = source.meta["example_value"].dtype
            return operators.reinterpret(self.env[source], traced, n.args[-1])
        return super().run_node(n)

    def _runnable(self, value: Any) -> Any:
        return CapturedGraph(value, self._calls) if isinstance(value, fx.GraphModule) else value
