"""The lines of figures that the evidence for a wrong tensor has."""

import math
from collections.abc import Sequence

import numpy as np
import torch


def rmse_line(
    error: float, noise: float, shape: tuple[int, ...], dtype: object, multiplier: float, tol: float
) -> str:
    """The upstream harness's line, which people search their logs for."""
    return (
        f"RMSE (res-fp64): {error:.5e}, (ref-fp64): {noise:.5e} and shape={torch.Size(shape)}. "
        f"res.dtype: {dtype}, multiplier: {multiplier:g}, tol: {tol:.3e}"
    )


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
