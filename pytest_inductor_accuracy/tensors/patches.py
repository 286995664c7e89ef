"""The functions of torch that this package patches, and the one way in which it does so."""

import contextlib
import enum
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from pytest_inductor_accuracy.core.boundary import called_back
from pytest_inductor_accuracy.core.errors import NO_FIT, Misfit, describe_error
from pytest_inductor_accuracy.tensors.calls import invoke_with

# Gets the `Original` call, and then the arguments that its patch names.
Hook = Callable[..., Any]


@dataclass(frozen=True)
class Original:
    """Call this to make the call that torch asked for. A hook may change `given` first."""

    function: Callable[..., Any]
    given: inspect.BoundArguments

    def __call__(self) -> Any:
        return invoke_with(self.function, self.given.args, self.given.kwargs)


class Need(enum.Enum):
    """Who cannot do without a patch."""

    EVERY_CELL = enum.auto()
    KERNEL_CHECK = enum.auto()
    # Only the cells that use it stop, or it has a fallback that checks as much.
    ONE_FEATURE = enum.auto()


@dataclass(frozen=True)
class Target:
    # The module or class, as `pkgutil.resolve_name` takes it.
    owner: str
    attribute: str
    need: Need
    # The function's first parameters, up to the last one that we read.
    parameters: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.attribute}"


_EVERY, _KERNELS, _FEATURE = Need
_OUTPUT_GRAPH = "torch._dynamo.output_graph:OutputGraph"
_TRACER = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache"
_CODE_CACHE = "torch._inductor.codecache"
_PATTERN = "torch._inductor.pattern_matcher:LoweringPatternEntry"
_LOWERING = "torch._inductor.graph:GraphLowering"
_SCHEDULER = "torch._inductor.scheduler:Scheduler"
_NODE = "torch._inductor.scheduler:BaseSchedulerNode"
_WRAPPER = "torch._inductor.codegen.wrapper:PythonWrapperCodegen"
_COMPILED = "torch._inductor.output_code:CompiledFxGraph"
_TREES = "torch._inductor.cudagraph_trees:CUDAGraphTreeManager"
_ASYNC = "torch._inductor.async_compile:AsyncCompile"


