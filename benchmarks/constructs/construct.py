"""A model of the set, and the configurations that torch allows for it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.workload import Loaded, Workload

INFERENCE = ("inference",)
OWN_GENERATOR = {"fallback_random": False}
SCALAR_OUTPUTS = {"_dynamo.config.capture_scalar_outputs": True}

# The reasons that several models share.
LOOP_COUNTS = "scan, map and the backward pass of while_loop compile only with captured scalars"
FLEX_ON_CPU = "flex attention has no backward pass on the CPU"
NO_GRADIENTS = "converted int8 weights have no gradients"
USERS_DRAWS = "it draws as torch.compile does by default, so only its kernels can be judged"


@dataclass(frozen=True)
class Construct:
    build: Callable[[], Workload]
    kinds: tuple[str, ...]
    modes: tuple[str, ...] = AXES["mode"]
    dtype: str = "amp_bf16"
    # Each value gives a cell of its own.
    freezing: tuple[bool, ...] = (False,)
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    # By dotted paths below `torch`.
    torch_config: Mapping[str, Any] = field(default_factory=dict)
    # Why it needs the values above that are not the defaults.
    why: str = ""

    @property
    def name(self) -> str:
        return self.build.__name__

    def load(self) -> Loaded:
        workload = self.build()
        # Each copy of an exported model is compiled anew, into a wrapper that has no fault yet.
        return Loaded(workload, is_lent=isinstance(workload.model, torch.fx.GraphModule))

    def jobs(self) -> Iterator[Job]:
        for mode in self.modes:
            for freezing in self.freezing:
                config = Configuration(mode, self.dtype, freezing=freezing)
                yield Job(
                    Cell("constructs", self.name, config),
                    inductor_config=self.inductor_config,
                    torch_config=self.torch_config,
                )
