"""The lines of figures that the evidence for a wrong tensor has."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .rule import Deviation, Limit, ratio


def rmse_line(
    error: float, noise: float, shape: tuple[int, ...], dtype: object, multiplier: float, tol: float
) -> str:
    """The upstream harness's line, which people search their logs for."""
    return (
        f"RMSE (res-fp64): {error:.5e}, (ref-fp64): {noise:.5e} and shape={torch.Size(shape)}. "
        f"res.dtype: {dtype}, multiplier: {multiplier:g}, tol: {tol:.3e}"
    )


def float_evidence(
    who: str,
    runs: Sequence[torch.Tensor],
    shape: tuple[int, ...],
    deviation: Deviation,
    limit: Limit,
) -> str:
    rmse = math.nan if deviation.misplaced else deviation.rmse
    line = rmse_line(rmse, limit.noise, shape, runs[0].dtype, limit.multiplier, limit.tolerance)
    if deviation.misplaced:
        return f"{line}\nfirst: {describe_element(who, runs, shape, deviation.misplaced_index)}"
    return f"{line}\nworst: {describe_element(who, runs, shape, deviation.worst_index)}"


def off_by(rmse: float, limit: Limit, scale: float, scale_name: str = "RMS") -> str:
    size = f"{rmse / scale:.3g} of its {scale_name}" if scale else f"{rmse:.3g}"
    return f"off by {size}, {ratio(rmse, limit.rmse):.3g} times its limit"


def describe_element(
    who: str, runs: Sequence[torch.Tensor], shape: Sequence[int], index: int
) -> str:
    """`runs` are the flat numbers of `who`, of eager and of the reference."""
    own, eager, reference = (_number(run[index].item()) for run in runs)
    parts = len(runs[0]) // math.prod(shape)  # Two for complex numbers.
    position = [int(step) for step in np.unravel_index(index // parts, shape)]
    return f"element {position}: {who} {own}, eager {eager}, reference {reference}"


def _number(value: float) -> str:
    """An integer is shown whole, since two large ones may differ only in their last digit."""
    return f"{value:.8g}" if isinstance(value, float) else str(int(value))
