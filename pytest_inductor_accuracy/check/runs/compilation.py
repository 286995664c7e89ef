"""Compiles a model in the way that a configuration says. Most variants take effect here."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...compiler import claims, compiler_state, dynamo, internals
from ...compiler.internals import deterministic_algorithms
from ...core.boundary import raising_own_errors
from ...core.errors import BadWorkload, describe_error, suggest
from ...core.workload import Inputs
from ...emulation.cuda import cudas_compiler
from ...kernels.kernel_check import WATCHABLE, KernelCheck
from ...kernels.planning import plan_format
from ...tensors.calls import invoke, invoke_with
from ...tensors.leaves import tensors_in
from ..check_options import CheckOptions
from ..subject import Calls, Dimensions
from .exported import Exported
from .prebuilt import Prebuilt
from .program import compiled_by

_INDUCTOR_CONFIG = "_inductor.config."


def resolve_backend(name: str) -> Any:
    return pkgutil.resolve_name(name) if ":" in name else name


def why_no_backend(name: str) -> str | None:
    if ":" in name:
        try:
            return None if callable(resolve_backend(name)) else f"{name} is not a function"
        except Exception as error:
            return f"cannot import {name}: {describe_error(error)}"
    if name in (registered := torch.compiler.list_backends(exclude_tags=())):
        return None
    hint = suggest(name, registered)
    return f"no backend is registered as {name!r}.{hint} Give your own as module:function."


class Compiler:
    """torch.compile, or torch.export with or without AOTInductor, set up for one compiled run.

    Inside `active()`, call `compile` and then what it returns, since the first call builds kernels.
    """

    def __init__(
        self,
        options: CheckOptions,
        dynamic: Dimensions,
        protocol_settings: Mapping[str, Any] | None = None,
        kernel_check: KernelCheck | None = None,
    ) -> None:
        """The kernel check is dropped if the kernels will not be called from a Python wrapper."""
        self._options = options
        self._config = options.config
        self.dynamic = dynamic
        self._protocol_settings = protocol_settings or {}
        self._packages: list[Exported] = []
        self.census = dynamo.Census()
        self.prebuilt = Prebuilt()
        self.kernel_check = kernel_check if self.calls_kernels_from_python else None

    @property
    def calls_kernels_from_python(self) -> bool:
        settings = self.inductor_settings()
        return not self._config.is_exported and not any(map(settings.get, WATCHABLE))

    @property
    def _needs_default_wrapper(self) -> bool:
        """Whatever the model's own options say."""
        return self._options.is_twin or bool(self._config.emulate)

    @property
    def backend(self) -> Any:
        return self._options.backend_function or resolve_backend(self._config.backend)

    def inductor_settings(self) -> dict[str, Any]:
        config, by_path = self._config, self._options.torch_config.items()
        switches = {
            "cpp_wrapper": config.wrapper == "cpp",
            "freezing": config.freezing,
            "triton.cudagraphs": config.cudagraphs,
        }
        if self._options.is_users_own:
            switches = {key: on or internals.inductor_setting(key) for key, on in switches.items()}
        return {
            "fallback_random": True,  # Draws the random numbers that eager draws.
            **switches,
            **(internals.max_autotune_options() if config.max_autotune else {}),
            **self._protocol_settings,
            **self._options.inductor_config,
            **{
                path.removeprefix(_INDUCTOR_CONFIG): value
                for path, value in by_path
                if path.startswith(_INDUCTOR_CONFIG)
            },
            **(WATCHABLE if self._needs_default_wrapper else {}),
        }

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            enter = patches.enter_context
            enter(raising_own_errors())
            enter(compiler_state.fresh_compiler(self.inductor_settings(), self._cache_tag()))
            enter(internals.patched_settings(self._options.torch_config))
            if self._needs_default_wrapper:
                enter(internals.patched_settings({_INDUCTOR_CONFIG + k: False for k in WATCHABLE}))
                enter(dynamo.overriding_options(WATCHABLE))
            enter(dynamo.quick_validation())
            if self._config.emulate:
                enter(cudas_compiler())
            if self.kernel_check:
                enter(self.kernel_check.installed(self._reuses_graphs()))
            enter(claims.counting(self._config))
            if self._config.max_autotune and self._options.is_deterministic:
                enter(deterministic_algorithms(False))  # With them, Inductor times no kernel.
            if not self._config.is_exported:
                enter(self.census.taken())
            if self._config.backend != "inductor":
                enter(dynamo.standing_in_for_inductor(self.backend))
            yield

    def compile(
        self, function: Callable[..., Any], calls: Calls, own: Callable[[Any], Any] | None = None
    ) -> Callable[..., Any]:
        """`own` is a workload's way to compile a module. It takes the place of ours."""
        if self._config.is_exported:
            assert isinstance(function, torch.nn.Module)
            return lambda *args, **kwargs: self._run_package(function, kwargs or args)
        for inputs in calls:
            for path, tensor in tensors_in(inputs):
                for dim in self.dynamic.get(path, ()):
                    internals.mark_dynamic(tensor, dim)
        compiled: Callable[..., Any]
        if own is None:
            fullgraph = self._config.fullgraph
            compiled = torch.compile(function, backend=self.backend, fullgraph=fullgraph)
        else:
            assert isinstance(function, torch.nn.Module)
            compiled = compiled_by(own, function)
        if not callable(compiled):
            kind = type(compiled).__name__
            raise BadWorkload(
                f"compile must return what to call, or None, and not a {kind}", "compile"
            )
        if not self._config.cudagraphs:
            return compiled

        def step(*args: Any, **kwargs: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return invoke_with(compiled, args, kwargs)

        return step

    def counters(self) -> dict[str, int]:
        counted = compiler_state.counters() | claims.counted(self._config)
        if self._packages:
            counted["unique_graphs"] = len(self._packages)
            counted["calls_captured"] = sum(package.operators for package in self._packages)
        return counted

    def symbolic(self) -> bool:
        if self._packages:
            return any(package.symbolic for package in self._packages)
        return compiler_state.compiled_a_symbolic_size()

    def _reuses_graphs(self) -> bool:
        # The plan of a frozen graph holds the model's weights, and so is not stored.
        frozen = self.kernel_check is not None and self.inductor_settings()["freezing"]
        return self._options.graph_cache_key is not None and not frozen

    def _cache_tag(self) -> str | None:
        """Inductor reuses a cached graph only if it was compiled under the same tag."""
        options, config = self._options, self._config
        if not self._reuses_graphs():
            return None
        config = dataclasses.replace(config, explore=False, bitwise=())
        if not self.dynamic:  # With no dimension marked, it compiles just as a static one does.
            config = dataclasses.replace(config, shape="static")
        # A graph that was stored without a plan, or with another release's, cannot be checked.
        plans = f" {plan_format()}" if self.kernel_check else ""
        # Inductor's own key leaves out most config modules.
        settings = f" {sorted(options.torch_config.items())}" if options.torch_config else ""
        return f"{options.graph_cache_key} {config.name} {options.threads}{plans}{settings}"

    def _run_package(self, model: torch.nn.Module, inputs: Inputs) -> Any:
        package = next((known for known in self._packages if known.accepts(inputs)), None)
        if package is None:
            package = Exported(model, inputs, self.dynamic, self._config)
            self._packages.append(package)
        return invoke(package.run, inputs)
