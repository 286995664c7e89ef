"""Copies models and inputs to another dtype or device, keeping strides and shared storage."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from pytest_inductor_accuracy.tensors.leaves import attribute_state, children_of, tensors_in
from pytest_inductor_accuracy.tensors.precision import ORDINARY_FLOATS

T = TypeVar("T")


class Copier:
    """Makes deep copies, with floats cast to `dtype` and tensors moved to `device` if given.

    Use one copier for a model and its inputs: tensors that shared memory still share it in the
    copies, as long as the same copier made them.
    """

    def __init__(self, dtype: torch.dtype | None = None, device: torch.device | None = None):
        self._dtype = dtype
        self._device = device
        self._memo: dict[int, Any] = {}
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copy(self, value: T) -> T:
        self._register([tensor for _, tensor in tensors_in(value)])
        return copy.deepcopy(value, self._memo)

    def copy_model(self, model: torch.nn.Module, share_weights: bool = False) -> torch.nn.Module:
        """With `share_weights`, parameters keep their memory and dtype but get their own grad."""
        if share_weights:
            for weight in model.parameters():
                self._memo[id(weight)] = _dress_like(weight, weight.detach())
        self._register([v for _, v in attribute_state(model) if isinstance(v, torch.Tensor)])
        copied = self.copy(model)
        if copied is model:
            raise TypeError("its __deepcopy__ returns the model itself")
        return copied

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
        except (TypeError, RuntimeError):
            return False
        return True

    def _register(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            # A lazy parameter has no data yet, and deepcopy knows how to copy it.
            if id(tensor) not in self._memo and not torch.nn.parameter.is_lazy(tensor):
                self._memo[id(tensor)] = _dress_like(tensor, self._convert(tensor.detach()))

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = tensor.dtype
        if self._dtype is not None and dtype in ORDINARY_FLOATS:
            dtype = self._dtype
        elif self._dtype == torch.float64 and dtype.is_complex:
            dtype = torch.complex128
        device = self._device or tensor.device
        if not has_plain_storage(tensor) or tensor.is_conj() or tensor.is_neg():
            return tensor.to(device=device, dtype=dtype, copy=True)
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), tensor.dtype)
        if key not in self._storages:
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            self._storages[key] = whole.to(device=device, dtype=dtype, copy=True)
        # Use set_() rather than a view, because Dynamo would trace a view through its base tensor.
        return torch.empty(0, dtype=dtype, device=device).set_(
            self._storages[key].untyped_storage(),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )


def share_state(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Whether running one could change the other, through a common module or tensor."""

    def places(model: torch.nn.Module) -> set[int]:
        attributes = [v for _, v in attribute_state(model) if isinstance(v, torch.Tensor)]
        tensors = (*model.parameters(), *model.buffers(), *attributes)
        memory = (
            t.untyped_storage().data_ptr() if has_plain_storage(t) else id(t) for t in tensors
        )
        return {*map(id, model.modules()), *memory}

    return not places(first).isdisjoint(places(second))


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
    )


def _dress_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter if the original is one, and with the original's attributes."""
    if isinstance(original, torch.nn.Parameter):
        dressed: torch.Tensor = torch.nn.Parameter(data, original.requires_grad)
    else:
        dressed = data.requires_grad_(original.requires_grad)
    # Attributes carry the user's own mark_dynamic() calls, and libraries' flags.
    vars(dressed).update({name: copy.copy(value) for name, value in vars(original).items()})
    return dressed