class Patch(enum.Enum):
    SEED = Target("torch", "seed", _EVERY)
    RANDOM_SEED = Target("torch.random", "seed", _EVERY)
    STANCE = Target("torch._dynamo.eval_frame", "_callback_from_stance", _EVERY, ("callback",))
    COMPILE_GRAPH = Target(_OUTPUT_GRAPH, "call_user_compiler", _EVERY, ("self", "gm"))
    GRAPH_BREAK = Target(
        _TRACER, "log_graph_break", _EVERY, ("self", "code_options", "reason", "exc")
    )
    NAMED_BACKEND = Target("torch:_TorchCompileWrapper", "__call__", _EVERY, ("self",))
    TIMINGS_FILE = Target(f"{_CODE_CACHE}:CacheBase", "get_local_cache_path", _EVERY)
    GRAPH_CACHE = Target(f"{_CODE_CACHE}:FxGraphCache", "_get_tmp_dir", _EVERY)
    AUTOGRAD_CACHE = Target(_AUTOGRAD_CACHE, "_get_tmp_dir", _EVERY)
    BUILD = Target("torch._inductor.cpp_builder:CppBuilder", "build", _EVERY, ("self",))

    APPLY_PATTERN = Target(_PATTERN, "apply", _KERNELS, ("self", "match"))
    LOWER_GRAPH = Target(_LOWERING, "run", _KERNELS, ("self",))
    LOWER_NODE = Target(_LOWERING, "run_node", _KERNELS, ("self", "n"))
    GENERATE_CODE = Target(_LOWERING, "codegen", _KERNELS, ("self",))
    SCHEDULE_NODE = Target(_NODE, "mark_run", _KERNELS, ("self",))
    CALL_EXTERNAL = Target(_SCHEDULER, "codegen_extern_call", _KERNELS, ("self", "scheduler_node"))
    FREE_BUFFERS = Target(_SCHEDULER, "free_buffers", _KERNELS)
    CALL_GENERATED = Target(
        _WRAPPER, "generate_kernel_call", _KERNELS, ("self", "kernel_name", "call_args")
    )
    CREATE_GRAPH = Target(_COMPILED, "__init__", _KERNELS, ("self", "current_callable", "graph"))
    RESTORE_GRAPH = Target(_COMPILED, "after_deserialization", _KERNELS, ("self",))

    INDUCTOR_BACKEND = Target(
        "torch:_TorchCompileInductorWrapper", "__call__", _FEATURE, ("self", "model_", "inputs_")
    )
    GRAPH_NUMBERS = Target("torch._functorch.aot_autograd", "AOT_COUNTER", _FEATURE)
    FREEZE = Target("torch._inductor.freezing", "freeze", _FEATURE)
    REPLAY = Target(_TREES, "execute_node", _FEATURE)
    GUARD_TEXT = Target("torch.fx.experimental.validator", "z3str", _FEATURE, ("e",))
    SAVE_CODE = Target(_LOWERING, "save_output_code", _FEATURE)
    BUILD_PACKAGE = Target(
        f"{_CODE_CACHE}:AotCodeCompiler",
        "compile",
        _FEATURE,
        ("graph", "wrapper_code", "kernel_code"),
    )
    FIND_HEADER = Target(
        _CODE_CACHE, "_precompile_header", _FEATURE, ("header", "hashable_cmd_line")
    )
    BUILD_KERNEL = Target(_ASYNC, "cpp_pybinding", _FEATURE, ("self", "argtypes", "source_code"))
    AWAIT_KERNELS = Target(_ASYNC, "wait", _FEATURE, ("self", "scope"))
    BUILD_WRAPPER = Target(f"{_CODE_CACHE}:CppWrapperCodeCache", "load_async", _FEATURE)

    @property
    def exists(self) -> bool:
        try:
            self.original()
        except Misfit:
            return False
        return True

    def original(self) -> Any:
        return private(self.value.owner, self.value.attribute)

    def identity(self) -> tuple[Any, ...]:
        """Where the function that stands there now was defined."""
        function = self.original()
        code = getattr(function, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (type(function).__name__,)

    def replaced_by(self, value: Any) -> contextlib.AbstractContextManager[Any]:
        self.original()
        return mock.patch.object(private(self.value.owner), self.value.attribute, value)

    @contextlib.contextmanager
    def hooked_by(self, hook: Hook) -> Iterator[None]:
        with self.replaced_by(self._calling(hook)):
            yield

    def replace_for_good(self, value: Any) -> None:
        """For the rest of the process's life."""
        setattr(private(self.value.owner), self.value.attribute, value)

    def hook_for_good(self, hook: Hook) -> None:
        self.replace_for_good(self._calling(hook))

    def _calling(self, hook: Hook) -> Any:
        """Whatever torch passes is passed on, so a parameter that we do not read may change."""
        target, original = self.value, self.original()
        stored = inspect.getattr_static(private(target.owner), target.attribute)
        takes_class = isinstance(stored, classmethod)
        function = original.__func__ if takes_class else original
        signature = inspect.signature(function)
        places = _places(target, signature, skipped=takes_class)

        @functools.wraps(function)
        def patched(*args: Any, **kwargs: Any) -> Any:
            with called_back():
                try:
                    given = signature.bind(*args, **kwargs)
                    read = [kwargs[name] if name in kwargs else args[at] for name, at in places]
                except (TypeError, IndexError) as error:
                    raise misfit(f"{target} takes other arguments than we know") from error
                return hook(Original(function, given), *read)

        return type(stored)(patched) if isinstance(stored, classmethod | staticmethod) else patched


def _places(target: Target, signature: inspect.Signature, skipped: int) -> list[tuple[str, int]]:
    """Where each parameter that we read stands now. One whose name is gone keeps its position."""
    names = list(signature.parameters)
    return [
        (name, names.index(name) if name in names else position)
        for position, name in enumerate(target.parameters, skipped)
    ]


def private(owner: str, attribute: str | None = None) -> Any:
    """Look up a name that torch may have moved, when it is needed and not on import."""
    try:
        found = pkgutil.resolve_name(owner)
        return found if attribute is None else getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        name = ".".join(filter(None, [owner.replace(":", "."), attribute]))
        raise misfit(f"it has no {name} ({describe_error(error)})") from error


def call_compiler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What it raises is the compiler's, unless it no longer takes the arguments that we give it."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise misfit(f"{function.__name__} takes other arguments than we know") from error
    return invoke_with(function, args, kwargs)


def misfit(what: str) -> Misfit:
    return Misfit(f"{NO_FIT} ({torch.__version__}): {what}")
