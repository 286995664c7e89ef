"""What went wrong in a cell, as data. Decisions read this, and never a reason or a note.

The values of these enums are stored in results and in expected rows, so they must not change.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .plumbing.plain_data import PlainData

_KERNEL = "kernel {kernel} gives wrong values"
# A longer list is no name for a fault.
_MOST_OPERATORS = 4


class FailureKind(str, enum.Enum):
    """Each has a value and a signature, in which braces name the failure's fields and facts.

    Users' expected rows store the signatures. They are a file format and no messages: a change to
    one needs an entry in `stored_text.py`.
    """

    signature: str

    def __new__(cls, value: str, signature: str = "") -> "FailureKind":
        kind = str.__new__(cls, value)
        kind._value_, kind.signature = value, signature
        return kind

    ERROR = "error", "{error}"
    BAD_WORKLOAD = "bad_workload", "the workload's {part} cannot be used"
    RECOMPILE_LIMIT = (
        "recompile_limit",
        "a function needs more graphs than torch._dynamo.config.{setting}",
    )
    GRAPH_BREAK = "graph_break", "fullgraph allows no graph break: {error}"
    NO_GRAPH = "no_graph", "torch.compile captured no graph, so the compiler was not tested"
    SIGNAL = "signal", "the process died of {signal} in its '{phase}' phase"
    EXIT = "exit", "the process exited with code N in its '{phase}' phase"
    TIMEOUT = "timeout", "still in its '{phase}' phase"
    # Eager gives nothing to compare with.
    NO_YIELD = "no_yield", "the program yields nothing, so there is nothing to compare"
    NO_NUMBERS = "no_numbers", "the outputs hold no element or number that can be compared"
    ALL_NAN = "all_nan", "every output is NaN in eager, so there is nothing to compare"
    NO_GRADIENT = "no_gradient", "training gave no gradient and no updated weight to compare"
    UNSTEADY_EAGER = "unsteady_eager", "{tensor} differs between two eager runs"
    # Two runs differ end to end.
    WRONG_VALUES = "wrong_values", "{tensor} has wrong values"
    NAN_OR_INFINITY = "nan_or_infinity", "{tensor} disagrees on NaN or infinity in N of N elements"
    WRONG_FORM = "wrong_form", "{tensor} is {found} in {run}, but {eager} in eager"
    WRONG_ERROR = "wrong_error", "{tensor} is an error of the compiler in {run}"
    WRONG_YIELD_COUNT = "wrong_yield_count", "{tensor} is yielded N times in {run}, but N in eager"
    EXTRA_ALIAS = "extra_alias", "{tensor} shares memory with {other} in {run}, but not in eager"
    LOST_ALIAS = "lost_alias", "{tensor} shares memory with {other} in eager, but not in {run}"
    DIFFERENT_BITS = "different_bits", "{tensor} fails --bitwise {check} in its {difference}"
    # The kernel check finds these.
    WRONG_KERNEL = "wrong_kernel", _KERNEL
    STRAY_WRITE = "stray_write", _KERNEL
    UNWRITTEN_BUFFER = "unwritten_buffer", _KERNEL
    OVERWRITTEN_BUFFER = "overwritten_buffer", _KERNEL
    WRONG_REWRITE = "wrong_rewrite", "a rewrite gives wrong values"
    WRONG_ARGUMENT = "wrong_argument", "{kernel} is given a wrong argument"
    WRONG_DRAWS = "wrong_draws", "Inductor's own random numbers are wrong"
    # Emulation finds these, and stray writes too.
    STRAY_READ = "stray_read", "kernel {kernel} reads out of bounds"
    RACE = "race", "kernel {kernel} has a race"
    MISALIGNED = "misaligned", "kernel {kernel} is given a misaligned argument"
    # Too little was checked.
    ZEROS_WOULD_PASS = "zeros_would_pass", "an output of zeros would have passed"
    LOW_COVERAGE = "low_coverage", "too few kernels were checked"
    NO_PROOF = "no_proof", "the kernel check could not be tried on a tiny kernel"
    # Read from a stored result that has only a reason.
    UNTYPED = "untyped"


# The failures end to end that rounding may have a part in.
NUMERIC = (FailureKind.WRONG_VALUES, FailureKind.NAN_OR_INFINITY)


@dataclass(frozen=True)
class Failure(PlainData):
    kind: FailureKind
    # A path such as output['logits'], or for a wrong kernel a buffer such as buf3.
    tensor: str | None = None
    # The call or yield, from 1.
    step: int | None = None
    kernel: str | None = None
    # The operator that is wrong by itself, such as "aten.erf", or else the smallest group that is,
    # such as "aten.amin + aten.atan2".
    operator: str | None = None
    # What the kernel check found. It differs from `kind` if the run failed end to end too.
    kernel_fault: FailureKind | None = None
    facts: dict[str, str] = field(default_factory=dict)

    def with_place_of(self, fault: "Failure") -> "Failure":
        return replace(self, kernel=fault.kernel, operator=fault.operator, kernel_fault=fault.kind)


def name_of_group(operators: Iterable[str]) -> str | None:
    """As `Failure.operator` has it. The order is fixed, so that one group always has one name."""
    names = sorted(set(filter(None, operators)))
    return " + ".join(names) if 0 < len(names) <= _MOST_OPERATORS else None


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
    NARROWING = "narrowing the failure down"
    DIAGNOSING = "diagnosing"
