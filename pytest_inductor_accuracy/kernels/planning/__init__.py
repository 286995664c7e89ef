"""Learns from Inductor what each kernel of a graph must compute.

While a graph compiles, `hooks` makes a `GraphPlan` of it: `translation` copies its operations,
`holders` finds the buffer of each value, and `planner` divides the work among the kernel calls.
"""

import hashlib
from pathlib import Path


def plan_format() -> str:
    """A digest of the code that makes plans. A stored plan serves only the same code."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
