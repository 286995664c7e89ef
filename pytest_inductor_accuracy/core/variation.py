"""What `--explore` changes about a workload's calls, as plain values and in words."""

from dataclasses import dataclass, field

from .notes import Caution, CautionKind, Note
from .plumbing.plain_data import PlainData

RESIZED = "resized"

# A dimension of an input: the input's path, such as "[0]", and the dimension's index.
Place = tuple[str, int]


@dataclass(frozen=True)
class Change(PlainData):
    """One difference from a given call. `check/explore/changes.py` lists the values of `how`."""

    how: str
    # By their paths. A change of the model's mode, or of gradients, has none.
    inputs: tuple[str, ...] = ()
    # For a change of size: the dimension of each of `inputs`, and its new size.
    dims: tuple[int, ...] = ()
    size: int = 0

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(zip(self.inputs, self.dims, strict=False))

    def __str__(self) -> str:
        if self.how == RESIZED:
            return f"{_name_places(self.places)} at size {self.size}"
        return " ".join(filter(None, [" and ".join(map(_name_input, self.inputs)), self.how]))


@dataclass(frozen=True)
class Call(PlainData):
    changes: tuple[Change, ...] = ()
    # Which of the workload's calls it is derived from, with 0 for `inputs`.
    given: int = 0

    def __str__(self) -> str:
        source = [f"more_inputs[{self.given - 1}]"] * bool(self.given)
        return ", ".join([*source, *map(str, self.changes)]) or "the given inputs"


@dataclass(frozen=True)
class Variation(PlainData):
    """Calls that a fresh copy of the model gets in turn."""

    calls: tuple[Call, ...]
    # What is compiled as symbolic, besides what a dynamic cell marks anyway.
    symbolic: tuple[Place, ...] = ()

    @property
    def changes(self) -> list[Change]:
        return [change for call in self.calls for change in call.changes]

    def __str__(self) -> str:
        numbers: dict[Call, list[int]] = {}
        for number, call in enumerate(self.calls, 1):
            numbers.setdefault(call, []).append(number)
        parts = [f"{call}, on {_name_calls(each)}" for call, each in numbers.items()]
        # That earlier calls are the given ones goes without saying.
        if len(numbers) > 1 and Call() in numbers and self.calls[-1] != Call():
            del parts[list(numbers).index(Call())]
        return "; ".join(parts + ["compiled with symbolic sizes"] * bool(self.symbolic))


@dataclass
class Exploration(PlainData):
    """What became of each variation. docs/reference/results.md describes the fields."""

    tried: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    ill_conditioned: list[str] = field(default_factory=list)
    left_out: int = 0
    compilations: int = 0

    @property
    def notes(self) -> list[Note]:
        nothing = Caution(CautionKind.WEAK, "no variation of the calls could be tried")
        return [str(self), *[nothing] * (not self.tried)]

    def add(self, other: "Exploration") -> None:
        for name in ("tried", "refused", "ill_conditioned"):
            getattr(self, name).extend(getattr(other, name))
        self.left_out += other.left_out
        self.compilations += other.compilations

    def __str__(self) -> str:
        return (
            f"explored: {len(self.tried)} variations tried, {len(self.refused)} refused by eager, "
            f"{len(self.ill_conditioned)} too ill-conditioned, {self.left_out} left out"
        )


def _name_calls(numbers: list[int]) -> str:
    *earlier, last = map(str, numbers)
    return f"calls {', '.join(earlier)} and {last}" if earlier else f"call {last}"


def _name_input(path: str) -> str:
    """`[0]` is "input 0", and `['mask']` is "input mask"."""
    first, _, rest = path.removeprefix("[").partition("]")
    return "input " + first.strip("'") + rest


def _name_places(places: tuple[Place, ...]) -> str:
    return " and ".join(f"dimension {dim} of {_name_input(path)}" for path, dim in places)
