"""The private names of eager torch that this package uses. Those of the compiler are elsewhere."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from operator import or_
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.plumbing.quiet import unheard

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

without_autocast: Callable[[], Any] = torch._C._DisableAutocast


class Onlooker(TorchDispatchMode):
    """A mode that only looks on. Under it Dynamo still traces a scan's body, as in plain eager."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """For our own work in the midst of the model's: no autocast, gradients or dispatch modes."""
    with _disable_current_modes(), without_autocast(), torch.no_grad():
        yield


@contextlib.contextmanager
def apart_from_the_job() -> Iterator[None]:
    """For our own work amid someone's job. None of its modes sees that, or changes it."""
    with contextlib.ExitStack() as undo:
        enter = undo.enter_context
        enter(_disable_current_modes())
        for _ in range(torch._C._len_torch_function_stack()):
            enter(torch.overrides._pop_mode_temporarily())
        enter(without_autocast())
        enter(unheard())
        yield


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Keeps a backward pass of ours in this thread, and out of the job's checkpoints and checks."""
    with contextlib.ExitStack() as undo:
        enter = undo.enter_context
        enter(torch.inference_mode(False))
        enter(torch.autograd.set_multithreading_enabled(False))
        if torch.is_anomaly_enabled():
            enter(torch.autograd.set_detect_anomaly(False))
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            enter(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept))
        yield


def is_unstored_zero(tensor: torch.Tensor) -> bool:
    """Autograd makes these for gradients that are always zero. Reading their memory would crash."""
    return tensor._is_zerotensor()


def is_faking() -> bool:
    """Whether operators only work out the shapes of their results."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def has_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(action: Callable[[], None]) -> None:
    """Call this during one."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def tensor_arguments(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that torch dispatches on. Unlike `tensors_in`, it looks into no other object."""
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]


def call_with_modes_inside(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Goes straight to the kernel, so that modes see the calls that it makes, and not this one."""
    keys = functools.reduce(or_, map(torch._C._dispatch_keys, tensor_arguments(args, kwargs)))
    # No tensor has this key. The ranks of a check meet there, before a collective.
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.BackendSelect):
        keys = keys.add(torch._C.DispatchKey.BackendSelect)
    below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return operator.redispatch(keys & below_modes, *args, **kwargs)


def set_lazy_signs(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    """Set the flags with which torch puts off a conjugation or a negation. No memory changes."""
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)
    return tensor


def in_transform() -> bool:
    """Whether vmap, grad or the like is under way. Its tensors are valid only until it ends."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def schema(operator: Any) -> Any:
    return operator._schema


@functools.cache
def operator_named(name: str) -> Any:
    """From a name such as "aten.add.Tensor"."""
    return functools.reduce(getattr, name.split("."), torch.ops)


def overload_for(packet: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """The one that a call of the operator as a whole comes to."""
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def named_arguments(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by the names in the operator's schema, with its defaults."""
    formals = schema(operator).arguments
    defaults = {each.name: each.default_value for each in formals if each.has_default_value()}
    return defaults | dict(zip((each.name for each in formals), args, strict=False)) | dict(kwargs)


def written_arguments(operator: Any) -> list[str]:
    formals = schema(operator).arguments
    return [each.name for each in formals if each.alias_info and each.alias_info.is_write]


def traced_result(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """What it would return, in tensors without data. Its kernel is not called."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with plain_eager(), FakeTensorMode() as mode:
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, dict(kwargs)))
        return operator(*args, **kwargs)


def fake_on(device: torch.device, fake: Any, dtype: torch.dtype) -> Any:
    """A fake tensor of the same shape as this one."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    with in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, torch.ops.aten.detach(fake).to(dtype), device)


def operators_with_kernel(key: str) -> list[str]:
    """ATen's operators that have one for this dispatch key, by names such as "sum.dim_IntList"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


@contextlib.contextmanager
def replaced_kernels(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Give ATen's operators other kernels for one dispatch key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
            for name, kernel in kernels.items():
                library.impl(name, kernel, key, allow_override=True)
        yield


def indexing_under_vmap() -> Any:
    """Inside this, `table[index]` works for an index that vmap has made a scalar."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def replace_tensors(model: torch.nn.Module, new: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Uses the mechanism of `model.to`, which can exchange tensor subclasses and informs FSDP."""
    model._apply(new)


def vendors_device() -> str:
    """The name under which a PrivateUse1 backend is registered, or would be."""
    return torch._C._get_privateuse1_backend_name()


def backend_flags_unfrozen() -> contextlib.AbstractContextManager[None]:
    """Importing torch's own test utilities forbids plain assignment to torch.backends' flags."""
    return torch.backends.__allow_nonbracketed_mutation()


def compile_contexts(model: torch.nn.Module) -> list[Any]:
    """The objects that hold the arguments of torch.compile. A copy of the model must share them."""
    return [vars(part)["dynamo_ctx"] for part in model.modules() if "dynamo_ctx" in vars(part)]


def keep_compiled_call(module: torch.nn.Module, copied: torch.nn.Module) -> None:
    """deepcopy drops what `module.compile()` made. It still has to be pointed at the copy."""
    if compiled := vars(module).get("_compiled_call_impl"):
        vars(copied)["_compiled_call_impl"] = compiled
