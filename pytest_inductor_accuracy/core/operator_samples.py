"""The account of which samples an operator's cell was made of."""

from dataclasses import dataclass, field

from .plumbing.plain_data import PlainData


@dataclass(frozen=True)
class SampleAccount(PlainData):
    """docs/reference/results.md describes the fields."""

    given: int
    # Each sample's call in words, by the sample's name.
    tried: dict[str, str]
    refused: dict[str, str]
    # The fewest of the tried ones that were found to fail.
    failing: list[str] = field(default_factory=list)
