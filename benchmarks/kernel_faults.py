"""Faults in Inductor's real output: in a kernel's results, a call's arguments or the final graph.

This knows nothing of how the check matches buffers. It reads the generated wrappers as text, so it
chooses among all kernel calls, and among all results that something uses later.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config, ir
from torch._inductor.graph import GraphLowering

from benchmarks.kernel_sites import KERNEL_DEFINITION, Site, find_sites, is_custom_operator
from benchmarks.scaling import scalable_nodes

OFF = "a kernel off by 2%"
WRONG_ELEMENT = "one wrong element"
WRONG_TAIL = "a wrong tail"
BACKWARD = "a fault in a backward kernel"
REWRITE = "a rewrite off by 2%"
WRONG_ARGUMENT = "a wrong argument of a custom operator"

_ERROR = 1.02
_TAIL = 3
# Backward kernels get these in turn.
_DAMAGES = (OFF, WRONG_ELEMENT, WRONG_TAIL)
# No kernel of a real model computes with this number, so it shows which one has the fault.
_REWRITE_ERROR = 1.0200042
# A quarter of the range of a byte. Bytes that reach it are taken for quantised values.
_HIGH_BIT = 64


@dataclass
class Damage:
    site: Site
    kind: str
    seed: int
    # Whether it has changed any element. Scaling zeros, for one, is no fault.
    done: bool = False


class Wrappers:
    """Collects the wrappers that Inductor generates, and damages the results of their kernels."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.sources: list[str] = []
        self.damage: Damage | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        original = GraphLowering.compile_to_module

        def compile_to_module(graph: GraphLowering) -> Any:
            module: Any = original(graph)
            self.sources.append(Path(module.__file__).read_text(encoding="utf-8"))
            self.sites += find_sites(module.__file__, self.sources[-1], graph.is_backward)
            self._intercept(module)
            return module

        try:
            with mock.patch.object(GraphLowering, "compile_to_module", compile_to_module):
                yield
        finally:
            self.damage = None  # A later compilation may be given the same modules.

    def _intercept(self, module: ModuleType) -> None:
        kernels = {site.called for site in self.sites if site.file == module.__file__}
        for name in {kernel.partition(".")[0] for kernel in kernels}:
            target = _unwrapped(getattr(module, name))
            setattr(module, name, _Proxy(target, name, kernels, self._after_call))

    def _after_call(self, frame: FrameType, returned: Any) -> None:
        damage, place = self.damage, (frame.f_code.co_filename, frame.f_lineno)
        if not damage or place != (damage.site.file, damage.site.line):
            return
        scope = {**frame.f_locals, "returned": returned}
        results = [eval(result, dict(frame.f_globals), scope) for result in damage.site.results]
        tensors = [each._values() if each.is_sparse else each for each in results]
        floats = [each for each in tensors if each.is_floating_point()]
        result = random.Random(damage.seed).choice(floats or tensors)
        # A loop whose counter or condition is wrong in every round might never end.
        if damage.done and not floats and result.numel() == 1:
            return
        damage.done |= _spoil(result, damage.kind)


class _Proxy:
    """Stands for a kernel, or for a namespace such as `torch` on the way to one."""

    def __init__(
        self, target: Any, path: str, kernels: set[str], after: Callable[[FrameType, Any], None]
    ) -> None:
        self._target, self._path, self._kernels, self._after = target, path, kernels, after

    def __getattr__(self, name: str) -> Any:
        value, path = getattr(self._target, name), f"{self._path}.{name}"
        leads_on = any(f"{kernel}.".startswith(f"{path}.") for kernel in self._kernels)
        return _Proxy(value, path, self._kernels, self._after) if leads_on else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        returned = self._target(*map(_unwrapped, args), **kwargs)
        self._after(sys._getframe(1), returned)
        return returned


def _unwrapped(value: Any) -> Any:
    return value._target if isinstance(value, _Proxy) else value


def damages(sites: list[Site], kind: str, seed: str) -> Iterator[Damage]:
    """One for each call of the forward or the backward graphs, in random order."""
    chance = random.Random(seed)
    fitting = [site for site in sites if site.backward == (kind == BACKWARD)]
    for number, site in enumerate(chance.sample(fitting, len(fitting))):
        damage = _DAMAGES[number % len(_DAMAGES)] if kind == BACKWARD else kind
        yield Damage(site, damage, chance.getrandbits(32))


