"""Learns from Inductor what each kernel of a graph must compute, and watches the graph run.

While a graph compiles, `hooks` makes a `Plan` of it: `translation` copies its operations,
`holders` finds the buffer of each value, and `planning` divides the work among the kernel calls.
`wrapper` then makes the generated Python report each of those calls.
"""

import hashlib
from pathlib import Path


def plan_format() -> str:
    """A digest of the code that makes plans. A stored plan serves only the same code."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
