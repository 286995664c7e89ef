"""Shows each call of torch.distributed before it is made, whether Python or C++ makes it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from ..core.boundary import hands_over
from ..tensors.eager_internals import named_arguments, operator_named, schema, tensor_arguments
from .patching import private

_C10D = "torch.distributed.distributed_c10d"
# It comes after tracing and every dispatch mode, so it sees only the calls that really communicate.
_KEY = "BackendSelect"
# By operator, the argument that names the other rank.
_POINT_TO_POINT = {"send": "dst", "recv_": "src", "recv_any_source_": ""}
# The arguments whose dtype and size must be the same on all ranks. Otherwise gloo aborts.
_ALIKE = ("tensors", "inputs", "input_tensor")


@dataclass(frozen=True)
class Communication:
    # All of its ranks must give the same text.
    description: str
    ranks: tuple[int, ...]
    # Otherwise it is a send or a receive, which the other rank may match much later.
    is_collective: bool


# Returns once the call may be made, or gives the error that the call is to raise instead.
Admit = Callable[[Communication], Exception | None]


def world_of_several() -> Any:
    """The default process group, if other processes stand behind it. Otherwise None."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    has_others = distributed.get_world_size() > 1 and distributed.get_backend() != "fake"
    return distributed.group.WORLD if has_others else None


def store_of_world() -> Any:
    return private(_C10D, "_get_default_store")()


def timeout_of(group: Any) -> float:
    """The seconds for which its collectives wait."""
    try:
        timeout = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # A backend need not have options.
        timeout = store_of_world().timeout
    return float(timeout.total_seconds())


@contextlib.contextmanager
def communicating_through(admit: Admit) -> Iterator[None]:
    """For this thread and for backward passes. Other threads are no part of the model."""
    thread = threading.get_ident()
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    @hands_over
    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_models = threading.get_ident() == thread or torch._C._current_graph_task_id() != -1
        call = _communication(operator, args, kwargs) if is_models else None
        if call and (error := admit(call)):
            raise error
        return operator.redispatch(keys & below, *args, **kwargs)

    untraced = torch.compiler.disable(kernel)
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for operator in _operators():
            library.impl(operator, functools.partial(untraced, operator), _KEY, with_keyset=True)
        yield


def _operators() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "." not in name:
            operator = operator_named(f"{name.replace('::', '.')}.default")
            if any(each.name == "process_group" for each in schema(operator).arguments):
                yield operator


def _communication(operator: Any, args: Any, kwargs: dict[str, Any]) -> Communication | None:
    if any(tensor.is_meta for tensor in tensor_arguments(args, kwargs)):
        return None
    name, given = operator.overloadpacket.__name__, named_arguments(operator, args, kwargs)
    group = distributed.ProcessGroup.unbox(given["process_group"])
    # Only torch.distributed knows a group's ranks, and only if it made the group.
    if group not in private(_C10D, "_world").pg_group_ranks or group.name() == "fake":
        return None
    ranks = tuple(distributed.get_process_group_ranks(group))
    if name in _POINT_TO_POINT:
        peer = given.get(_POINT_TO_POINT[name])
        return Communication(name, ranks if peer is None else (ranks[peer],), is_collective=False)
    alike = tensor_arguments([given.get(argument) for argument in _ALIKE], {})
    sizes = " and".join(f" {tensor.numel()} of {tensor.dtype}" for tensor in alike)
    description = f"{name.strip('_')}{' with' * bool(sizes)}{sizes} over ranks {list(ranks)}"
    return Communication(description, ranks, is_collective=True)
