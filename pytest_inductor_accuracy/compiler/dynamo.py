"""Dynamo's private API, for models that call torch.compile themselves and for what it captured."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._higher_order_ops.utils
import torch._inductor.config
from torch._guards import TracingContext

from ..core.plumbing.files import PACKAGE_FOLDER
from ..core.plumbing.text import clip, one_line
from ..core.result import GraphBreak
from ..tensors.calls import as_given, invoke, invoke_with, reachable_from
from .patches import Patch
from .patching import Original, private

DEFAULT_RECOMPILE_LIMIT = 8

_LONGEST_REASON = 300
_LONGEST_GUARD = 200
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, PACKAGE_FOLDER)


def has_compiled_parts(model: torch.nn.Module) -> bool:
    """Whether it holds something that torch.compile returned, or had `.compile()` called."""
    candidates = [value for _, value in reachable_from(as_given(model))]
    for module in model.modules():
        candidates += [module.forward, *vars(module).values()]
    return any(inspect.isroutine(c) and hasattr(c, "get_compiler_config") for c in candidates)


@contextlib.contextmanager
def uncompiled() -> Iterator[set[int]]:
    """Keeps a run eager even if the model calls torch.compile itself.

    The set that it yields gains an entry for each compiled function that is called meanwhile.

    torch.cond, scan and their like call it too, in plain eager, to find the tensors in their
    closures. They must go on doing so, or those tensors would get no gradient.
    """
    called: set[int] = set()

    def callback_for(by_stance: Original, callback: Any) -> Any:
        if torch._higher_order_ops.utils._in_hop_compile():
            return callback
        called.update([id(callback)] if callback else [])
        return by_stance()

    with torch.compiler.set_stance("force_eager"), Patch.STANCE.hooked_by(callback_for):
        yield called


@contextlib.contextmanager
def without_new_graphs() -> Iterator[list[BaseException]]:
    """A call that no compiled graph accepts raises. The list gets the error, even a caught one."""
    refusals: list[BaseException] = []

    def callback_for(by_stance: Original, callback: Any) -> Any:
        if not (failing := by_stance()):
            return failing

        @functools.wraps(failing)
        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return invoke_with(failing, args, kwargs)
            except Exception as error:
                refusals.append(error)
                raise

        return noting

    with torch.compiler.set_stance("fail_on_recompile"), Patch.STANCE.hooked_by(callback_for):
        yield refusals


@contextlib.contextmanager
def standing_in_for_inductor(backend: Any) -> Iterator[None]:
    """Send to `backend` the graphs of every torch.compile that asks for Inductor.

    Forcing it through a stance would also drop that call's `fullgraph` and `dynamic`.
    """
    within_backend = False

    def compile_graph(inductor: Original, asked: Any, graph: Any, inputs: Any) -> Any:
        nonlocal within_backend
        if within_backend:  # The backend may build on Inductor.
            return inductor()
        within_backend = True
        try:
            with torch._inductor.config.patch(asked.config):
                return invoke(torch._dynamo.lookup_backend(backend), (graph, inputs))
        finally:
            within_backend = False

    with Patch.INDUCTOR_BACKEND.hooked_by(compile_graph):
        yield


def overriding_options(settings: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """These settings of Inductor win over the `mode` and `options` of every torch.compile."""

    def compile_graph(inductor: Original, asked: Any, *_: Any) -> Any:
        with mock.patch.dict(asked.config, settings):
            return inductor()

    return Patch.INDUCTOR_BACKEND.hooked_by(compile_graph)


def compiling_backward(backend: Any) -> contextlib.AbstractContextManager[None]:
    """If compiled autograd is on. By itself it covers only a backward() within compiled code."""
    if not torch._dynamo.config.compiled_autograd:
        return contextlib.nullcontext()
    compiler = functools.partial(torch.compile, backend=backend)
    dynamic = not torch._dynamo.config.assume_static_by_default
    return private("torch._dynamo.compiled_autograd", "_enable")(compiler, dynamic, False)  # type: ignore[no-any-return]


def quick_validation() -> contextlib.AbstractContextManager[Any]:
    """Keep translation validation from taking exponential time over the text of its guards.

    torch writes each one out for a debug log, even if that is off, and repeats every shared term.
    Z3's own notation names such terms once, so long guards are given in that.
    """
    from torch.fx.experimental import _config

    if not getattr(_config, "translation_validation", False):
        return contextlib.nullcontext()

    def as_text(in_full: Original, guard: Any) -> str:
        short = str(guard.sexpr())
        return short if len(short) > _LONGEST_GUARD else in_full()

    return Patch.GUARD_TEXT.hooked_by(as_text)


def most_compiled_function() -> tuple[str, int]:
    """Its name and place, and the number of its graphs that count against Dynamo's limit."""
    records = torch._dynamo.utils.get_compilation_metrics()
    most = max(records, key=lambda record: record.cache_size or 0, default=None)
    if most is None:
        return "", 0
    name = f"{most.co_name} ({most.co_filename}:{most.co_firstlineno})"
    is_wrapper = _is_library_code(most.co_filename or "")
    return "the model" if is_wrapper else name, (most.cache_size or 0) + 1


