"""The well-known device types, and what can be known of each without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DeviceType:
    """A type of device, under the name that torch gives it."""

    name: str
    # An accelerator has cards (GPUs) with their own memory. A cell runs on one, and is not forked.
    is_accelerator: bool = True
    # Whether `--device all` includes it.
    is_in_all: bool = False
    has_cudagraphs: bool = False
    # Whether its driver lets several processes use one card.
    shares_cards: bool = True
    # Environment variables that hide its cards from the cells that run on the host.
    hidden_by: Mapping[str, str] = field(default_factory=dict)
    # What `--amp` means to the upstream harness here, and whether its training steps an optimizer.
    upstream_amp: str = "amp_fp16"
    upstream_steps_optimizer: bool = False


HOST = DeviceType("cpu", is_accelerator=False, is_in_all=True, upstream_amp="amp_bf16")

DEVICE_TYPES = {
    device.name: device
    for device in (
        HOST,
        DeviceType(
            "cuda",
            is_in_all=True,
            has_cudagraphs=True,
            hidden_by={"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"},
            upstream_steps_optimizer=True,
        ),
        # torch ignores a negative mask, so this names a card that no machine has.
        DeviceType("xpu", is_in_all=True, hidden_by={"ZE_AFFINITY_MASK": "127"}),
        DeviceType("mps"),
        DeviceType("hpu", shares_cards=False),
    )
}


def device_type(name: str) -> DeviceType:
    """A name that is not listed, such as a vendor's, counts as a plain accelerator."""
    return DEVICE_TYPES.get(name) or DeviceType(name)