@contextlib.contextmanager
def rewriting(seed: str, attempt: int = 0) -> Iterator[None]:
    """Scales one node of the first final graph or of a subgraph of it, after Inductor's passes.

    A branch may never run, so each further attempt goes to another of those graphs.
    """
    original = compile_fx._recursive_post_grad_passes
    chosen: list[torch.fx.GraphModule] = []
    depth, is_subgraph, is_done = 0, False, False

    def choosing(root: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        nonlocal depth, is_subgraph
        if depth == 0 and not is_done:
            parts = [each for each in root.modules() if isinstance(each, torch.fx.GraphModule)]
            parts = [each for each in parts if scalable_nodes(each.graph, each is not root)]
            random.Random(seed).shuffle(parts)
            chosen[:] = [parts[attempt % len(parts)]] if parts else []
            is_subgraph = root not in chosen
        depth += 1
        try:
            original(root, *args, **kwargs)
        finally:
            depth -= 1

    def scale_one_node(graph: torch.fx.Graph) -> None:
        nonlocal is_done
        if is_done or graph.owning_module not in chosen:
            return
        if nodes := scalable_nodes(graph, is_subgraph):
            is_done = True
            node = random.Random(f"{seed} {attempt}" if attempt else seed).choice(nodes)
            with graph.inserting_after(node):
                scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, _REWRITE_ERROR))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled, lambda user: user is not scaled)

    with (
        mock.patch.object(compile_fx, "_recursive_post_grad_passes", choosing),
        config.patch(post_grad_custom_post_pass=scale_one_node),
    ):
        yield


def rewritten_kernels(sources: list[str]) -> set[str]:
    """The names of the kernels that do the scaling which `rewriting` added."""
    pieces = (piece for source in sources for piece in KERNEL_DEFINITION.split(source))
    return {piece.partition(" ")[0] for piece in pieces if str(_REWRITE_ERROR) in piece}


@contextlib.contextmanager
def miswriting(call: int, argument: int) -> Iterator[set[str]]:
    """Makes Inductor write one argument of one call of a custom operator 2% too large.

    `call` counts those calls in the order of writing. `argument` counts, round and round, the
    floats that the call only reads. The set gains the call's name once it has been miswritten.
    """
    original = ir.FallbackKernel.codegen_args
    calls: list[ir.FallbackKernel] = []
    kernels: set[str] = set()

    def codegen_args(node: ir.FallbackKernel) -> list[str]:
        texts, name = original(node), node.python_kernel_name or ""
        if is_custom_operator(name) and not any(node is each for each in calls):
            calls.append(node)
        if call < len(calls) and calls[call] is node and (places := _floats_only_read(node)):
            place = places[argument % len(places)]
            texts[place] = f"({texts[place]} * {_ERROR})"
            kernels.add(name)
        return texts

    with mock.patch.object(ir.FallbackKernel, "codegen_args", codegen_args):
        yield kernels


def _floats_only_read(node: Any) -> list[int]:
    values, _ = node.unflatten_args(node.inputs, node.constant_args)
    formals = node.op_overload._schema.arguments
    return [
        place
        for place, (value, formal) in enumerate(zip(values, formals, strict=False))
        if isinstance(value, float)
        or (
            isinstance(value, ir.IRNode)
            and value.get_dtype().is_floating_point
            and formal.alias_info is None
        )
    ]


def _spoil(result: torch.Tensor, kind: str) -> bool:
    """Returns whether any element has changed."""
    result = torch.atleast_1d(result)
    if not result.numel():
        return False
    # There is no arithmetic in float8.
    wide = torch.float32 if result.is_floating_point() and result.itemsize == 1 else result.dtype
    before = result.to(wide, copy=True)
    values, middle = before.clone(), tuple(size // 2 for size in result.shape)
    is_quantised = wide in (torch.int8, torch.uint8) and before.int().abs().max() >= _HIGH_BIT
    if kind == WRONG_TAIL:
        values[(-1,) * (values.ndim - 1)][-_TAIL:] = 0
    elif kind == OFF and is_quantised:
        values.copy_((values * _ERROR).round().clamp(torch.iinfo(wide).min, torch.iinfo(wide).max))
    elif kind == OFF:
        values.copy_(values * _ERROR if wide != torch.bool else values)
    elif values.is_floating_point():
        ordinary = values[values.abs() < 1e4].float()  # Not a mask's fill.
        values[middle] += 4 * ordinary.square().mean().sqrt()
    else:
        values[middle] = values[middle] ^ _HIGH_BIT if is_quantised else values[middle] == 0
    after = result.copy_(values).to(wide)
    # What is not written yet may hold NaN.
    return bool(((after != before) & ~(after.isnan() & before.isnan())).any())
