"""Casts and moves a model where it is, so that a large one is never held twice."""

import torch

from ...core.configuration import AS_GIVEN
from ...core.errors import BadWorkload, describe_error
from ..eager_internals import replace_tensors
from ..precision import ORDINARY_FLOATS
from ..subclasses import is_wrapper
from .copier import Copier, tensors_of
from .data_parallel import replicated_parts


def convert_in_place(
    model: torch.nn.Module,
    dtype: torch.dtype | None,
    device: torch.device | None,
    for_a_while: bool = False,
) -> None:
    """`for_a_while` says that a `SavedState` must be able to undo it."""

    def form(tensor: torch.Tensor) -> tuple[torch.device, torch.dtype]:
        wanted = dtype if tensor.dtype in ORDINARY_FLOATS else None
        return device or tensor.device, wanted or tensor.dtype

    def pending() -> list[torch.Tensor]:
        return [t for t in tensors_of(model) if form(t) != (t.device, t.dtype)]

    if for_a_while and any(map(is_wrapper, pending())):
        raise BadWorkload(
            "the model cannot be copied, and converting its tensor subclasses cannot be undone, "
            f"so it runs only where it is, with the dtype {AS_GIVEN}"
        )
    if for_a_while and replicated_parts(model) and pending():
        raise BadWorkload(
            "the model cannot be copied, and DistributedDataParallel would stop averaging the "
            "gradients of converted weights, so it runs only where it is, with the dtype "
            f"{AS_GIVEN}"
        )
    try:
        if device is not None and any(tensor.device != device for tensor in pending()):
            model.to(device)
        if any(map(is_wrapper, pending())):
            replace_tensors(model, lambda t: t.to(*form(t)) if is_wrapper(t) else t)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        wanted = " on ".join(str(part) for part in (dtype, device) if part)
        raise BadWorkload(
            f"the model cannot be converted to {wanted} ({describe_error(error)}). Build it so, "
            f"and check it with the dtype {AS_GIVEN}"
        ) from error
    for tensor in pending():
        if tensor.is_neg() or tensor.is_conj():  # `to` would apply the sign that it has put off.
            tensor.data = Copier(dtype, device).copy(tensor.data)
        elif not is_wrapper(tensor):
            tensor.data = tensor.data.to(*form(tensor))
