"""The settings of `--protocol upstream`, which differ from model to model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UpstreamRules:
    """The upstream harness's settings for one cell. The catalog reads them from a suite's list."""

    tolerance: float
    larger_multiplier: bool = False
    iou_threshold: float | None = None
    eval_mode: bool = False
    loss_divisor: float = 1
    optimizer: str = "adam"
    mark_batch: bool = True
    emulate_precision_casts: bool = False
    dtype: str | None = None
