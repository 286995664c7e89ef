"""A cell, and its id."""

import functools
from dataclasses import dataclass

from .configuration import Configuration
from .errors import InputError
from .plumbing.plain_data import PlainData
from .suites import SUITES


@dataclass(frozen=True)
class Cell(PlainData):
    """One model in one configuration, which pytest runs as one test.

    `suite` is the name of a built-in suite, or the test file that declares a user's own model.
    The name of such a model is that of a test: `TestClass::function[parameters]` at its longest.
    """

    suite: str
    model: str
    config: Configuration

    @property
    def id(self) -> str:
        """A model's parameters stand at the end, since pytest allows them nowhere else."""
        model, parameters = split_parameters(self.model)
        return f"{self.suite}::{model}::{_name_of(self.config)}{parameters}"

    @property
    def built_in(self) -> bool:
        return self.suite in SUITES

    @property
    def has_samples(self) -> bool:
        return self.built_in and SUITES[self.suite].has_samples

    @property
    def ignores_case(self) -> bool:
        """Whether a row may spell the model in any letter case. `T` and `t` are two operators."""
        return self.built_in and not self.has_samples

    @classmethod
    def from_id(cls, node_id: str, backend: str = "inductor") -> "Cell | None":
        """The cell that a pytest node id names; None for any other kind of test."""
        suite, _, rest = node_id.partition("::")
        names, parameters = split_parameters(rest)
        model, _, config = names.rpartition("::")
        if not model or not config.startswith(("inference-", "training-")):
            return None
        try:
            return cls(suite, model + parameters, Configuration.parse(config, backend))
        except InputError:
            return None


@functools.cache
def _name_of(config: Configuration) -> str:
    """Thousands of cells share a few configurations, and making a name is slow."""
    return config.name


def split_parameters(name: str) -> tuple[str, str]:
    """`f[1]` gives `f` and `[1]`. The second part is empty for a name without parameters."""
    bare, bracket, rest = name.partition("[")
    return bare, bracket + rest
