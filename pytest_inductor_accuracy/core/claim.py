"""What must be proven of the check before a cell may pass. `check/proof.py` proves it."""

from dataclasses import dataclass

from .configuration import Configuration
from .plumbing.plain_data import PlainData


@dataclass(frozen=True, order=True)
class Claim(PlainData):
    device: str
    uses_inductor: bool
    checks_kernels: bool
    # Whether the kernel check or the emulation must reach a backward graph too.
    training: bool
    emulate: str = ""

    @classmethod
    def of(cls, config: Configuration, kernel_check: bool) -> "Claim":
        watched = kernel_check and config.protocol == "strict" and not config.export
        training = config.training and (watched or bool(config.emulate))
        return cls(config.device, config.uses_inductor, watched, training, config.emulate or "")
