"""Flex attention as a softmax over all scores, with the same `score_mod` and mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...tensors.eager_internals import indexing_under_vmap

# The queries are taken in groups that have about this many scores.
_MOST_SCORES = 1 << 22


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_tensors: Sequence[Any] = (),
    mask_tensors: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """Returns the output, and each row's logsumexp and largest score in base 2."""
    batch, heads, length, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    keys = key.to(wide).mT
    b, h, i, j = (
        torch.arange(n, device=query.device) for n in (batch, heads, length, len(key[0, 0]))
    )
    parts = []
    for rows in i.split(max(1, _MOST_SCORES // (batch * heads * len(j)))):
        scores = query[:, :, rows].to(wide) @ keys * scale
        with indexing_under_vmap():
            scores = _over_scores(score_mod, score_tensors, 1)(scores, b, h, rows, j).to(wide)
            wanted = _over_scores(block_mask[-1], mask_tensors, 0)(b, h, rows, j)
        partial, full = (_listed(block_mask, first, rows, j, heads) for first in (2, 4))
        scores = scores.masked_fill(~(full | (partial & wanted)), -math.inf)
        # A row without any key gives zeros.
        is_empty = scores.isneginf().all(-1, keepdim=True)
        filled = scores.masked_fill(is_empty, 0)
        weights = filled.softmax(-1).masked_fill(is_empty, 0)
        total = filled.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
        output = weights.to(value.dtype) @ value
        parts.append((output, total / math.log(2), scores.amax(-1) / math.log(2)))
    return tuple(torch.cat(each, 2) for each in zip(*parts, strict=True))


def _attention_backward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    logsumexp: torch.Tensor,
    output_grad: torch.Tensor | None,
    logsumexp_grad: torch.Tensor | None,
    score_mod: Callable[..., Any],
    joint_graph: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_tensors: Sequence[Any] = (),
    mask_tensors: Sequence[Any] = (),
) -> tuple[Any, ...]:
    given = [query, key, value, *score_tensors]
    leaves = {
        index: each.detach().requires_grad_()
        for index, each in enumerate(given)
        if torch.is_tensor(each) and each.is_floating_point()
    }
    query, key, value, *captured = (leaves.get(index, each) for index, each in enumerate(given))
    with torch.enable_grad():
        results = _attention(
            query, key, value, score_mod, block_mask, scale, None, captured, mask_tensors
        )
    pairs = zip(results, (output_grad, logsumexp_grad), strict=False)
    roots, directions = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    found = torch.autograd.grad(roots, list(leaves.values()), directions, materialize_grads=True)
    gradients = list(map(dict(zip(leaves, found, strict=True)).get, range(len(given))))
    return (*gradients[:3], tuple(gradients[3:]))


def _over_scores(function: Callable[..., Any], tensors: Sequence[Any], scores: int) -> Any:
    """The function takes `scores` scores, and then one batch, head, query and key."""

    def mapped(*scalars: Any) -> Any:
        result = function(*scalars, *tensors)
        return result[0] if isinstance(result, tuple | list) else result

    for dim in reversed(range(4)):
        indices = (0 if each == dim else None for each in range(4))
        mapped = torch.vmap(mapped, (*(0,) * scores, *indices))
    return mapped


def _listed(
    block_mask: Sequence[Any], first: int, rows: torch.Tensor, columns: torch.Tensor, heads: int
) -> Any:
    """Which scores lie in the blocks that the mask lists, with their count at `first`."""
    counts, indices = block_mask[first : first + 2]
    if counts is None:
        return rows.new_zeros((), dtype=torch.bool)
    height, width = block_mask[-3:-1]
    blocks = int(columns[-1]) // width + 1
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    # What is not listed goes to one more block, behind the last.
    places = indices.long().where(is_listed, blocks).clamp(max=blocks)
    dense = is_listed.new_zeros((*counts.shape, blocks + 1)).scatter_(-1, places, True)
    dense = dense.repeat_interleave(heads // dense.shape[1], 1) if dense.shape[1] > 1 else dense
    return dense[:, :, rows // height][..., columns // width]


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "flex_attention": _attention,
    "flex_attention_backward": _attention_backward,
}
