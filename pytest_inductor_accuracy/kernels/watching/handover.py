"""The call of an operator whose results are taken as given. What goes into it can be checked."""

import ast
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...tensors.eager_internals import named_arguments, operator_named
from .. import operators
from ..evaluation import fill_in
from ..graph_plan import Operation, Ref, Role, Step
from ..losses import Uncheckable
from ..outcomes import Outcome
from ..own_kernels import OwnKernel
from .checksums import checksum

_PLAIN_VALUES = (int, float, str, torch.dtype, type(None))


class Handover:
    """Make one just before the call. `evaluate` runs Python in the wrapper's scope."""

    def __init__(
        self,
        step: Step,
        operation: Operation,
        values: Mapping[str, Any],
        evaluate: Callable[[str], Any],
    ) -> None:
        """`values` has those of the step's `arguments`."""
        self._operator = operators.operator_of(operation)
        # What is not at hand stays a `Ref`.
        self._values = {name: values.get(name, Ref(name)) for name in operation.inputs}
        self._asked = named_arguments(self._operator, operation.args, operation.kwargs)
        self.args = fill_in((operation.args, operation.kwargs), self._values)
        self._passed: dict[str, Any] = {}
        self._evaluate = evaluate
        if isinstance(self._operator, OwnKernel):
            self._passed = self._operator.passed(*evaluate(_launch_in(step.statements)))
        elif call := _call_in(step.statements, operators.family_of(operation.target)):
            # It may be another form of the graph's operator, such as the one that works in place.
            self._operator = operator_named(call[0])
            self._passed = named_arguments(self._operator, *evaluate(call[1]))
        elif operation.role is Role.FOREIGN:
            raise Uncheckable(f"the call of {operation.target} was not found in the wrapper")
        self._overlaps = operators.overlaps(self._operator, self._passed)

    def differences(self) -> Iterator[tuple[str, str | None, Any, Any]]:
        """The arguments that are not exactly what the graph asks for.

        With each name come that of its value in the graph, what is passed, and what is asked for.
        """
        passed = operators.leaves_of_arguments(self._passed)
        for name, asked in self._asked.items():
            if isinstance(asked, list | tuple) and name in self._passed:
                count = len(self._passed[name] or ())
                if count != len(asked):
                    yield f"len({name})", None, count, len(asked)
        for name, asked in operators.leaves_of_arguments(self._asked).items():
            source = asked.name if type(asked) is Ref else None
            value = self._values[source] if source else asked
            if name in passed and _differ(passed[name], value):
                yield name, source, passed[name], value
        for name, strides in getattr(self._operator, "strides", ()):
            tensor = self._passed[name]
            for dim, stride in enumerate(map(self._evaluate, strides[: tensor.ndim])):
                if tensor.shape[dim] > 1 and stride not in (None, tensor.stride(dim)):
                    yield f"{name}.stride({dim})", None, tensor.stride(dim), stride

    def outcome(self, returned: Any) -> Outcome:
        """Its tensors are still the wrapper's own."""
        written = operators.written_tensors(self._operator, self._passed)
        return Outcome(returned, written, self._overlaps)

    @property
    def is_under_way(self) -> bool:
        """Whether its results are complete only once the wrapper has waited for them."""
        return operators.is_collective(self._operator)


def _differ(passed: Any, asked: Any) -> bool:
    if isinstance(passed, torch.Tensor) and isinstance(asked, torch.Tensor):
        if passed.shape != asked.shape or passed.dtype != asked.dtype:
            return True
        return not passed.is_set_to(asked) and len({checksum(passed), checksum(asked)}) > 1
    if passed is None and isinstance(asked, torch.Tensor):
        return True
    are_plain = isinstance(passed, _PLAIN_VALUES) and isinstance(asked, _PLAIN_VALUES)
    return are_plain and repr(passed) != repr(asked) and passed != asked and asked is not None


@functools.lru_cache(maxsize=1024)
def _launch_in(statements: tuple[str, ...]) -> str:
    """Python for the launcher of a Triton kernel, and for its arguments."""
    for statement in filter(lambda each: not each.endswith(":"), statements):
        match ast.parse(statement).body[0]:
            case ast.Expr(ast.Call(ast.Attribute(launcher, "run"), args)):
                return f"{ast.unparse(launcher)}, [{', '.join(map(ast.unparse, args))}]"
    raise Uncheckable("the launch of a Triton kernel was not found in the wrapper")


@functools.lru_cache(maxsize=1024)
def _call_in(statements: tuple[str, ...], family: str) -> tuple[str, str] | None:
    """The name of the operator that is called, and Python for its arguments and its keywords."""
    for statement in filter(lambda each: not each.endswith(":"), statements):
        call = getattr(ast.parse(statement).body[0], "value", None)
        if not isinstance(call, ast.Call):
            continue
        # The operator may itself be an argument, of a function that saves the generator's state.
        parts = [ast.unparse(each) for each in (call.func, *call.args)]
        for position, part in enumerate(parts):
            name = part.removeprefix("torch.ops.")
            if name.count(".") == 2 and operators.family_of(name) == family:
                keywords = (f"{each.arg!r}: {ast.unparse(each.value)}" for each in call.keywords)
                return name, f"[{', '.join(parts[position + 1 :])}], {{{', '.join(keywords)}}}"
    return None
