"""A torch.compile backend that runs the captured graph eagerly, with one fault in one layer."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

BACKEND = f"{__name__}:backend"

LAYER_OFF = "a layer off"
WRONG_ELEMENT = "one wrong element"
WRONG_TAIL = "a wrong tail at the second size"
ZEROED_GRADIENT = "a zeroed gradient"
LOST_UPDATE = "a lost buffer update"

# The position of the weight among each operator's arguments.
_WEIGHTED: dict[Any, int] = {functional.linear: 1, torch.conv2d: 1, torch.addmm: 2}
_VIEWS = ("permute", "transpose", "view", "reshape", "flatten", "contiguous")
_VECTOR_WIDTH = 8


@dataclass(frozen=True)
class Fault:
    kind: str
    layer: str
    # The relative error of LAYER_OFF.
    size: float = 0.0


class Injector:
    """The fault can change between calls, so that one trace of a model serves them all."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.weighted_layers: set[str] = set()
        # A layer that feeds only a LayerNorm can be scaled at will: that would be no fault.
        self.scalable_layers: set[str] = set()
        self.batch_norms: set[str] = set()
        self.first_shape: torch.Size | None = None

    @contextlib.contextmanager
    def injecting(self, fault: Fault) -> Iterator[None]:
        self.fault, self.first_shape = fault, None
        try:
            yield
        finally:
            self.fault = None


injector = Injector()


def backend(graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
    for node in graph.graph.nodes:
        if node.op == "call_function" and (layer := _layer_name(node)):
            if node.target in _WEIGHTED:
                injector.weighted_layers.add(layer)
                if not _is_normalised_at_once(node):
                    injector.scalable_layers.add(layer)
            if node.target is functional.batch_norm and _is_buffer(node.args[1]):
                injector.batch_norms.add(layer)
    return _FaultyInterpreter(graph).run


class _FaultyInterpreter(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        fault = injector.fault
        if fault is None or node.op != "call_function" or _layer_name(node) != fault.layer:
            return super().run_node(node)
        operator: Any = node.target
        given, kwargs = self.fetch_args_kwargs_from_env(node)
        args = list(given)
        if fault.kind == LOST_UPDATE and operator is functional.batch_norm:
            args[1], args[2] = args[1].clone(), args[2].clone()
        if fault.kind == ZEROED_GRADIENT and operator in _WEIGHTED:
            weight = args[_WEIGHTED[operator]]
            args[_WEIGHTED[operator]] = weight.detach() + 0 * weight
        output = operator(*args, **kwargs)
        return _spoil(output, fault) if operator in _WEIGHTED else output


def _spoil(output: torch.Tensor, fault: Fault) -> torch.Tensor:
    if fault.kind == LAYER_OFF:
        return output * (1 + fault.size)
    injector.first_shape = injector.first_shape or output.shape
    if fault.kind == WRONG_ELEMENT:
        middle = tuple(size // 2 for size in output.shape[1:])
        output[(0, *middle)] += 4 * output.detach().square().mean().sqrt()
    if fault.kind == WRONG_TAIL and output.shape != injector.first_shape:
        output[..., -(output.shape[-1] % _VECTOR_WIDTH or 1) :] = 0
    return output


def _layer_name(node: torch.fx.Node) -> str:
    """The module's path within the model, whatever the traced function calls the model."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = re.sub(r"^(getattr\()*L\['\w+'\]", "", stack[-1][0]) if stack else ""
    return ".".join(word for word in re.findall(r"\w+", path) if word != "_modules")


def _is_normalised_at_once(node: torch.fx.Node) -> bool:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    if stack and re.search("LayerNorm|RMSNorm", str(stack[-1][1])):
        return True
    passes_on = node.target in _WEIGHTED or (node.op == "call_method" and node.target in _VIEWS)
    users = [user for user in node.users if user.target not in ("size", getattr)]
    return (
        passes_on
        and bool(users)
        and all(user.target not in _WEIGHTED and _is_normalised_at_once(user) for user in users)
    )


def _is_buffer(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and argument.op == "placeholder"
