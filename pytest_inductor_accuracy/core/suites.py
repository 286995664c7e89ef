"""The built-in suites. Each also has `catalog/<name>.toml` and `suites/<name>.py`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkout:
    """A repository with a suite's own model code. The option `--<suite>-dir` names a clone."""

    repository: str
    # The Python package at the top of the clone. The models are in its `models` folder.
    package: str


@dataclass(frozen=True)
class BuiltInSuite:
    name: str
    # What the upstream harness calls it, if that differs. Options and ids accept both names.
    upstream_name: str | None = None
    # Whether `--model` may also be a hub id, a folder, or any name that the suite's library knows.
    takes_unlisted_models: bool = False
    checkout: Checkout | None = None
    # Whether its models are operators, each with many samples. Such a suite runs only when named.
    has_samples: bool = False

    @property
    def checkout_option(self) -> str:
        return f"{self.name}-dir"


SUITES = {
    suite.name: suite
    for suite in (
        BuiltInSuite("huggingface", takes_unlisted_models=True),
        BuiltInSuite("timm", upstream_name="timm_models", takes_unlisted_models=True),
        BuiltInSuite(
            "torchbench", checkout=Checkout("github.com/pytorch/benchmark", "torchbenchmark")
        ),
        BuiltInSuite("operators", takes_unlisted_models=True, has_samples=True),
    )
}
# The suites of whole models, which are what `all` stands for.
MODEL_SUITES = tuple(name for name, suite in SUITES.items() if not suite.has_samples)


def suite_called(word: str) -> str:
    """Our name for the suite that the upstream harness calls `word`. Any other word stays."""
    return next((s.name for s in SUITES.values() if s.upstream_name == word.lower()), word)
