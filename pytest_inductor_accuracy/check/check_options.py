"""What a caller tells the check, besides the workload."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.configuration import DEFAULT_SEED, Configuration
from ..core.device_types import device_type
from ..core.upstream_rules import UpstreamRules
from ..core.variation import Variation


@dataclass(frozen=True)
class CheckOptions:
    """How to compile and run a model. `child/cells.py` makes these from a job."""

    config: Configuration = field(default_factory=Configuration)
    seed: int = DEFAULT_SEED
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    threads: int = field(default_factory=torch.get_num_threads)
    card: int = 0
    # Given for the upstream protocol, and only for that.
    upstream_rules: UpstreamRules | None = None
    # Lets Inductor reuse the graphs that it compiled earlier under this key and configuration.
    # With None, every graph is compiled anew.
    graph_cache_key: str | None = None
    # Whether the strict protocol also checks each kernel, and the rewrites before them.
    kernel_check: bool = True
    # Whether a wrong result is narrowed down to its operator or its cure.
    narrows: bool = True
    # By dotted paths below `torch`. They hold for every run, and win over our own settings.
    torch_config: Mapping[str, Any] = field(default_factory=dict)
    # The backend that `config.backend` names, if it has no importable name.
    backend_function: Callable[..., Any] | None = None
    # Whether the model and inputs go to the configuration's device, or stay where they are.
    moves_tensors: bool = True
    # A user's own model keeps its compiled parts and the Inductor settings that it was given, and
    # may call modules outside itself. A built-in one is compiled whole, as its configuration says.
    is_users_own: bool = True
    # Whether this run stands in for one whose kernels cannot be watched. See `twins.py`.
    is_twin: bool = False
    # Under --explore, a variation that has failed before. If it fails again, nothing else is tried.
    trigger: Variation | None = None
    # The dtype of an autocast region that the check was started in. `open_subject` sets it.
    outer_autocast: torch.dtype | None = None

    def __post_init__(self) -> None:
        if (self.config.protocol == "upstream") != (self.upstream_rules is not None):
            raise ValueError("give upstream_rules if and only if the protocol is upstream")

    @property
    def is_deterministic(self) -> bool:
        """Whether to demand deterministic algorithms, without which a card's bits do not repeat.

        They change what Inductor generates, so they are on only where bits must be equal.
        """
        rules = self.upstream_rules
        needs_equal_bits = rules.deterministic if rules else bool(self.config.bitwise)
        return needs_equal_bits and device_type(self.config.device).is_accelerator

    @property
    def forced_dtype(self) -> str | None:
        """The upstream harness runs a few models in a dtype other than the one asked for."""
        return self.upstream_rules.dtype if self.upstream_rules else None
