"""Reads from a Triton kernel's source in which way it turns positions into random numbers."""

import dataclasses
import re
from collections.abc import MutableMapping

from ..definitions import philox
from ..graph_plan import Operation, Step
from ..wrapper import kernel_definitions

# A call that draws floats, with the name of the function and the rest of its line.
_DRAW = re.compile(r"= (?:tl|triton_helpers)\.(rand(?!int)\w*)\((.*)")
_SINGLY, _IN_FOURS, _AS_EAGER = {"rand", "randn"}, {"rand4x", "randn4x"}, "rand_eager_kernel"
# The numbers that one of eager's threads draws in a round, and how many threads there are.
_ROUND = re.compile(r"%\(\(\((\d+)\)\*\((\d+)\)\)\)")


def with_its_draws(step: Step, operations: MutableMapping[str, Operation], source: str) -> Step:
    """Redefines the step's draws in `operations`. If their form is unknown, it goes unchecked."""
    draws = [operations[n] for n in step.operations if operations[n].target is philox.floats]
    if not step.generated or all(draw.kwargs["in_cpp"] for draw in draws):
        return step
    calls = _DRAW.findall(kernel_definitions(source).get(step.kernel, ""))
    functions = {function for function, _ in calls}
    rounds = {found for name, rest in calls if name == _AS_EAGER for found in _ROUND.findall(rest)}
    if functions and functions <= _SINGLY:
        return step
    if functions and functions <= _IN_FOURS:
        for draw in draws:
            kwargs = {**draw.kwargs, philox.IN_FOURS: True}
            operations[draw.name] = dataclasses.replace(draw, kwargs=kwargs)
        return step
    if functions <= {_AS_EAGER, "randn"} and len(rounds) == 1:
        width, threads = map(int, rounds.pop())
        for draw in (each for each in draws if each.args[2] == "rand"):
            args = (*draw.args[:2], width, threads)
            operations[draw.name] = dataclasses.replace(
                draw, target=philox.floats_as_eager, args=args, kwargs={}
            )
        return step
    return dataclasses.replace(step, results=(), is_complete=False)
