"""The compiler's settings and services, behind functions, since any release may move them."""

import contextlib
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._dynamo.utils
import torch._inductor
import torch._inductor.config
import torch._inductor.utils
from torch.utils._config_module import ConfigModule
from torch.utils._pytree import tree_leaves

from ..core.boundary import hands_over
from ..core.errors import InputError, suggest
from .cpp_builds import build_atomically
from .patches import Patch
from .patching import call_compiler, private

_IMPORTED_ON_FIRST_USE = (
    *("sympy.physics.units", "sympy.combinatorics", "torch._inductor.choices"),
    *("torch._inductor.codegen.cpp", "torch._inductor.codegen.cpp_wrapper_cpu"),
    *("torch._inductor.codegen.triton", "torch._inductor.codegen.cuda_combined_scheduling"),
    *("torch._inductor.codegen.halide", "torch._inductor.codegen.wrapper_fxir"),
    *("torch._inductor.codegen.cpp_wrapper_gpu", "torch._inductor.codegen.pallas"),
    *("torch._inductor.codegen.mps", "torch._inductor.runtime.caching", "torch.export._trace"),
    *("torch.distributed.tensor.experimental", "torch.fx.experimental.validator"),
    *("torch._inductor.fx_passes.fuse_attention", "torch._inductor.fx_passes.pad_mm"),
    *("torch._inductor.codegen.memory_planning", "torch._inductor.compiler_bisector"),
)
_SET_BY_THE_CHECK = (
    *("_dynamo.config.suppress_errors", "_dynamo.config.verbose", "_dynamo.config.recompile_limit"),
    *("_dynamo.config.fail_on_recompile_limit_hit", "_inductor.config.fallback_random"),
    "_inductor.config.compile_threads",
)


def warm_up() -> None:
    """Do the imports and probes that every compilation needs, so that forked cells inherit them."""
    import torch._dynamo.trace_rules
    import torch._inductor.codecache
    import torch._inductor.compile_fx
    import torch._inductor.cpu_vec_isa

    build_atomically()
    folder = Path(torch._inductor.__file__).with_name("fx_passes") / "serialized_patterns"
    patterns = pkgutil.iter_modules([str(folder)], "torch._inductor.fx_passes.serialized_patterns.")
    for module in (*_IMPORTED_ON_FIRST_USE, *(pattern.name for pattern in patterns)):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # Ignore a missing C++ compiler here. A cell that needs one will report it.
    with contextlib.suppress(Exception):
        torch._inductor.cpu_vec_isa.valid_vec_isa_list()
        torch._inductor.codecache.torch_key()
        torch._dynamo.trace_rules.get_torch_obj_rule_map()


def warm_up_inductor() -> None:
    """Inductor hashes all of Triton for its cache keys. That can take seconds."""
    from torch._inductor.codecache import CacheBase

    with contextlib.suppress(Exception):
        CacheBase.get_system()


@contextlib.contextmanager
def without_dynamos_rule_for_seed() -> Iterator[None]:
    """Keep Dynamo from putting a stand-in for `torch.seed` into a graph.

    Dynamo finds torch's functions by name, and again whenever a process group starts. It would take
    the stand-in for the real one, and use up a seed by running it while tracing.
    """
    from torch._dynamo import trace_rules

    rules = trace_rules.get_torch_obj_rule_map
    try:
        with mock.patch.dict(Patch.SEED_RULE.original()) as names:
            names.pop("torch.random.seed", None)
            yield
    finally:
        if torch.random.seed not in rules():  # Dynamo rebuilt its rules meanwhile.
            rules.cache_clear()


def build_identity() -> list[Any]:
    """A value that identifies this build of torch, and differs between two builds of one commit."""
    from torch._inductor.codecache import torch_key

    libraries = sorted(Path(torch.__file__).with_name("lib").glob("*torch*"))
    built = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in libraries]
    return [str(torch.__version__), torch.version.git_version, torch_key(), built]


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    call_compiler(torch._dynamo.maybe_mark_dynamic, tensor, dim)


def harness_function(name: str) -> Any:
    """A helper of torch's that the upstream harness uses to run or compare a model."""
    module = "utils" if name in ("same", "clone_inputs") else "testing"
    return private(f"torch._dynamo.{module}", name)


def cxx_compiler() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def inductor_setting(key: str) -> Any:
    return getattr(torch._inductor.config, key)


@contextlib.contextmanager
def restoring_compiler_settings() -> Iterator[None]:
    """Undo what a model or its libraries set meanwhile, as torchao's `quantize_` does."""

    def current() -> dict[tuple[Any, str], Any]:
        modules: list[Any] = [torch._dynamo.config, torch._inductor.config]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
            return {(each, key): getattr(each, key) for each in modules for key in each._config}

    before = current()
    try:
        yield
    finally:
        for (module, key), value in current().items():
            if value is not before[module, key]:
                setattr(module, key, before[module, key])


