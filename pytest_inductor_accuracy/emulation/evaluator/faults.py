"""The two ways in which a kernel does not run to its end: our gap, or its own fault."""

import enum


class Unsupported(Exception):
    """The kernel needs something that the evaluator lacks. It may well be correct."""


class FaultKind(enum.Enum):
    STRAY_READ = enum.auto()
    STRAY_WRITE = enum.auto()
    RACE = enum.auto()
    ASSERTION = enum.auto()


class ProgramFault(Exception):
    """The kernel did something that is wrong on a GPU too.

    `argument` is the position of the pointer parameter. Elements in `detail` are counted from the
    start of that argument's storage, and programs with the grid's first axis running fastest.
    """

    def __init__(self, kind: FaultKind, argument: int | None, detail: str) -> None:
        super().__init__(kind, argument, detail)
        self.kind = kind
        self.argument = argument
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
