"""Dynamo's private API, for models that call torch.compile themselves and for what it captured."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._dynamo.compiled_autograd
import torch._higher_order_ops.utils
import torch._inductor.config
from torch._dynamo import eval_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import TracingContext

from pytest_inductor_accuracy.core.plumbing.files import PACKAGE_FOLDER
from pytest_inductor_accuracy.core.plumbing.text import clip, one_line
from pytest_inductor_accuracy.core.result import GraphBreak
from pytest_inductor_accuracy.tensors.calls import as_given, invoke, reachable_from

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


def compile_contexts(model: torch.nn.Module) -> list[Any]:
    """The objects that hold the arguments of torch.compile. A copy of the model must share them."""
    return [m.dynamo_ctx for m in model.modules() if isinstance(m, eval_frame.OptimizedModule)]


def keep_compiled_call(module: torch.nn.Module, copied: torch.nn.Module) -> None:
    """deepcopy drops what `module.compile()` made. It still has to be pointed at the copy."""
    if compiled := vars(module).get("_compiled_call_impl"):
        vars(copied)["_compiled_call_impl"] = compiled


@contextlib.contextmanager
def uncompiled() -> Iterator[set[int]]:
    """Keeps a run eager even if the model calls torch.compile itself.

    The set that it yields gains an entry for each compiled function that is called meanwhile.

    torch.cond, scan and their like call it too, in plain eager, to find the tensors in their
    closures. They must go on doing so, or those tensors would get no gradient.
    """
    called: set[int] = set()
    by_stance = eval_frame._callback_from_stance

    def callback_for(callback: Any) -> Any:
        if torch._higher_order_ops.utils._in_hop_compile():
            return callback
        called.update([id(callback)] if callback else [])
        return by_stance(callback)

    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(eval_frame, "_callback_from_stance", callback_for),
    ):
        yield called


@contextlib.contextmanager
def without_new_graphs() -> Iterator[list[BaseException]]:
    """A call that no compiled graph accepts raises. The list gets the error, even a caught one."""
    refusals: list[BaseException] = []
    by_stance: Any = eval_frame._callback_from_stance

    def callback_for(callback: Any) -> Any:
        if not (failing := by_stance(callback)):
            return failing

        @functools.wraps(failing)
        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return failing(*args, **kwargs)
            except Exception as error:
                refusals.append(error)
                raise

        return noting

    with (
        torch.compiler.set_stance("fail_on_recompile"),
        mock.patch.object(eval_frame, "_callback_from_stance", callback_for),
    ):
        yield refusals


@contextlib.contextmanager
def standing_in_for_inductor(backend: Any) -> Iterator[None]:
    """Send to `backend` the graphs of every torch.compile that asks for Inductor.

    Forcing it through a stance would also drop that call's `fullgraph` and `dynamic`.
    """
    wrapper = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def compile_graph(asked: Any, graph: Any, inputs: Any, **_: Any) -> Any:
        # The backend may build on Inductor.
        with (
            mock.patch.object(wrapper, "__call__", inductor),
            torch._inductor.config.patch(asked.config),
        ):
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with mock.patch.object(wrapper, "__call__", compile_graph):
        yield


def compiling_backward(backend: Any) -> contextlib.AbstractContextManager[None]:
    """If compiled autograd is on. By itself it covers only a backward() within compiled code."""
    if not torch._dynamo.config.compiled_autograd:
        return contextlib.nullcontext()
    compiler = functools.partial(torch.compile, backend=backend)
    dynamic = not torch._dynamo.config.assume_static_by_default
    return torch._dynamo.compiled_autograd._enable(compiler, dynamic, False)


def quick_validation() -> contextlib.AbstractContextManager[Any]:
    """Keep translation validation from taking exponential time over the text of its guards.

    torch writes each one out for a debug log, even if that is off, and repeats every shared term.
    Z3's own notation names such terms once, so long guards are given in that.
    """
    from torch.fx.experimental import _config, validator

    if not _config.translation_validation or not hasattr(validator, "z3str"):
        return contextlib.nullcontext()
    in_full = validator.z3str

    def as_text(guard: Any) -> str:
        short = str(guard.sexpr())
        return short if len(short) > _LONGEST_GUARD else in_full(guard)

    return mock.patch.object(validator, "z3str", as_text)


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
        log_break = InstructionTranslatorBase.log_graph_break
        call_user_compiler = OutputGraph.call_user_compiler
        call_backend = torch._TorchCompileWrapper.__call__

        def note_break(tracer: Any, *args: Any, exc: Any, **kwargs: Any) -> None:
            if not exc.logged and (found := _graph_break(exc)) not in self.graph_breaks:
                self.graph_breaks.append(found)
            log_break(tracer, *args, exc=exc, **kwargs)  # type: ignore[misc]

        def compile_graph(output: Any, graph: torch.fx.GraphModule, *args: Any) -> Any:
            self.steps_that_compiled.append(self._step)
            self.shape_environments.append(output.shape_env)
            operators = _operators_in(graph)  # The compiler may change the graph.
            return self._counting(call_user_compiler(output, graph, *args), operators)

        def note_backend(named: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch._higher_order_ops.utils._in_hop_compile():
                self.named_backends.add(named.compiler_name)
            return call_backend(named, *args, **kwargs)

        with (
            mock.patch.object(torch._TorchCompileWrapper, "__call__", note_backend),
            mock.patch.object(InstructionTranslatorBase, "log_graph_break", note_break),
            mock.patch.object(OutputGraph, "call_user_compiler", compile_graph),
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
        result = func(*args, **(kwargs or {}))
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
