"""Describes the launch of a user's own Triton kernel as the call of a custom operator."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compiler import internals, triton_launches
from .losses import Uncheckable

# No parameter of a kernel has a space in its name.
GRID = "launch grid"
_COMPARABLE = (fx.Node, torch.Tensor, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class OwnKernel:
    """Stands where an operator would. It takes all arguments by name, and returns nothing."""

    name: str
    # The parameters that are not compiled into it, in their order.
    positional: tuple[str, ...]
    written: tuple[str, ...] = ()
    # A kernel gets only addresses. These are the strides that it counts on, for each tensor.
    strides: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    namespace = "triton"
    tags = ()

    def __str__(self) -> str:
        return self.name

    def __call__(self, **arguments: Any) -> None:
        raise Uncheckable(f"{self.name} is never launched for the check's sake")

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def _schema(self) -> Any:
        return _schema_writing(self.written)

    def with_strides_printed(self, print_size: Callable[[Any], str | None]) -> "OwnKernel":
        """As Python in the wrapper's variables. A stride that cannot be printed becomes None."""

        def printed(step: Any) -> str:
            return str(step if isinstance(step, int) else print_size(step.node.expr))

        strides = tuple((name, tuple(map(printed, steps))) for name, steps in self.strides)
        return dataclasses.replace(self, strides=strides)

    def passed(self, launcher: Any, args: Sequence[Any]) -> dict[str, Any]:
        """By name, what the wrapper gives to Inductor's launcher, or has compiled into it."""
        passed = dict(zip(self.positional, args, strict=False))
        passed |= launcher.triton_meta["constants"]
        if "fixed_grid" in launcher.inductor_meta:
            passed[GRID] = [tuple(args[len(self.positional) :])]
        for name, _ in self.strides:
            passed[name] = _tensor_behind(passed[name])
        return passed


def read_launch(launch: Mapping[str, Any]) -> tuple[OwnKernel, dict[str, Any]]:
    """The kernel, as if it wrote nothing, and its arguments. Objects such as dtypes are omitted."""
    function, given = triton_launches.function_of(launch), triton_launches.arguments_of(launch)
    positional = (x.name for x in function.params if x.name in given and not x.is_constexpr)
    arguments = {name: value for name, value in given.items() if isinstance(value, _COMPARABLE)}
    grids = [tuple(grid) for grid in launch["grid"]]
    return OwnKernel(function.__name__, tuple(positional)), arguments | {GRID: grids}


def with_writes(kernel: OwnKernel, launch: Mapping[str, Any], values: Any) -> OwnKernel:
    return dataclasses.replace(kernel, written=tuple(triton_launches.written_by(launch, values)))


def read_node(node: fx.Node) -> tuple[OwnKernel, dict[str, Any]]:
    """For a launch in the final graph."""
    kernel, arguments = read_launch(node.kwargs)
    traced: Any = fx.map_arg(node.kwargs["kwargs"], lambda each: each.meta["val"])
    in_eager = node.meta["eager_input_vals"][1]["kwargs"] if "eager_input_vals" in node.meta else {}
    constraint = internals.inductor_setting("triton_kernel_default_layout_constraint")
    strides = []
    for name, value in traced.items():
        if isinstance(value, torch.Tensor):
            steps = () if constraint == "flexible_layout" else in_eager.get(name, value).stride()
            strides.append((name, steps))
    kernel = with_writes(kernel, node.kwargs, traced)
    return dataclasses.replace(kernel, strides=tuple(strides)), arguments


def _tensor_behind(argument: Any) -> torch.Tensor:
    tensor = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    if not isinstance(tensor, torch.Tensor):
        raise Uncheckable("a Triton kernel gets a descriptor that does not show its tensor")
    return tensor


@functools.cache
def _schema_writing(names: tuple[str, ...]) -> Any:
    formals = ", ".join(f"Tensor(a{index}!) {name}" for index, name in enumerate(names))
    return torch.parse_schema(f"triton::kernel({formals}) -> ()")
