"""Faults in Inductor's real output: in what a kernel leaves behind, or in the final graph.

This knows nothing of how the check matches buffers. It reads the generated wrappers as text, so it
chooses among all kernel calls, and among all results that something uses later.
"""

import ast
import contextlib
import functools
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering

OFF = "a kernel off by 2%"
WRONG_ELEMENT = "one wrong element"
WRONG_TAIL = "a wrong tail"
BACKWARD = "a fault in a backward kernel"
REWRITE = "a rewrite off by 2%"

_ERROR = 1.02
_TAIL = 3
# Backward kernels get these in turn.
_DAMAGES = (OFF, WRONG_ELEMENT, WRONG_TAIL)
# No kernel of a real model computes with this number, so it shows which one has the fault.
_REWRITE_ERROR = 1.0200042
_REWRITTEN = ("mm", "addmm", "bmm", "convolution", "add", "mul", "div", "sub", "erf", "tanh")
_PASS_ON = ("view", "reshape", "permute", "clone", "convert_element_type")
_KERNEL_DEFINITION = re.compile(r"\n(?=\w+ = async_compile)")
_RENAMING = re.compile(r"(\w+) = (?:reinterpret_tensor\()?(buf\d+)(?:,|$)")
_EXTERNAL = re.compile(r"extern_kernels\.\w+|torch\.ops\.[\w.]+|aten\.[\w.]+")


@dataclass(frozen=True)
class Site:
    """One kernel call of a wrapper, and Python for each of its results that is used later."""

    file: str
    line: int
    kernel: str
    results: tuple[str, ...]
    backward: bool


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
            self.sites += _sites(module.__file__, self.sources[-1], graph.is_backward)
            self._intercept(module)
            return module

        with mock.patch.object(GraphLowering, "compile_to_module", compile_to_module):
            yield

    def _intercept(self, module: ModuleType) -> None:
        kernels = {site.kernel for site in self.sites if site.file == module.__file__}
        for name in {kernel.partition(".")[0] for kernel in kernels}:
            setattr(module, name, _Proxy(getattr(module, name), self._after_call))

    def _after_call(self, frame: FrameType, returned: Any) -> None:
        damage, place = self.damage, (frame.f_code.co_filename, frame.f_lineno)
        if damage and place == (damage.site.file, damage.site.line):
            scope = {**frame.f_locals, "returned": returned}
            results = [eval(result, {}, scope) for result in damage.site.results]
            floats = [each for each in results if each.is_floating_point()]
            result = random.Random(damage.seed).choice(floats or results)
            before = result.clone()
            _spoil(result, damage.kind)
            damage.done |= not result.equal(before)


class _Proxy:
    """Stands for a kernel, or for a namespace such as `torch` on the way to one."""

    def __init__(self, target: Any, after: Callable[[FrameType, Any], None]) -> None:
        self._target, self._after = target, after

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        leads_on = callable(value) or isinstance(value, ModuleType)
        return _Proxy(value, self._after) if leads_on else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        returned = self._target(*args, **kwargs)
        self._after(sys._getframe(1), returned)
        return returned


def damages(sites: list[Site], kind: str, seed: str) -> Iterator[Damage]:
    """One for each call of the forward or the backward graphs, in random order."""
    chance = random.Random(seed)
    fitting = [site for site in sites if site.backward == (kind == BACKWARD)]
    for number, site in enumerate(chance.sample(fitting, len(fitting))):
        damage = _DAMAGES[number % len(_DAMAGES)] if kind == BACKWARD else kind
        yield Damage(site, damage, chance.getrandbits(32))


def rewriting(seed: str) -> contextlib.AbstractContextManager[Any]:
    """Scales one node of the first final graph, in a pass after all of Inductor's own."""
    done: list[bool] = []

    def scale_one_node(graph: torch.fx.Graph) -> None:
        nodes = [node for node in graph.nodes if _can_be_scaled(node)]
        if nodes and not done:
            done.append(True)
            node = random.Random(seed).choice(nodes)
            with graph.inserting_after(node):
                scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, _REWRITE_ERROR))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled, lambda user: user is not scaled)

    return config.patch(post_grad_custom_post_pass=scale_one_node)  # type: ignore[no-any-return]


