"""The settings of `--protocol upstream`, which differ from model to model."""

from dataclasses import dataclass

# A model with more bytes of weights than this is not copied to fp64, but widened as it runs.
LARGEST_COPIED_TO_FP64 = 1 << 30


@dataclass(frozen=True)
class UpstreamRules:
    """The upstream harness's settings for one cell. The catalog reads them from a suite's list."""

    # The `tol` of `torch._dynamo.utils.same`.
    tolerance: float
    # Lets `same` allow small tensors a larger multiple of eager's error.
    larger_multiplier: bool = False
    # If set, boolean masks are compared by intersection over union, which must reach this value.
    iou_threshold: float | None = None
    # Whether a training cell keeps the model in eval mode.
    eval_mode: bool = False
    # The loss is divided by this before the backward pass.
    loss_divisor: float = 1
    # "adam", "sgd" or "none". It is used only on devices where upstream steps an optimizer.
    optimizer: str = "adam"
    # Whether a dynamic cell marks the batch dimension of its inputs as dynamic.
    mark_batch: bool = True
    # Whether an accelerator must use deterministic algorithms, and raise where it has none.
    deterministic: bool = True
    # Turns on Inductor's setting of the same name.
    emulate_precision_casts: bool = False
    # If set, the model runs in this dtype instead of the cell's.
    dtype: str | None = None
