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
    )
}


def suite_called(word: str) -> str:
    """Our name for the suite that the upstream harness calls `word`. Any other word stays."""
    return next((s.name for s in SUITES.values() if s.upstream_name == word.lower()), word)
