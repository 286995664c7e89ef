"""Tests Inductor's own random generator, which users run and all other compiled runs do without.

Its draws differ from eager's, so nothing is compared end to end. Each random operator of the model
is compiled alone and held to its distribution. The model is then compiled under the kernel check.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...compiler import compiler_state, internals
from ...compiler.seeding import seed_everything
from ...core.boundary import hands_over
from ...core.failure import Failure, FailureKind, Phase
from ...core.result import Result, Status, as_percent
from ...kernels import operators
from ...kernels.operators import BERNOULLI, DROPOUT
from ...tensors.calls import invoke, invoke_with
from ...tensors.eager_internals import Onlooker, named_arguments, tree_leaves
from ..compare.verdict import with_finding
from ..phases import CheckEnded, phase
from ..ranks.agreement import on_any_rank
from ..runs.eager import run_once
from ..runs.sharing import SharedRuns
from ..strict import StrictCheck
from ..twins import twin_of
from .distributions import Range, strongest_dependence, why_not_alike

aten = torch.ops.aten
_SETTING = "fallback_random"
_OWN_GENERATOR = f"with Inductor's own generator ({_SETTING}=False)"
_SAMPLE = 1 << 18
_EAGERS_SAMPLES = 4
# Of the calls of one operator in one dtype, with different parameters.
_MOST_CALLS = 2
# Inductor leaves the other random operators to eager. Each range follows from the arguments.
_RANGES: dict[str, Any] = {
    "aten.rand": lambda given: Range(0, 1),
    "aten.uniform": lambda given: Range(given["from"], given["to"]),
    "aten.randint": lambda given: Range(given.get("low", 0), given["high"]),
    BERNOULLI: lambda given: Range(0, 2),
    "aten.geometric": lambda given: Range(1),
    **dict.fromkeys(["aten.exponential", "aten.log_normal", DROPOUT], lambda given: Range(0)),
    **dict.fromkeys(["aten.randn", "aten.normal", "aten.cauchy"], lambda given: Range()),
}


@dataclass(frozen=True)
class _RandomCall:
    """A call that the model made, enlarged to a sample in which every element is drawn alike."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @hands_over
    def draw(self) -> torch.Tensor:
        args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in self.args]
        drawn = self.operator(*args, **self.kwargs)
        return drawn[0] if isinstance(drawn, tuple) else drawn  # type: ignore[no-any-return]

    @hands_over
    def draw_twice(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.draw(), self.draw()

    def eagers_sample(self) -> torch.Tensor | None:
        """In float32, as eager draws coarsely in half precision. None if it refuses the call."""

        def widened(value: Any) -> Any:
            dtype = getattr(value, "dtype", value)
            if dtype not in (torch.bfloat16, torch.float16):
                return value
            return value.float() if isinstance(value, torch.Tensor) else torch.float32

        kwargs = {name: widened(value) for name, value in self.kwargs.items()}
        wide = _RandomCall(self.operator, tuple(map(widened, self.args)), kwargs)
        try:
            return torch.cat([wide.draw() for _ in range(_EAGERS_SAMPLES)]).cpu().double()
        except RuntimeError:
            return None


class _RandomCalls(Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self.draws_anything = False
        self._calls: dict[Any, dict[str, _RandomCall]] = defaultdict(dict)

    def __iter__(self) -> Iterator[_RandomCall]:
        return (call for calls in self._calls.values() for call in calls.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (hasattr(func, "overloadpacket") and operators.is_random(func, args, kwargs)):
            return invoke_with(func, args, kwargs)
        self.draws_anything = True
        family = operators.family_of(func)
        is_plain = not types and not {"out", "generator"} & {
            k for k in kwargs if kwargs[k] is not None
        }
        enlarged = tuple(map(_enlarged, args)) if family in _RANGES and is_plain else None
        result = invoke_with(func, args, kwargs)
        if enlarged is not None:
            first = tree_leaves(result)[0]
            ones = torch.ones(_SAMPLE, dtype=first.dtype, device=first.device)
            enlarged = (ones, *enlarged[1:]) if family == DROPOUT else enlarged
            for_any_shape = {name: kwargs[name] for name in kwargs if name != "memory_format"}
            self._note(_RandomCall(func, enlarged, for_any_shape), first.dtype)
            # On the CPU, eager's dropout looks like this.
            if func is aten.bernoulli_.float and first.is_cpu and first.is_floating_point():
                rate = 1 - named_arguments(func, args, kwargs)["p"]
                dropout = _RandomCall(aten.native_dropout.default, (ones, rate, True), {})
                self._note(dropout, first.dtype)
        return result

    def _note(self, call: _RandomCall, dtype: torch.dtype) -> None:
        calls = self._calls[call.operator, dtype]
        if len(calls) < _MOST_CALLS and not dtype.is_complex:
            calls[repr([arg for arg in call.args if not torch.is_tensor(arg)])] = call


def check_own_generator(check: StrictCheck, plain: Result) -> Result:
    """`plain` is the pass with eager's draws."""
    subject, calls = check.subject, _RandomCalls()
    options = subject.options
    is_chosen = any(
        key.endswith(_SETTING) for key in (*options.inductor_config, *options.torch_config)
    )
    if is_chosen or internals.inductor_setting(_SETTING) or not subject.config.uses_inductor:
        return plain
    check.announce(Phase.EAGER)
    if not run_once(subject, watch=calls):
        note = "Inductor's own generator was not tested: eager raised while its draws were noted"
        return dataclasses.replace(plain, notes=[*plain.notes, note])
    if not on_any_rank("random operators", calls.draws_anything):
        return plain
    result = dataclasses.replace(plain, notes=[*plain.notes, f"also compiled {_OWN_GENERATOR}"])
    try:
        with phase(check.announce, Phase.COMPILED, Status.FAIL_TO_RUN):
            for call in calls:
                seed_everything(options.seed)
                operator, exact = str(call.operator.overloadpacket), call.eagers_sample()
                if exact is None:
                    result.notes.append(f"the draws of {operator} could not be tested")
                elif flaw := _flaw_of(call, exact):
                    failure = Failure(FailureKind.WRONG_DRAWS, operator=operator)
                    reason = f"{_OWN_GENERATOR}, {operator} {flaw}"
                    return result.failing(Status.FAIL_ACCURACY, failure, reason)
            return _with_kernel_check(check, result) if options.kernel_check else result
    except CheckEnded as ended:
        if not ended.result.status.recordable:
            raise
        failed = ended.result
        result = result.failing(failed.status, failed.failure, failed.reason)
        return dataclasses.replace(result, detail=failed.detail)


def _with_kernel_check(check: StrictCheck, result: Result) -> Result:
    # Its outputs must not be kept as those of the cell's twin.
    twin = dataclasses.replace(twin_of(check), shared=SharedRuns())
    options = twin.subject.options
    settings = {**options.inductor_config, _SETTING: False}
    compiler = twin.compiler(dataclasses.replace(options, inductor_config=settings))
    with compiler.active():
        report = twin.run_compiled(compiler).kernels
    if finding := report.finding:
        sentence = f"{_OWN_GENERATOR}, {finding.sentence}"
        return with_finding(result, dataclasses.replace(finding, sentence=sentence))
    losses = [note for note in report.notes if note not in result.notes]
    if report.coverage is not None and report.coverage < (result.kernel_coverage or 1):
        losses.append(f"{as_percent(report.coverage)} of the kernel calls were checked")
    notes = (f"{_OWN_GENERATOR}, {loss}" for loss in losses)
    return dataclasses.replace(result, notes=[*result.notes, *notes])


def _flaw_of(call: _RandomCall, exact: torch.Tensor) -> str | None:
    with compiler_state.fresh_compiler({_SETTING: False}, None), torch.no_grad():
        compiled = torch.compile(call.draw_twice)
        parts = [*invoke(compiled, ()), invoke(compiled, ())[0]]
    drawn = torch.cat(parts).cpu().double()
    dtype, name = parts[0].dtype, str(parts[0].dtype).removeprefix("torch.")
    given = named_arguments(call.operator, call.args, call.kwargs)
    bounds = _RANGES[operators.family_of(call.operator)](given)
    # The bounds themselves are rounded to the dtype.
    bounds = bounds.rounded_to(dtype) if dtype.is_floating_point else bounds
    rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    # A range may be empty, as in uniform_(1, 1).
    stray = bounds.why_not_held(drawn) if bounds.low < bounds.high else None
    if flaw := stray or why_not_alike(drawn, exact, rounding):
        return f"in {name} {flaw}"
    if dependence := strongest_dependence(drawn):
        distance, strength = dependence
        whose = "two calls" if distance % _SAMPLE == 0 else f"positions {distance} apart"
        return f"in {name} draws numbers with a correlation of {strength:.2f} between {whose}"
    return None


def _enlarged(arg: Any) -> Any:
    """A size becomes that of a sample, and a tensor a sample of its median."""
    if isinstance(arg, torch.Tensor):
        has_median = arg.numel() and arg.is_floating_point()
        typical = arg.detach().median().nan_to_num() if has_median else arg.new_ones(())
        return typical.expand(_SAMPLE).clone()
    return [_SAMPLE] if isinstance(arg, list | tuple) else arg
