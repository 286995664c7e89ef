"""Kernels on the host for CUDA's fused attention, with the layouts that CUDA's results have.

Like those on a card, they sum in float32 and round the weights to the dtype of the query before
they multiply by them, and the backward pass starts from the saved output and log-sum-exp.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..tensors.eager_internals import named_arguments, operator_named, plain_eager, tree_map_only
from .attention_choice import HALVES

_MOST_SCORES_AT_ONCE = 2**22
_FLASH, _EFFICIENT, _CUDNN = (
    f"_scaled_dot_product_{each}_attention" for each in ("flash", "efficient", "cudnn")
)
# The log-sum-exp of a query that sees no key.
_BLIND = {_FLASH: math.inf, _EFFICIENT: 0.0, _CUDNN: -math.inf}


class _Scores:
    """Those of one call, for a few queries at a time."""

    def __init__(self, backend: str, given: dict[str, Any], seed: int) -> None:
        self._given, self._seed = given, seed
        self._dtype, (_, heads, queries, width) = given["query"].dtype, given["query"].shape
        self.query = given["query"].float()
        self.key, self.value = (
            each.float().repeat_interleave(heads // each.shape[1], 1)
            for each in (given["key"], given["value"])
        )
        self.scale = 1 / math.sqrt(width) if given["scale"] is None else given["scale"]
        self.shape = (*self.query.shape[:3], self.key.shape[2])
        # How many keys beyond its own position a query sees under the causal mask.
        self._lead = self.shape[3] - queries if backend == _FLASH else 0

    def blocks(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor | float]]:
        """Some rows, their scores, and the factors of dropout."""
        batch, heads, queries, keys = self.shape
        step = max(1, _MOST_SCORES_AT_ONCE // max(1, batch * heads * keys))
        generator, kept = torch.Generator().manual_seed(self._seed), 1 - self._given["dropout_p"]
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            scores = (self.query[:, :, rows] @ self.key.mT).mul_(self.scale)
            if (bias := self._given.get("attn_bias")) is not None:
                scores += bias.expand(self.shape)[:, :, rows]
            if self._given["is_causal"]:
                future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(start + self._lead + 1)
                scores.masked_fill_(future, -math.inf)
            if kept == 1:
                yield rows, scores, 1.0
            else:
                draws = torch.rand(scores.shape, generator=generator, dtype=torch.float32)
                yield rows, scores, draws.lt_(kept).div_(kept or 1)

    def rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype).float()


def _forward(backend: str, given: dict[str, Any], results: list[Any]) -> None:
    seed = int(torch.randint(2**62, ())) if given["dropout_p"] else 0
    output, sums = results[:2]
    state = results[2:4] if backend == _EFFICIENT else results[6:8]
    for each in state:
        each.copy_(torch.tensor(seed))
    has_sums = given.get("compute_log_sumexp", True)
    sums.fill_(math.inf if has_sums else math.nan)
    call = _Scores(backend, given, seed)
    for rows, scores, factors in call.blocks():
        top = scores.amax(-1, keepdim=True)
        is_blind = top.isneginf()
        weights = scores.sub_(top.masked_fill_(is_blind, 0)).exp_()
        total = weights.sum(-1, keepdim=True).masked_fill_(is_blind, 1)
        output[:, :, rows] = call.rounded(weights.mul_(factors)) @ call.value / total
        if has_sums:
            logs = (top + total.log()).masked_fill_(is_blind, _BLIND[backend])
            sums.flatten(2)[:, :, rows] = logs.squeeze(-1)


def _backward(backend: str, given: dict[str, Any], results: list[Any]) -> None:
    seed = given["philox_seed"].reshape(-1)[0].item() if given["dropout_p"] else 0
    call = _Scores(backend, given, seed)
    incoming = given["grad_out_" if backend == _EFFICIENT else "grad_out"].float()
    sums = given["logsumexp"].flatten(2).unsqueeze(-1)
    sums = sums.masked_fill(sums.isinf(), 0)
    means = (incoming * given["out"]).sum(-1, keepdim=True)
    of_key, of_value = torch.zeros_like(call.key), torch.zeros_like(call.value)
    wants_bias = len(results) > 3 and results[3] is not None
    of_bias = call.query.new_empty(call.shape) if wants_bias else None
    for rows, scores, factors in call.blocks():
        weights = scores.sub_(sums[:, :, rows]).exp_()
        of_value += call.rounded(weights * factors).mT @ incoming[:, :, rows]
        of_weights = (incoming[:, :, rows] @ call.value.mT).mul_(factors)
        of_scores = call.rounded(of_weights.sub_(means[:, :, rows]).mul_(weights))
        results[0][:, :, rows] = of_scores @ call.key * call.scale
        of_key += of_scores.mT @ call.query[:, :, rows] * call.scale
        if of_bias is not None:
            of_bias[:, :, rows] = of_scores
    for result, by_head in zip(results[1:3], (of_key, of_value), strict=True):
        result.copy_(by_head.unflatten(1, (result.shape[1], -1)).sum(2))
    if of_bias is not None:
        results[3].copy_(of_bias.sum_to_size(results[3].shape))


def _kernel(backend: str, suffix: str, fill: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    operator = operator_named(f"aten.{backend}{suffix}.default")
    given = named_arguments(operator, args, kwargs)
    parts = [given[name] for name in ("query", "key", "value")]
    dtypes = {each.dtype for each in parts}
    if len(dtypes) > 1 or dtypes - {*HALVES, *[torch.float32] * (backend == _EFFICIENT)}:
        raise RuntimeError(f"{backend} is not implemented for {', '.join(map(str, dtypes))}")
    if any(each.stride(-1) != 1 and each.shape[-1] != 1 for each in parts):
        raise RuntimeError(f"{backend} needs a stride of 1 in the last dimension")
    with plain_eager():
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs))
        traced = operator(*args, **kwargs)
        results = list(tree_map_only(torch.Tensor, lambda x: _like(x, "cpu"), traced))
        fill(backend, given, results)
    return tuple(results)


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


HOST_KERNELS = {
    backend + suffix: functools.partial(_kernel, backend, suffix, fill)
    for backend in (_FLASH, _EFFICIENT, _CUDNN)
    for suffix, fill in (("", _forward), ("_backward", _backward))
}
