"""The values of the device axis, with the facts about each that can be known without torch.

What needs torch is in `tensors/devices.py`. Other modules ask one of the two, and never test a
device's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DeviceType:
    """A type of device, under the name that torch gives it."""

    name: str
    # An accelerator has cards with their own memory. Its cells each get a card, and are not forked.
    is_accelerator: bool = True
    has_cudagraphs: bool = False
    # Environment variables that hide its cards from the cells that run on the host.
    hidden_by: Mapping[str, str] = field(default_factory=dict)
    # What `--amp` means to the upstream harness here, and whether its training steps an optimizer.
    upstream_amp: str = "amp_fp16"
    upstream_steps_optimizer: bool = False


HOST = DeviceType("cpu", is_accelerator=False, upstream_amp="amp_bf16")

DEVICE_TYPES = {
    device.name: device
    for device in (
        HOST,
        DeviceType(
            "cuda",
            has_cudagraphs=True,
            hidden_by={"CUDA_VISIBLE_DEVICES": "-1"},
            upstream_steps_optimizer=True,
        ),
        DeviceType("xpu"),
    )
}


def device_type(name: str) -> DeviceType:
    """A name that is not listed, as in another tool's results, counts as a plain accelerator."""
    return DEVICE_TYPES.get(name) or DeviceType(name)
