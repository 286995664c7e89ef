"""Guard zones around the wrapper's buffers, and poison within them. A script carries this file."""

from typing import Any

import torch

from ...tensors.subclasses import has_plain_storage

# Repeated, these two bytes are a NaN in float32, bfloat16 and float16, and otherwise a huge number.
# In the first two the NaN is a signalling one, so that even adding to it changes its bits.
POISON = 0x7FA5
# A guard zone is as large as its buffer, within these limits in bytes. Being a multiple of the
# smaller, it keeps the buffer aligned.
_SMALLEST_GUARD = 4096
_LARGEST_GUARD = 1 << 18
_GUARDS = "accuracy_guards"


def guarded(buffer: torch.Tensor) -> torch.Tensor:
    """A poisoned twin of a fresh buffer. Its storage has the same size, between two guard zones."""
    size = buffer.untyped_storage().nbytes()
    if not size:
        return buffer
    guard = min(_LARGEST_GUARD, -(-size // _SMALLEST_GUARD) * _SMALLEST_GUARD)
    words = torch.full((guard + (size + 1) // 2,), POISON, dtype=torch.int16, device=buffer.device)
    storage = words.untyped_storage()[guard : guard + size]
    setattr(storage, _GUARDS, (words[: guard // 2], words[(guard + size) // 2 :], size % 2))
    return buffer.new_empty(0).set_(storage, 0, buffer.shape, buffer.stride())


def is_guarded(value: Any) -> bool:
    return _guards_of(value) is not None


def write_past_the_end(buffer: torch.Tensor) -> None:
    """Do to a guarded buffer what a faulty kernel would: change the byte after its last one."""
    guards = _guards_of(buffer)
    assert guards is not None
    whole = buffer.new_empty(0, dtype=torch.uint8).set_(guards[0].untyped_storage())
    whole[buffer.data_ptr() + buffer.nbytes - whole.data_ptr()] = 0


def trespass(value: Any) -> str | None:
    """Where the guard zones of this buffer have been written to, if they have."""
    guards = _guards_of(value)
    if guards is None:
        return None
    head, tail, odd = guards
    # After an odd number of bytes, the buffer's last byte shares a word with the guard zone.
    spoilt_tail = (tail[odd:] != POISON).nonzero() + odd
    if len(spoilt_tail) or (odd and int(tail[0]) >> 8 != POISON >> 8):
        reach = 2 * (int(spoilt_tail[-1]) + 1) - odd if len(spoilt_tail) else 1
        return f"up to {reach} bytes past the end"
    if len(spoilt_head := (head != POISON).nonzero()):
        return f"up to {2 * (len(head) - int(spoilt_head[0]))} bytes before the start"
    return None


def release(leaving: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    """Move what leaves the wrapper to ordinary storage, since a guarded one cannot be resized.

    The `others` that share a storage move with it, so that it is freed at once.
    """
    sharers: dict[int, list[torch.Tensor]] = {}
    for tensor in filter(_guards_of, leaving):
        sharers.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for tensor in filter(_guards_of, others):
        sharers.get(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for tensors in sharers.values():
        whole = tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
        plain = whole.clone().untyped_storage()
        for tensor in tensors:
            tensor.set_(plain, tensor.storage_offset(), tensor.shape, tensor.stride())


def holds_poison(tensor: torch.Tensor) -> int:
    """How many elements no kernel has written."""
    if tensor.element_size() not in (2, 4, 8) or not tensor.numel():
        return 0
    words = tensor.contiguous().view(-1).view(torch.int16).view(tensor.numel(), -1)
    return int((words == POISON).all(dim=1).sum())


def address_of(value: Any) -> int:
    """The same for all tensors that share a storage."""
    plain = isinstance(value, torch.Tensor) and has_plain_storage(value)
    return value.untyped_storage().data_ptr() if plain else id(value)


def _guards_of(value: Any) -> tuple[torch.Tensor, torch.Tensor, int] | None:
    if not isinstance(value, torch.Tensor) or not has_plain_storage(value):
        return None
    return getattr(value.untyped_storage(), _GUARDS, None)
