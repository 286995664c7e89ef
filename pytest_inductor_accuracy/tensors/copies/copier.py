"""Copies models and inputs to another dtype or device, keeping strides and shared storage."""

import contextlib
import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from ..eager_internals import compile_contexts, keep_compiled_call, set_lazy_signs
from ..leaves import attribute_state, children_of, tensors_in
from ..precision import ORDINARY_FLOATS
from ..subclasses import has_plain_storage, is_freed, is_wrapper, plain_parts, rewrapped
from .closures import Rebinder
from .data_parallel import copy_parts_on_subgroups

T = TypeVar("T")


class Copier:
    """Makes deep copies, with floats cast to `dtype` and tensors moved to `device` if given.

    Use one copier for a model and its inputs: tensors that shared memory still share it in the
    copies, as long as the same copier made them.
    """

    def __init__(self, dtype: torch.dtype | None = None, device: torch.device | None = None):
        self.dtype = dtype
        self.device = device
        self._memo: dict[int, Any] = {}
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copy(self, value: T) -> T:
        self._register([tensor for _, tensor in tensors_in(value)])
        return copy.deepcopy(value, self._memo)

    def copy_model(self, model: torch.nn.Module, share_weights: bool = False) -> torch.nn.Module:
        """With `share_weights`, parameters keep their memory and dtype but get their own grad."""
        if share_weights:
            for weight in model.parameters():
                self._memo[id(weight)] = dress_like(weight, weight.detach())
        self._register(tensors_of(model))
        self._memo |= {id(context): context for context in compile_contexts(model)}
        self._register([tensor for _, tensor in tensors_in(model)])
        copy_parts_on_subgroups(model, self._memo)
        copied = copy.deepcopy(model, self._memo)
        if copied is model:
            raise TypeError("its __deepcopy__ returns the model itself")
        for module in model.modules():
            if (twin := self._memo.get(id(module))) is not None:
                keep_compiled_call(module, twin)
        Rebinder(self._memo).rebind_copies()
        return copied

    def rebound(self, function: T) -> T:
        """A function that closes over the copied model where this one closes over the original."""
        return Rebinder(self._memo).rebound(function)  # type: ignore[no-any-return]

    def keep_uncopyable(self, value: Any, _seen: set[int] | None = None) -> None:
        """Make later copies share the parts of `value` that deepcopy refuses, such as a lock.

        A part that holds a tensor is never shared.
        """
        seen = set() if _seen is None else _seen
        if id(value) in seen or isinstance(value, torch.Tensor):
            return
        seen.add(id(value))
        is_module = isinstance(value, torch.nn.Module)
        holds_state = is_module or any(tensors_in(value))
        if holds_state or not self._can_copy(value):
            for _, part in vars(value).items() if is_module else children_of(value) or ():
                self.keep_uncopyable(part, seen)
            if not holds_state and not self._can_copy(value):
                self._memo[id(value)] = value

    def _can_copy(self, value: Any) -> bool:
        try:
            copy.deepcopy(value, dict(self._memo))
        except Exception:
            return False
        return True

    def _register(self, tensors: Sequence[torch.Tensor]) -> None:
        # A lazy parameter has no data yet, and deepcopy knows how to copy it.
        new = {id(t): t for t in tensors if not torch.nn.parameter.is_lazy(t)}
        # Tensors that are views of one base stay so, since the compiler treats those specially.
        relatives = Counter(id(_base_of(tensor)) for tensor in new.values())
        for tensor in new.values():
            base = _base_of(tensor)
            if id(tensor) in self._memo:
                continue
            if base is tensor or relatives[id(base)] == 1:
                self._memo[id(tensor)] = dress_like(tensor, self._convert(tensor))
                continue
            self._register([base])
            view = self._memo[id(base)].as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )
            self._memo[id(tensor)] = dress_like(tensor, view)

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = tensor.dtype
        if self.dtype is not None and dtype in ORDINARY_FLOATS:
            dtype = self.dtype
        elif self.dtype == torch.float64 and dtype.is_complex:
            dtype = torch.complex128
        device = self.device or tensor.device
        if is_wrapper(tensor):
            return _converted_wrapper(tensor, dtype, device)
        if is_freed(tensor):
            raise NotImplementedError("a tensor's memory has been freed")
        tensor = tensor.detach()
        if not has_plain_storage(tensor):
            return _copy_as(tensor, device, dtype)
        if tensor.is_conj() or tensor.is_neg():
            # The memory is copied as it is, since a kernel that ignores the flags reads just that.
            signs = tensor.is_conj(), tensor.is_neg()
            return set_lazy_signs(self._convert(set_lazy_signs(tensor, False, False)), *signs)
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), tensor.dtype)
        if key not in self._storages:
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            self._storages[key] = _copy_as(whole, device, dtype)
        # Use set_() rather than a view, because Dynamo would trace a view through its base tensor.
        return torch.empty(0, dtype=dtype, device=device).set_(
            self._storages[key].untyped_storage(),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )


def tensors_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Its weights, its buffers, and the tensors that its modules keep in attributes."""
    attributes = [value for _, value in attribute_state(model) if isinstance(value, torch.Tensor)]
    return [*model.parameters(), *model.buffers(), *attributes]


def share_state(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Whether running one could change the other, through a common module or tensor."""

    def places(model: torch.nn.Module) -> set[int]:
        tensors = [part for tensor in tensors_of(model) for _, part in plain_parts(tensor)]
        memory = (
            t.untyped_storage().data_ptr() if has_plain_storage(t) else id(t) for t in tensors
        )
        return {*map(id, model.modules()), *memory}

    return not places(first).isdisjoint(places(second))


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or else itself. A view with a gradient counts as none."""
    base = tensor._base
    if base is None or base.requires_grad or tensor.requires_grad or base.dtype != tensor.dtype:
        return tensor
    if not (has_plain_storage(tensor) and has_plain_storage(base)) or tensor.is_conj():
        return tensor
    # An assignment to `.data` parts a view from its base.
    still_shared = base.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    return base if still_shared and not tensor.is_neg() else tensor


def _converted_wrapper(
    wrapper: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    copied = rewrapped(wrapper, Copier().copy)
    if copied.device != device:
        copied = copied.to(device)
    if copied.dtype != dtype:
        # Few wrappers know float64. The reference widens the tensors inside as they are used.
        with contextlib.suppress(Exception) if dtype == torch.float64 else contextlib.nullcontext():
            copied = copied.to(dtype)
    return copied


def dress_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter if the original is one, and with the original's attributes."""
    if issubclass(type(original), torch.nn.Parameter):
        data = data.as_subclass(type(original))
    dressed = data.requires_grad_(original.requires_grad)
    # Attributes carry the user's own mark_dynamic() calls, and libraries' flags. Those that `data`
    # has already are a wrapper's contents, and a capsule is where torch caches a wrapper's sizes.
    for name, value in vars(original).items():
        if name not in vars(dressed) and not name.endswith(("_capsule", "_capsule_len")):
            vars(dressed)[name] = copy.copy(value)
    return dressed


def _copy_as(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if device.type == "cpu" and not tensor.is_cpu:  # The card may lack the dtype.
        return tensor.to(device).to(dtype)
    return tensor.to(device, dtype, copy=True)
