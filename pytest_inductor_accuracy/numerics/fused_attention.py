"""Plain versions of the fused attention of GPUs, which torch has only in narrow dtypes.

In float64 they are exact. In a narrower dtype they lose what a fused kernel loses, so that they
can serve as a sample of its noise. A NaN in a log-sum-exp stands for any value.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..tensors.eager_internals import named_arguments, operator_named, tree_map_only

# Keywords that no operator has: which weights dropout keeps, and the number to return as the seed.
KEPT, SEED = "kept weights", "seed to return"
# The queries are taken in groups that have about this many scores.
_MOST_SCORES = 1 << 22
# A fused kernel turns its scores to base 2 in float32. Below this, they then overflow.
_LEAST_SCORE = torch.finfo(torch.float32).min * math.log(2)

Named = Mapping[str, Any]


@dataclass(frozen=True)
class PlainAttention:
    """Takes the arguments of one operator, forward or backward, and gives its results."""

    operator: str

    @property
    def is_backward(self) -> bool:
        return "_backward" in self.operator

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        operator = operator_named(self.operator)
        named = named_arguments(operator, args, kwargs)
        if named["dropout_p"] and named.get(KEPT) is None:
            raise NotImplementedError("attention with dropout needs to be told what is dropped")
        keywords = {name: value for name, value in kwargs.items() if name.isidentifier()}
        args, keywords = tree_map_only(torch.Tensor, without_data, (args, keywords))
        results = _allocated(operator(*args, **keywords), named["query"], named.get(SEED, 0))
        if self.is_backward:
            self._backward(named, *results)
        else:
            self._forward(named, *results[:2])
        return results

    @property
    def _has_known_sums(self) -> bool:
        """A vendor's kernel may keep what it likes in the log-sum-exp."""
        return "overrideable" not in self.operator

    def _forward(self, named: Named, output: torch.Tensor, sums: torch.Tensor) -> None:
        dtype, value = named["query"].dtype, _for_each_head(named, "value")
        has_sums = self._has_known_sums and named.get("compute_log_sumexp", True)
        for rows, scores in self._scores(named):
            if scores.dtype != torch.float64:
                scores = scores.masked_fill(scores < _LEAST_SCORE, -math.inf)
            weights, total = _softmax(scores)
            output[..., rows, :] = _rounded(_dropped(weights, named, rows), dtype) @ value
            if has_sums:
                sums.flatten(2)[..., rows] = total[..., 0]

    def _backward(self, named: Named, *gradients: Any) -> None:
        """It starts from the saved output and log-sum-exp, so that wrong ones show."""
        dtype, scale = named["query"].dtype, _scale(named)
        query, key, value = (_for_each_head(named, name) for name in ("query", "key", "value"))
        incoming = named.get("grad_out", named.get("grad_out_")).to(query.dtype)
        of_key, of_value = torch.zeros_like(key), torch.zeros_like(value)
        of_bias = gradients[3].zero_() if gradients[3:] and gradients[3] is not None else None
        for rows, scores in self._scores(named):
            weights, along = self._weights_again(scores, named, rows), incoming[..., rows, :]
            mean = (along * named["out"][..., rows, :]).sum(-1, keepdim=True)
            of_scores = _rounded(weights * (_dropped(along @ value.mT, named, rows) - mean), dtype)
            gradients[0][..., rows, :] = of_scores @ key * scale
            of_key += of_scores.mT @ query[..., rows, :] * scale
            of_value += _rounded(_dropped(weights, named, rows), dtype).mT @ along
            if of_bias is not None:
                part = _rows_of(of_bias, rows)
                part += of_scores.sum_to_size(part.shape)
        for gradient, of_each_head in zip(gradients[1:3], (of_key, of_value), strict=True):
            groups = _rounded(of_each_head, dtype).unflatten(-3, (gradient.shape[-3], -1))
            gradient.copy_(groups.sum(-3))

    def _weights_again(self, scores: torch.Tensor, named: Named, rows: slice) -> torch.Tensor:
        weights, total = _softmax(scores)
        if not self._has_known_sums:
            return weights
        saved = named["logsumexp"].flatten(2)[..., rows, None]
        if scores.dtype == torch.float64:
            # Beside a mask's fill value, even float64 has no digits left for the sum itself.
            return torch.where((total - saved).isnan(), weights, weights * (total - saved).exp())
        return torch.where(saved.isnan() | scores.isneginf(), weights, (scores - saved).exp())

    def _scores(self, named: Named) -> Iterator[tuple[slice, torch.Tensor]]:
        query, key = _for_each_head(named, "query"), _for_each_head(named, "key")
        *outer, queries, keys = shape_of_scores(named)
        columns = torch.arange(keys, device=query.device)
        # Flash attention aligns its causal mask with the last key, and the others with the first.
        last_seen = torch.arange(queries, device=query.device)[:, None]
        last_seen += (keys - queries) * ("flash" in self.operator)
        count = max(1, _MOST_SCORES // max(1, math.prod(outer) * keys))
        for start in range(0, queries, count):
            rows = slice(start, min(start + count, queries))
            scores = query[..., rows, :] @ key.mT * _scale(named)
            if (bias := named.get("attn_bias")) is not None:
                scores = scores + _rows_of(bias, rows)
            if named["is_causal"]:
                scores = scores.masked_fill(columns > last_seen[rows], -math.inf)
            yield rows, scores


def shape_of_scores(named: Named) -> tuple[int, ...]:
    return (*named["query"].shape[:-1], named["key"].shape[-2])


def _softmax(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With the log-sum-exp. A row without keys gives zeros, and each kernel has its own sum."""
    top = scores.amax(-1, keepdim=True)
    total = scores.logsumexp(-1, keepdim=True).masked_fill(top < _LEAST_SCORE, math.nan)
    return scores.softmax(-1).masked_fill(top.isneginf(), 0), total


def _dropped(weights: torch.Tensor, named: Named, rows: slice) -> torch.Tensor:
    if not named["dropout_p"]:
        return weights
    kept: torch.Tensor = weights * named[KEPT][..., rows, :] / (1 - named["dropout_p"] or 1)
    return kept


def _for_each_head(named: Named, name: str) -> torch.Tensor:
    """In the dtype of the sums. Several heads of the query may share one of the key."""
    tensor: torch.Tensor = named[name].to(torch.promote_types(named[name].dtype, torch.float32))
    sharing = named["query"].shape[-3] // tensor.shape[-3]
    return tensor if sharing == 1 else tensor.repeat_interleave(sharing, -3)


def _scale(named: Named) -> Any:
    return named["query"].shape[-1] ** -0.5 if named["scale"] is None else named["scale"]


def _rows_of(bias: torch.Tensor, rows: slice) -> torch.Tensor:
    return bias if bias.ndim < 2 or bias.shape[-2] == 1 else bias[..., rows, :]


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocated(traced: Any, query: torch.Tensor, seed: int) -> tuple[Any, ...]:
    """In the operator's own layouts. The floats are NaN, and all integers are the seed."""

    def allocate(like: torch.Tensor) -> torch.Tensor:
        is_float = like.is_floating_point()
        dtype = torch.promote_types(like.dtype, query.dtype) if is_float else like.dtype
        fresh = query.new_empty_strided(like.shape, like.stride(), dtype=dtype)
        return fresh.fill_(math.nan if is_float else seed)

    return tuple(tree_map_only(torch.Tensor, allocate, traced))


_KINDS = ("flash_attention", "efficient_attention", "cudnn_attention")
_NAMES = (
    f"aten._scaled_dot_product_{kind}{direction}.default"
    for kind in (*_KINDS, "fused_attention_overrideable")
    for direction in ("", "_backward")
)
DEFINITIONS = {name: PlainAttention(name) for name in _NAMES}


def drops_out(operator: Any, args: Any, kwargs: Named) -> bool:
    """Whether this is a call of fused attention with dropout, forward or backward."""
    is_fused = str(operator) in DEFINITIONS
    return is_fused and bool(named_arguments(operator, args, kwargs)["dropout_p"])
