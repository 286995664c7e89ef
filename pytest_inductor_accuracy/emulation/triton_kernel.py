"""One Triton kernel, as Triton's own compiler makes it for an H100, and its launch on the CPU."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.errors import OutOfResources

from ..core.boundary import called_back, hands_over
from ..core.errors import CannotEmulate, FaultyLaunch
from ..core.failure import FailureKind
from ..tensors.calls import invoke_with
from ..tensors.eager_internals import plain_eager
from .card import H100
from .evaluator import launch, reading
from .evaluator.faults import FaultKind, ProgramFault, Unsupported
from .evaluator.ttir import Function

TARGET = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_FAULTS = {
    FaultKind.STRAY_READ: (FailureKind.STRAY_READ, "reads out of bounds of"),
    FaultKind.STRAY_WRITE: (FailureKind.STRAY_WRITE, "writes out of bounds of"),
    FaultKind.RACE: (FailureKind.RACE, "has a race on"),
}


class TritonKernel:
    """It has one launch configuration, which is among the constants of its source."""

    def __init__(self, source: Any, options: Mapping[str, Any], name: str | None = None) -> None:
        """`source` is Triton's `ASTSource`."""
        self.name = name or source.name
        self._source, self._options = source, dict(options)
        self._compiled: Any = None

    @hands_over
    def assemble(self) -> None:
        """Compile it to machine code. This raises what Triton would raise on the GPU."""
        compiled = triton.compile(self._source, target=TARGET, options=self._options)
        needed, most = compiled.metadata.shared, H100.shared_memory_per_block_optin
        if needed > most:
            raise OutOfResources(needed, most, "shared memory")
        self._compiled = compiled

    def written(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """Those of the arguments that a launch may write to."""
        passed = list(self._passed(arguments))
        return [passed[position][2] for position in launch.written_arguments(self._function)]

    def launch(self, arguments: Sequence[Any], grid: Sequence[int]) -> None:
        """There is an argument for each of the kernel's parameters, even for a constant."""
        with called_back(), plain_eager():
            passed = list(self._passed(arguments))
            error = _why_refused(self.name, grid) or self._why_misaligned(passed)
            error = error or self._evaluate(passed, grid)
        if error:
            _raise_as_theirs(error)

    @functools.cached_property
    def _function(self) -> Function:
        backend, context = make_backend(TARGET), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        files = self._compiled.metadata_group.values() if self._compiled else ()
        if stored := next((file for file in files if file.endswith(".ttir")), None):
            module = ir.parse_mlir_module(stored, context)
        else:
            options = backend.parse_options(self._options)
            hooks = backend.get_codegen_implementation(options), backend.get_module_map()
            module = invoke_with(self._source.make_ir, (TARGET, options, *hooks, context), {})
            module = invoke_with(backend.make_ttir, (module, {}, options, TARGET.arch), {})
        try:
            return reading.read(module)
        except Unsupported as error:
            raise CannotEmulate(f"{error}, in kernel {self.name}") from error

    def _passed(self, arguments: Sequence[Any]) -> Iterator[tuple[tuple[int, ...], str, Any]]:
        """For each parameter of the IR: its path among the arguments, its name and its value."""

        def leaves(path: tuple[int, ...], name: str, kind: Any, value: Any) -> Iterator[Any]:
            if isinstance(kind, tuple):
                for index, member in enumerate(zip(kind, value, strict=True)):
                    yield from leaves((*path, index), f"{name}[{index}]", *member)
            elif kind.startswith("tensordesc"):
                raise CannotEmulate(f"a tensor descriptor made on the host, in kernel {self.name}")
            elif kind != "constexpr" and path not in self._source.constants:
                # triton.reinterpret wraps a tensor, to give it another dtype.
                yield path, name, getattr(value, "base", value) if kind[0] == "*" else value

        for position, name in enumerate(self._source.fn.arg_names):
            kind = self._source.signature.get(name, "constexpr")
            yield from leaves((position,), name, kind, arguments[position])

    def _why_misaligned(self, passed: Sequence[Any]) -> Exception | None:
        """Triton widens its loads and drops masks on the strength of these promises."""
        for path, name, value in passed:
            step = dict(self._source.attrs.get(path, ())).get("tt.divisibility", 1)
            number = value.data_ptr() if isinstance(value, torch.Tensor) else value
            if step > 1 and number % step:
                summary = f"was compiled for {name} to be a multiple of {step}, and it is not"
                return FaultyLaunch(FailureKind.MISALIGNED, self.name, name, summary)
        return None

    def _evaluate(self, passed: Sequence[Any], grid: Sequence[int]) -> Exception | None:
        try:
            launch.launch(self._function, [value for *_, value in passed], tuple(map(int, grid)))
        except Unsupported as error:
            raise CannotEmulate(f"{error}, in kernel {self.name}") from error
        except ProgramFault as fault:
            if fault.kind is FaultKind.ASSERTION:
                return RuntimeError(f"an assertion failed in kernel {self.name}: {fault.detail}")
            kind, words = _FAULTS[fault.kind]
            name = "" if fault.argument is None else passed[fault.argument][1]
            summary = f"{words} {name or 'its memory'}: {fault.detail}"
            return FaultyLaunch(kind, self.name, name, summary)
        return None


def _why_refused(kernel: str, grid: Sequence[int]) -> Exception | None:
    if all(size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        return None
    return RuntimeError(f"a GPU refuses to launch kernel {kernel} on a grid of {tuple(grid)}")


@hands_over
def _raise_as_theirs(error: Exception) -> None:
    """The fault is that of the kernel's author, who is the model or the compiler."""
    raise error
