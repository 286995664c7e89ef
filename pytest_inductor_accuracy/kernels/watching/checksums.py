"""Tells whether a buffer's content is the same as before."""

import zlib

import numpy as np
import torch

from ...tensors.subclasses import has_plain_storage

# A checksum copies at most about this many elements at a time.
_CHUNK = 1 << 22


def checksum(tensor: torch.Tensor) -> int | None:
    """A digest of its bits and their order. Sums would not do: many changes cancel in them."""
    if not has_plain_storage(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    values = torch.atleast_1d(tensor.detach())
    outermost_first = sorted(range(values.ndim), key=values.stride, reverse=True)
    in_order, digest = values.permute(outermost_first), 0
    if in_order.is_contiguous():
        in_order = in_order.view(-1)
    for part in in_order.split(max(1, _CHUNK * len(in_order) // in_order.numel())):
        flat = part.contiguous().as_strided((part.numel(),), (1,)).cpu()
        # Unlike .numpy(), this leaves the storage resizable, which FSDP needs for its weights.
        digest = zlib.crc32(np.from_dlpack(flat.view(torch.uint8)).data, digest)
    return hash((tensor.shape, *outermost_first, digest))