class Census:
    """While `taken`, notes Dynamo's graph breaks, and counts the operators that run in graphs."""

    def __init__(self) -> None:
        self.operators_run = 0
        self.graph_breaks: list[GraphBreak] = []
        # The backends other than Inductor that calls of torch.compile have named.
        self.named_backends: set[str] = set()
        # For each graph: the step in which it was compiled, and what is known of its sizes.
        self.steps_that_compiled: list[int] = []
        self.shape_environments: list[Any] = []
        self._step = 0

    @property
    def graphs(self) -> int:
        return len(self.steps_that_compiled)

    def start_step(self) -> None:
        self._step += 1

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        # Dynamo's counter of graph breaks has no source lines, and omits some kinds of break.
        def note_break(log: Original, tracer: Any, code: Any, reason: Any, error: Any) -> Any:
            if not error.logged and (found := _graph_break(error)) not in self.graph_breaks:
                self.graph_breaks.append(found)
            return log()

        def note_graph(compile_graph: Original, output: Any, graph: torch.fx.GraphModule) -> Any:
            self.steps_that_compiled.append(self._step)
            self.shape_environments.append(output.shape_env)
            operators = _operators_in(graph)  # The compiler may change the graph.
            return self._counting(compile_graph(), operators)

        def note_backend(call_backend: Original, named: Any) -> Any:
            if not torch._higher_order_ops.utils._in_hop_compile():
                self.named_backends.add(named.compiler_name)
            return call_backend()

        with (
            Patch.NAMED_BACKEND.hooked_by(note_backend),
            Patch.GRAPH_BREAK.hooked_by(note_break),
            Patch.COMPILE_GRAPH.hooked_by(note_graph),
        ):
            yield

    def _counting(self, compiled: Callable[..., Any], operators: int) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            self.operators_run += operators
            return invoke(compiled, args)

        return functools.wraps(compiled)(counted) if inspect.isfunction(compiled) else counted


def _operators_in(module: torch.fx.GraphModule) -> int:
    """The calls that give tensors, with those in the bodies of control flow and checkpoints."""
    return sum(
        node.op.startswith("call")
        and _holds_tensor(node.meta.get("example_value"))
        and not (node.target is operator.getitem and _unpacks(node))
        for part in module.modules()
        if isinstance(part, torch.fx.GraphModule)
        for node in part.graph.nodes
    )


def _unpacks(node: Any) -> bool:
    return not isinstance(getattr(node.args[0], "meta", {}).get("example_value"), torch.Tensor)


def _holds_tensor(value: Any) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(part, torch.Tensor) for part in parts)


class EagerOperators(torch.overrides.TorchFunctionMode):
    """Counts in eager what `Census.operators_run` counts in graphs, within a model's modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.count = self._depth = 0
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_: self._descend(1))
            module.register_forward_hook(lambda *_: self._descend(-1), always_call=True)

    def _descend(self, levels: int) -> None:
        if not torch.compiler.is_compiling():  # The body of a scan is traced, even in eager.
            self._depth += levels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = invoke_with(func, args, kwargs or {})
        self.count += self._depth > 0 and _holds_tensor(result)
        return result


def _graph_break(error: BaseException) -> GraphBreak:
    """Dynamo's message has a title, an explanation, hints and context. This keeps the first two."""
    title, _, rest = str(getattr(error, "msg", error)).strip().partition("\n")
    explanation = rest.partition("Explanation:")[2].strip().partition("\n")[0]
    reason = clip(one_line(f"{title}: {explanation}" if explanation else title), _LONGEST_REASON)
    stack = getattr(error, "real_stack", None) or TracingContext.extract_stack()
    own = [frame for frame in stack if not _is_library_code(frame.filename)] or list(stack)
    return GraphBreak(reason, own[-1].filename, own[-1].lineno or 0) if own else GraphBreak(reason)


def _is_library_code(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
