"""Moves each graph that Dynamo has captured on the CPU to the GPU, while Inductor compiles it.

A graph is traced with fake tensors, which have no data. Each one that is made meanwhile tells
Python that it is on the GPU, so decompositions, passes and lowerings take CUDA's paths. It goes on
telling C++ that it is on the CPU, since autograd's engine would ask a driver about any GPU.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx

from ..compiler.card_patches import CardPatch
from ..compiler.patching import Hook, Original, private
from ..core.errors import CannotEmulate, causes_of, describe_error
from ..tensors.eager_internals import plain_eager, tree_leaves
from .card import CARD

_HOST = torch.device("cpu")
_DEVICE = torch.ops.prim.device.default
# What torch says if two of its parts disagree on where a tensor is.
_CONFUSION = re.compile(r"(?=.*\bcuda:0\b).*\bcpu\b")


class _Progress(threading.local):
    is_compiling = False


class _Constant(torch.Tensor):
    """Data on the host, which tells Python that it is on the GPU."""

    __torch_function__ = private("torch._C", "_disabled_torch_function_impl")
    device = property(lambda self: CARD)


_progress = _Progress()


@contextlib.contextmanager
def graphs_on_the_card() -> Iterator[None]:
    fake = private(CardPatch.FAKE_LABEL.owner)
    set_attribute, answers = CardPatch.FAKE_LABEL.original(), CardPatch.FAKE_ANSWERS.original()
    ask_device = answers[_DEVICE]

    def set_label(tensor: Any, name: str, value: Any) -> None:
        moves = name == "fake_device" and _progress.is_compiling and value.type == _HOST.type
        set_attribute(tensor, name, CARD if moves else value)

    hooks: dict[CardPatch, Hook] = {
        CardPatch.COMPILE: _compile,
        CardPatch.COMPILE_BACKWARD: _compile,
        CardPatch.FAKE_DISPATCH: lambda original: _as_cpp_sees_it(original()),
        CardPatch.NODE_ARGUMENT: _node_argument,
        CardPatch.GET_CONSTANT: _get_constant,
        CardPatch.KEEP_CONSTANT: _keep_constant,
        CardPatch.MOVE_CONSTANT: lambda original, graph, name: name,
        CardPatch.ARE_ON_CPU: lambda original: False,
    }
    with contextlib.ExitStack() as patches:
        enter = patches.enter_context
        for patch, hook in hooks.items():
            enter(patch.hooked_by(hook))
        enter(CardPatch.FAKE_LABEL.replaced_by(set_label))
        enter(mock.patch.dict(answers, {_DEVICE: lambda args: _as_cpp_sees_it(ask_device(args))}))
        # Tensor's own properties would ask C++.
        enter(mock.patch.object(fake, "is_cpu", property(lambda t: t.device.type == _HOST.type)))
        enter(mock.patch.object(fake, "is_cuda", property(lambda t: t.device.type == CARD.type)))
        yield


def _compile(original: Original, module: fx.GraphModule) -> Any:
    _keep_flex_attentions_sums(module)
    try:
        with _compiling():
            return original()
    except Exception as error:
        first_lines = (str(cause).partition("\n")[0] for cause in causes_of(error))
        if any(map(_CONFUSION.match, first_lines)):
            why = describe_error(error)
            raise CannotEmulate(f"a graph cannot be moved to the GPU: {why}") from error
        raise


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    make_subclass = CardPatch.FAKE_KEYS.original()

    def with_the_hosts_keys(*args: Any, **kwargs: Any) -> Any:
        return make_subclass(*args, **{key: _as_cpp_sees_it(kwargs[key]) for key in kwargs})

    with (
        mock.patch.object(_progress, "is_compiling", True),
        CardPatch.FAKE_KEYS.replaced_by(staticmethod(with_the_hosts_keys)),
        # This cache would give Dynamo's next factory call a result on the GPU.
        CardPatch.FAKE_CACHE.replaced_by({}),
    ):
        yield


def _as_cpp_sees_it(answer: Any) -> Any:
    is_card = isinstance(answer, torch.device) and answer.type == CARD.type
    return _HOST if is_card and _progress.is_compiling else answer


def _node_argument(original: Original, tracer: Any, value: Any) -> Any:
    is_host = isinstance(value, torch.device) and value.type == _HOST.type
    return CARD if is_host and _progress.is_compiling else original()


def _get_constant(original: Original) -> Any:
    value = original()
    with plain_eager():
        return value.as_subclass(_Constant) if _is_plain(value) else value


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _keep_constant(original: Original, graph: Any, name: str, data: torch.Tensor) -> Any:
    if isinstance(data, _Constant):
        with plain_eager():
            original.replace(2, data.as_subclass(torch.Tensor))
    return original()


def _keep_flex_attentions_sums(module: fx.GraphModule) -> None:
    """On the CPU, torch tells the operator to drop what only its backward pass needs."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    flex = torch.ops.higher_order.flex_attention
    for node in (n for graph in graphs for n in graph.find_nodes(op="call_function", target=flex)):
        if any(each.requires_grad for each in tree_leaves(node.meta.get("example_value", ()))):
            place = next(at for at, each in enumerate(node.args) if isinstance(each, dict))
            node.update_arg(place, {**node.args[place], "OUTPUT_LOGSUMEXP": True})
            node.graph.owning_module.recompile()