def changed_settings() -> dict[str, Any]:
    """By their paths, the settings that have plain values other than torch's defaults."""
    changed = {}
    for name in ("_dynamo.config", "_functorch.config", "_inductor.config"):
        module: Any = importlib.import_module(f"torch.{name}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
            for key, entry in module._config.items():
                value = getattr(module, key)
                is_plain = value is None or isinstance(value, bool | int | float | str)
                if is_plain and not entry.alias and value != entry.default:
                    changed[f"{name}.{key}"] = value
    return {path: value for path, value in changed.items() if path not in _SET_BY_THE_CHECK}


def usual_settings(paths: Iterable[str]) -> dict[str, Any]:
    places = {path: find_setting(path) for path in paths}
    return {path: module._config[key].default for path, (module, key) in places.items()}


def custom_passes() -> list[str]:
    """The settings of Inductor in which the user has put a function, such as a graph pass."""
    config: Any = torch._inductor.config
    unset = (key for key, entry in config._config.items() if entry.default is None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
        return [key for key in unset if callable(getattr(config, key))]


def inductor_config_keys() -> list[str]:
    return list(torch._inductor.config.get_config_copy())


def find_setting(path: str) -> tuple[Any, str]:
    """The config module and the key of a path such as `_dynamo.config.compiled_autograd`."""
    steps = path.split(".")
    for length in range(1, len(steps)):
        name, key = ".".join(["torch", *steps[:length]]), ".".join(steps[length:])
        try:
            module = importlib.import_module(name)
        except ImportError:
            break
        if isinstance(module, ConfigModule):
            if key not in (known := module._config):
                raise InputError(f"{name} has no setting {key!r}.{suggest(key, known)}")
            return module, key
    raise InputError(f"{path!r} is in no config module of torch, such as _dynamo.config")


@contextlib.contextmanager
def patched_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """The keys are paths for `find_setting`."""
    with contextlib.ExitStack() as patches:
        for path, value in settings.items():
            module, key = find_setting(path)
            patches.enter_context(module.patch({key: value}))
        yield


def has_lowering(operator: Any) -> bool:
    """Whether Inductor generates code for the operator, rather than a call of it."""
    lowerings, fallbacks = (
        private("torch._inductor.lowering", n) for n in ("lowerings", "fallbacks")
    )
    return operator in lowerings and operator not in fallbacks


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """What Inductor puts in the operator's place, if it uses its own generator."""
    table = private("torch._inductor.decomposition", "fast_random_decomps")()
    return table.get(operator)  # type: ignore[no-any-return]


def own_draws(count: int, seed: torch.Tensor) -> torch.Tensor:
    """Uniform numbers from a kernel with Inductor's own generator."""

    @hands_over
    def draw(seed: torch.Tensor) -> Any:
        return torch.ops.prims.inductor_random([count], seed, "rand")

    return call_compiler(torch.compile(draw, options={"fallback_random": False}), seed)  # type: ignore[no-any-return]


def max_autotune_options() -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options("max-autotune-no-cudagraphs"))


def bisect_compiler(is_good: Callable[[str], bool]) -> tuple[str, str | None, str | None] | None:
    """Runs torch's bisector. Returns the (backend, subsystem, detail) that it blames, if any."""
    from torch._inductor.compiler_bisector import CompilerBisector

    found = CompilerBisector.do_bisect(lambda: is_good(CompilerBisector.get_backend() or ""))
    return None if found is None else (found.backend, found.subsystem, found.debug_info)


def compile_package(program: torch.export.ExportedProgram, path: str) -> Callable[..., Any]:
    call_compiler(torch._inductor.aoti_compile_and_package, program, package_path=path)
    loaded: Callable[..., Any] = call_compiler(torch._inductor.aoti_load_package, path)
    return loaded


@hands_over
def passes_guards(exported: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the inputs satisfy an exported module's guards. The module itself is not run."""
    try:
        for hook in exported._forward_pre_hooks.values():
            hook(exported, args, kwargs)
        if hasattr(exported, "_guards_fn"):
            exported._guards_fn(*tree_leaves((args, kwargs)))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


@contextlib.contextmanager
def deterministic_algorithms(wanted: bool, warn_only: bool = False) -> Iterator[None]:
    """With these, Inductor times no kernel, and leaves scatters and long scans to ATen."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The call below changes this setting of Inductor too.
    with torch._inductor.config.patch(deterministic=inductor_setting("deterministic")):
        torch.use_deterministic_algorithms(wanted, warn_only=warn_only)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(enabled, warn_only=warned_only)
