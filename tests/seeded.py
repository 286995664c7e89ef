"""Hypothesis, with the same examples on every run."""

from hypothesis import event, given, settings
from hypothesis import strategies as st

__all__ = ["event", "given", "settings", "st"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
