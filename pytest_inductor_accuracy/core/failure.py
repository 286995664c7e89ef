"""What went wrong in a cell, as data. Decisions read this, and never a reason or a note.

The values of these enums are stored in results and in expected rows, so they must not change.
"""

import enum
from dataclasses import dataclass, field

from pytest_inductor_accuracy.core.plumbing.plain_data import PlainData


class FailureKind(str, enum.Enum):
    """`signatures.py` shows which facts each kind has."""

    ERROR = "error"
    BAD_WORKLOAD = "bad_workload"
    RECOMPILE_LIMIT = "recompile_limit"
    GRAPH_BREAK = "graph_break"
    NO_GRAPH = "no_graph"
    SIGNAL = "signal"
    EXIT = "exit"
    TIMEOUT = "timeout"
    # Eager gives nothing to compare with.
    NO_YIELD = "no_yield"
    NO_NUMBERS = "no_numbers"
    ALL_NAN = "all_nan"
    NO_GRADIENT = "no_gradient"
    UNSTEADY_EAGER = "unsteady_eager"
    # Two runs differ end to end.
    WRONG_VALUES = "wrong_values"
    NAN_OR_INFINITY = "nan_or_infinity"
    WRONG_FORM = "wrong_form"
    WRONG_ERROR = "wrong_error"
    WRONG_YIELD_COUNT = "wrong_yield_count"
    EXTRA_ALIAS = "extra_alias"
    LOST_ALIAS = "lost_alias"
    DIFFERENT_BITS = "different_bits"
    # The kernel check finds these.
    WRONG_KERNEL = "wrong_kernel"
    STRAY_WRITE = "stray_write"
    UNWRITTEN_BUFFER = "unwritten_buffer"
    OVERWRITTEN_BUFFER = "overwritten_buffer"
    WRONG_REWRITE = "wrong_rewrite"
    # Too little was checked.
    ZEROS_WOULD_PASS = "zeros_would_pass"
    LOW_COVERAGE = "low_coverage"
    NO_PROOF = "no_proof"
    # Read from a stored result that has only a reason.
    UNTYPED = "untyped"


@dataclass(frozen=True)
class Failure(PlainData):
    kind: FailureKind
    # A path such as output['logits'], or for a wrong kernel a buffer such as buf3.
    tensor: str | None = None
    # The call or yield, from 1.
    step: int | None = None
    kernel: str | None = None
    # Such as "aten.erf". Given only if the wrong result is the work of a single operator.
    operator: str | None = None
    # What the kernel check found. It differs from `kind` if the run failed end to end too.
    kernel_fault: FailureKind | None = None
    facts: dict[str, str] = field(default_factory=dict)


class Phase(str, enum.Enum):
    """What a cell's process is doing. A crash or a timeout names it."""

    FIXTURES = "setting up fixtures"
    DEVICE = "starting the device"
    BUILDING = "building the model"
    EAGER = "eager run"
    SECOND_EAGER = "second eager run"
    REFERENCE = "fp64 run"
    COMPILED = "compiled run"
    REWRITES = "checking the rewrites"
    TWIN = "run with the default wrapper"
    COMPARING = "comparing"
    NOISE = "measuring noise"
    BITWISE = "bitwise run"
    DIAGNOSING = "diagnosing"
