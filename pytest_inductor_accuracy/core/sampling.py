"""Which calls of a graph are checked while a job is watched."""

from dataclasses import dataclass

DEFAULT_FIRST = 2
DEFAULT_EVERY = 5000


@dataclass(frozen=True)
class Sampling:
    """The `first` calls at each new shape, and then each call whose number `every` divides."""

    first: int = DEFAULT_FIRST
    every: int = DEFAULT_EVERY

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if not isinstance(count, int) or isinstance(count, bool):
                raise TypeError(f"{name} must be a whole number, not {count!r}")
            if count < 1:
                raise ValueError(f"{name} must be 1 or more, not {count}")
