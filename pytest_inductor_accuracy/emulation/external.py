"""Lays the results of external kernels out as CUDA's would be.

A wrapper calls ATen's kernels for the CPU here, and their strides may differ from those that its
Triton kernels count on. It asserts those strides right after each call, so they are set there.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..compiler.card_patches import CardPatch
from ..compiler.patching import Original
from ..core.boundary import hands_over
from ..core.errors import CannotEmulate
from ..tensors.calls import invoke_with
from ..tensors.eager_internals import plain_eager

# The layout of any other operator's result is what its author has promised for every device.
_TORCHS_OWN = ("torch.ops.aten.", "torch.ops.prims.")
_INDICES = (torch.int32, torch.int64)


@contextlib.contextmanager
def cudas_layouts() -> Iterator[None]:
    assert_layout = CardPatch.ASSERT_LAYOUT.original()

    def lay_out(
        tensor: torch.Tensor, size: Sequence[int], stride: Sequence[int], operator: str = ""
    ) -> None:
        try:
            assert_layout(tensor, size, stride, *filter(None, [operator]))
        except AssertionError:
            if not (operator and operator.startswith(_TORCHS_OWN)):
                raise
            _require_equal(operator, tuple(tensor.shape), tuple(size))
            with plain_eager():
                tensor.data = tensor.new_empty_strided(size, stride).copy_(tensor)

    def lay_out_with_dtype(
        tensor: torch.Tensor | None,
        size: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        operator: str = "",
    ) -> None:
        if tensor is not None and operator.startswith(_TORCHS_OWN):
            _require_equal(operator, tensor.dtype, dtype)
        invoke_with(assert_dtype, (tensor, size, stride, dtype, operator), {})

    with contextlib.ExitStack() as patches:
        patches.enter_context(CardPatch.ASSERT_LAYOUT.replaced_by(hands_over(lay_out)))
        patches.enter_context(CardPatch.DEVICE_HINT.hooked_by(_device_hint))
        if CardPatch.ASSERT_DTYPE.exists:
            assert_dtype = CardPatch.ASSERT_DTYPE.original()
            patches.enter_context(CardPatch.ASSERT_DTYPE.replaced_by(lay_out_with_dtype))
        yield


def _device_hint(original: Original, tensor: torch.Tensor) -> Any:
    """What `embedding_bag` keeps for its backward pass has other sizes on each device.

    Its description tells the device from its offsets, and no other one from a vector of integers.
    """
    return "cpu" if tensor.ndim == 1 and tensor.dtype in _INDICES else original()


def _require_equal(operator: str, on_the_cpu: object, on_a_card: object) -> None:
    if on_the_cpu != on_a_card:
        name = operator.removeprefix("torch.ops.")
        raise CannotEmulate(f"{name} gives {on_the_cpu} on the CPU, and {on_a_card} on CUDA")
