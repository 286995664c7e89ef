"""All that a child process needs to know to run one cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .cell import Cell
from .configuration import DEFAULT_SEED
from .plumbing import credentials
from .plumbing.plain_data import PlainData
from .result import Result
from .variation import Variation


@dataclass(frozen=True)
class PytestSetup(PlainData):
    """What a child needs to collect a model as this run did, and to set up its fixtures."""

    arguments: list[str]
    # Those options of this run that the project declares itself. They may decide what is built.
    own_options: list[str]
    # If the function takes nothing but literal parameters, Python for a dict of them.
    parameters: str | None = None


@dataclass(frozen=True)
class Job(PlainData):
    """A cell and the conditions of its run. The fields from `threads` on are set at admission."""

    cell: Cell
    seed: int = DEFAULT_SEED
    inductor_config: Mapping[str, Any] = field(default_factory=dict)
    # The clone that the cell's suite takes its models from, if the user named one.
    checkout: str | None = None
    # Where a user's own model is defined, and the name that pytest imported that file by.
    file: str | None = None
    module: str | None = None
    # Given if the model has parameters, fixtures or a class.
    pytest_setup: PytestSetup | None = None
    # Whether it may reuse runs and graphs that another process made.
    reuse: bool = False
    # Whether Inductor builds each kernel by itself, as it does without this plugin.
    stock_build: bool = False
    kernel_check: bool = True
    footprints: bool = False
    # Whether a wrong result is narrowed down. A rerun has no need to do that again.
    narrows: bool = True
    # By dotted paths below `torch`, such as "_dynamo.config.compiled_autograd".
    torch_config: Mapping[str, Any] = field(default_factory=dict)
    # For an operator, the names of the samples to check. Without any, all that it would choose.
    samples: Sequence[str] = ()
    # Under --explore, the variation to try first.
    trigger: Variation | None = None
    threads: int = 1
    card: int = 0
    # The versions and hardware, as a result records them.
    platform: Mapping[str, str] = field(default_factory=dict)
    # The folder in which cells keep eager and fp64 runs for each other.
    shared_runs: str | None = None
    # The folder that records which self-tests have passed on this torch.
    proofs: str = ""
    # The same for all cells of one pytest run.
    run_id: str = ""

    def narrowed_to(self, failure: Result) -> "Job":
        """With only those samples of an operator, and that variation, which show the failure."""
        samples = failure.samples.failing if failure.samples else self.samples
        return replace(self, samples=samples, trigger=failure.trigger)

    def learn_credentials(self) -> None:
        """Make this process hide any credentials in the job's settings from its output."""
        options = self.pytest_setup.own_options if self.pytest_setup else []
        credentials.learn(
            self.inductor_config, self.torch_config, credentials.options_as_settings(options)
        )