def rewritten_kernels(sources: list[str]) -> set[str]:
    """The names of the kernels that do the scaling which `rewriting` added."""
    pieces = (piece for source in sources for piece in _KERNEL_DEFINITION.split(source))
    return {piece.partition(" ")[0] for piece in pieces if str(_REWRITE_ERROR) in piece}


def _can_be_scaled(node: torch.fx.Node) -> bool:
    value = node.meta.get("val")
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return False
    # Scaling what feeds only a normalisation changes nothing, and so would be no fault.
    users = set(_real_users(node))
    return _operator(node) in _REWRITTEN and not ("var_mean" in users and "add" not in users)


def _real_users(node: torch.fx.Node) -> Iterator[str | None]:
    for user in node.users:
        yield from _real_users(user) if _operator(user) in _PASS_ON else [_operator(user)]


def _operator(node: torch.fx.Node) -> str | None:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", None)


def _spoil(result: torch.Tensor, kind: str) -> None:
    result = torch.atleast_1d(result)
    if kind == WRONG_TAIL:
        result[(-1,) * (result.ndim - 1)][-_TAIL:] = 0
    elif kind == OFF:
        result.copy_(result * _ERROR if result.dtype != torch.bool else result)
    elif result.is_floating_point():
        ordinary = result[result.abs() < 1e4].float()  # Not a mask's fill.
        result[tuple(size // 2 for size in result.shape)] += 4 * ordinary.square().mean().sqrt()
    else:
        middle = tuple(size // 2 for size in result.shape)
        result[middle] = result[middle] == 0


def _sites(file: str, source: str, backward: bool) -> Iterator[Site]:
    tree = ast.parse(source)
    call = next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == "call")
    texts = [ast.unparse(statement) for statement in call.body]
    in_place = _updated_in_place(source, texts)
    for index, statement in enumerate(call.body):
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.Call):
            continue
        kernel = ast.unparse(value.func)
        is_used = functools.partial(
            _is_used, later=texts[index + 1 :], earlier=texts[:index], in_place=in_place
        )
        if kernel.startswith("cpp_"):
            signature = re.search(rf"^{kernel} = async_compile\.\w+\((\[.*?\])", source, re.M)
            types = ast.literal_eval(signature[1]) if signature else []
            arguments = zip(map(ast.unparse, value.args), types, strict=True)
            results = [a for a, kind in arguments if "const" not in kind and is_used(a)]
        elif not _EXTERNAL.fullmatch(kernel):
            continue
        elif isinstance(statement, ast.Assign):
            whole = ast.unparse(statement.targets[0])
            members = re.findall(rf"^(\w+) = {whole}(\[\d+\])$", "\n".join(texts), re.M)
            results = [
                f"returned{pick}" for name, pick in members or [(whole, "")] if is_used(name)
            ]
        else:
            outs = [each.value for each in value.keywords if each.arg == "out"]
            results = [ast.unparse((outs or value.args)[0])]
        if results:
            yield Site(file, statement.lineno, kernel, tuple(dict.fromkeys(results)), backward)


def _is_used(name: str, later: list[str], earlier: list[str], in_place: set[str]) -> bool:
    """Whether it is an input, a slice of a concatenation, or is read by a later statement."""
    made = next((text for text in earlier if text.startswith(f"{name} = ")), "")
    whole = _RENAMING.match(made)
    if not name.startswith("buf") or (whole and f"del {whole[2]}" not in earlier):
        return True
    for text in filter(re.compile(rf"\b{name}\b").search, later):
        renamed = _RENAMING.match(text)
        if renamed[1] in in_place if renamed else not text.startswith(("del ", "assert_")):
            return True
    return False


def _updated_in_place(source: str, texts: list[str]) -> set[str]:
    """The buffers that a C++ kernel updates when it first gets them. It takes those first."""
    counts = {
        piece.partition(" ")[0]: len(set(re.findall(r"in_out_ptr\d+", piece)))
        for piece in _KERNEL_DEFINITION.split(source)
    }
    calls = (text.removesuffix(")").partition("(") for text in texts)
    return {name for kernel, _, args in calls for name in args.split(", ")[: counts.get(kernel, 0)]}
