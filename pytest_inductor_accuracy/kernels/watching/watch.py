"""Follows one call of a generated wrapper, and checks each kernel as soon as it has run."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...core.boundary import called_back
from ...core.errors import FaultyLaunch
from ...core.failure import Failure, FailureKind, name_of_group
from ...tensors.copies.copier import Copier
from ...tensors.eager_internals import plain_eager, tree_leaves
from ...tensors.leaves import tensors_in
from ..definitions import philox
from ..describing import KernelWork, Replay, describe_place, describe_result, origins_of
from ..evaluation import apply, needed_for
from ..folding import fold
from ..graph_plan import Holder, Operation, Ref, Role, Step
from ..losses import Losses, Uncheckable
from ..outcomes import Outcome, Outcomes
from ..report import KernelFault
from ..rivals import Offers, Rival, agree
from ..wrapper import Scope, sizes_in, source_of
from . import memory
from .checksums import checksum
from .contents import Contents, expression_of
from .handover import Handover
from .judging import BufferAssessment
from .kernel_call import KernelCall
from .loaded_graph import Graph
from .tally import Tally


class Watch:
    """A `wrapper.Observer`.

    Once something is wrong, later kernels are no longer judged. Their buffers are still guarded,
    so that a stray write does not crash the run.
    """

    replaces_call = False
    outputs = None

    def __init__(
        self, graph: Graph, args: list[Any], tally: Tally, losses: Losses, outcomes: Outcomes
    ) -> None:
        self._graph, self._plan, self._tally, self._losses = graph, graph.plan, tally, losses
        self._outcomes = outcomes
        tally.plans_run[graph.plan] = None
        self._contents = Contents(graph, args)
        self._offers = Offers()
        self._known: dict[str, Any] | None = None
        self._checksums: list[Any] = []
        self._saved: dict[str, Any] = {}
        self._handover: Handover | None = None
        # The outcomes of collectives that the wrapper has yet to wait for.
        self._awaited: list[Outcome] = []
        self._steps_unseen = dict(enumerate(self._plan.steps))

    @called_back()
    def allocated(self, buffer: torch.Tensor) -> torch.Tensor:
        try:
            with plain_eager():
                return memory.guarded(buffer)
        except RuntimeError as error:  # A card may have no room for the guard zones.
            self._losses.add("the bounds of some buffers", error)
            return buffer

    @called_back()
    def before(self, step: int, scope: Scope) -> None:
        self._known = self._handover = None
        coming = self._plan.steps[step]
        has_inputs = self._carefully(self._take_inputs, coming, scope)
        has_arguments = has_inputs and self._is_handed_over(coming)
        if has_arguments and not self._carefully(self._check_arguments, coming, scope):
            self._known = None
        self._offers.open()
        self._tally.report_launch = functools.partial(self._report_launch, coming)

    @called_back()
    def after(self, step: int, scope: Scope) -> None:
        rivals, self._tally.report_launch = self._offers.close(), None
        if not self._tally.finding:
            ran = self._steps_unseen.pop(step)
            actions = (self._inspect_guards, self._keep_results, self._judge, self._keep_outcome)
            done = [self._carefully(action, ran, scope) for action in actions]
            done.append(self._carefully(self._judge_rivals, ran, scope, rivals))
            is_checked = all(done) and self._known is not None and ran.is_complete
            self._count(ran, is_checked or self._tally.finding is not None)
        self._known, self._handover, self._saved = None, None, {}
        self._contents.forget(step)

    @called_back()
    def returning(self, outputs: Any, scope: Scope) -> Any:
        # Some calls may not have been found in the wrapper.
        for step in () if self._tally.finding else self._steps_unseen.values():
            self._count(step, checked=False)
        if not self._carefully(self._inspect_lasting, scope) and not self._tally.finding:
            self._count(Step("", generated=True), checked=False)
        if self._plan.is_subgraph:  # Its caller may have other views of the same memory.
            return outputs
        others = [value for value in scope.values() if isinstance(value, torch.Tensor)]
        with plain_eager():
            memory.release([tensor for _, tensor in tensors_in(outputs)], others)
        return outputs

    def _is_handed_over(self, step: Step) -> bool:
        """Whether it calls a custom operator, a collective or a random operator."""
        return bool(step.given) and not self._is_delegated(step)

    def _is_delegated(self, step: Step) -> bool:
        return step.given is not None and self._plan.operations[step.given].role is Role.DELEGATED

    def _count(self, step: Step, checked: bool) -> None:
        if not self._is_delegated(step):  # The kernels of a subgraph count for themselves.
            self._tally.count(step, checked)

    def _carefully(self, action: Any, *args: Any) -> bool:
        """Whether the action succeeded. An error in it lowers the coverage, and fails no kernel."""
        if self._tally.finding:
            return False
        try:
            with plain_eager():
                action(*args)
        except Exception as error:
            self._losses.add("some kernel calls", error)
            return False
        return True

    def _take_inputs(self, step: Step, scope: Scope) -> None:
        self._saved = self._variables_for_a_replay(step, scope)
        contents = self._contents
        sums = self._inspect_contents(step.reads, scope, f"{step.kernel} read it")
        if step.given in self._graph.callers:
            contents.lend(step, sums)
        known = {holder.value: contents.carried[holder] for holder in step.carried}
        for holder in step.inputs:
            if holder.fold:
                known |= {_part(each): contents.buffer(each, scope) for each in holder.contents}
            else:
                known[holder.value] = contents.value(holder, scope)
        # The kernel may overwrite what it reads.
        written = {memory.address_of(scope[name]) for name in step.changes if name in scope}
        known |= {
            name: each.clone() for name, each in known.items() if memory.address_of(each) in written
        }
        self._checksums = [sums.get(each) for holder in step.inputs for each in holder.contents]
        self._checksums += [checksum(contents.carried[holder]) for holder in step.carried]
        self._known = known

    def _variables_for_a_replay(self, step: Step, scope: Scope) -> dict[str, Any]:
        if step.kernel != self._tally.replayed:
            return {}
        return sizes_in(scope) | Copier().copy(self._graph.named_in(step, scope))

    def _inspect_lasting(self, scope: Scope) -> None:
        self._inspect_contents(self._plan.lasting, scope, "it was returned")
        if self._contents.astray and not self._tally.finding:
            raise Uncheckable("a slice was not found in its concatenation")

    def _inspect_contents(
        self, contents: Collection[str], scope: Scope, use: str
    ) -> dict[str, int | None]:
        """Returns their checksums, which must be those that their steps left."""
        sums = self._contents.checksums(contents)
        for content in contents:
            if damage := self._contents.damage(content, sums, scope, use):
                self._report(*damage)
                break
        return sums

    def _inspect_guards(self, step: Step, scope: Scope) -> None:
        for variable, value in self._graph.named_in(step, scope).items():
            if where := memory.trespass(value):
                replay = Replay(step, self._saved)
                summary = f"writes out of bounds, {where} of {variable}"
                self._report(step, FailureKind.STRAY_WRITE, variable, summary, replay)
                return

    def _report_launch(self, step: Step, fault: FaultyLaunch) -> None:
        kind, argument = fault.failure.kind, fault.failure.tensor or ""
        self._report(step, kind, argument, fault.summary, Replay(step, self._saved))

    def _check_arguments(self, step: Step, scope: Scope) -> None:
        call = self._call(step, scope)
        values = dict(call.evaluate(step.arguments, apply))
        evaluate = functools.partial(self._graph.evaluate, scope=scope)
        self._handover = Handover(step, self._plan.operations[str(step.given)], values, evaluate)
        for name, value, passed, asked in self._handover.differences():
            evidence = f"it gets {_brief(passed)}, and the graph has {_brief(asked)}"
            if value and _brief(passed) == _brief(asked):
                wrong = self._tally.judge_of(call)({value: passed}, call.evaluate, True, True).wrong
                if wrong is None:
                    continue
                evidence = describe_result(wrong, name)[2]
            kind, summary = FailureKind.WRONG_ARGUMENT, f"is given a wrong argument {name}"
            self._report(step, kind, name, summary, None, evidence, [str(step.given)])
            return

    def _keep_outcome(self, step: Step, scope: Scope) -> None:
        if self._is_delegated(step):
            arrived = {memory.address_of(scope[name]) for name in step.changes if name in scope}
            for outcome in list(self._awaited):
                if arrived & set(
                    map(memory.address_of, tree_leaves((outcome.result, outcome.written)))
                ):
                    self._awaited.remove(outcome)
                    outcome.take_copies()
        if (handover := self._handover) is None:
            return
        operation = self._plan.operations[str(step.given)]
        if (place := self._outcomes.place_for(operation, handover.args)) is not None:
            place.append(outcome := handover.outcome(self._returned(step, scope)))
            if handover.is_under_way:
                self._awaited.append(outcome)
            else:
                outcome.take_copies()

    def _returned(self, step: Step, scope: Scope) -> Any:
        returned: Any = scope.get(str(step.returned))
        return returned[1] if step.kernel.endswith("run_and_save_rng_state") else returned

    def _call(self, step: Step, scope: Scope) -> KernelCall:
        """As yet without its results."""
        known, operations = dict(self._known or {}), []
        for holder in step.inputs:
            if how := holder.fold:
                names, whole = tuple(map(_part, how.parts)), self._plan.operations[holder.value]
                divisor = holder.divisor and self._graph.evaluate(holder.divisor, scope)
                args = ([*map(Ref, names)], how.reduction, how.result, how.ndim, divisor)
                definition = Operation(whole.name, Role.ARITHMETIC, fold, (*args, whole.dtype))
                operations.append(dataclasses.replace(definition, inputs=names, dtype=whole.dtype))
        for operation in map(self._plan.operations.__getitem__, step.operations):
            if operation.size is None:
                operations.append(operation)
            else:
                known[operation.name] = self._graph.evaluate(operation.size, scope)
        return KernelCall(step, operations, known, {}, ())

    def _judge(self, step: Step, scope: Scope, rival: Rival | None = None) -> None:
        if self._known is None or not step.results:
            return
        call = self._call(step, scope)
        known = call.known
        sizes = [value for value in known.values() if not isinstance(value, torch.Tensor)]
        left = {} if rival else self._contents.left
        sums = [
            left[c] if c in left else checksum(self._contents.written(c, scope))
            for c in step.writes
        ]
        if step.given:
            known[step.given] = self._returned(step, scope)
            sums += map(checksum, tree_leaves(known[step.given]))
        results = {h: self._contents.value(h, scope, afresh=True) for h in step.results}
        call = dataclasses.replace(
            call, results=results, checksums=(*self._checksums, *sizes, *sums)
        )
        if wrong := self._tally.judge_call(call, is_rival=rival is not None):
            self._report_result(step, scope, *wrong, rival)
            self._keep_work(call, wrong[0])
        elif rival is None:
            self._passed(call)

    def _keep_work(self, call: KernelCall, wrong: Holder) -> None:
        tally, operations = self._tally, needed_for(call.operations, [wrong.value])
        work = KernelWork.kept(
            operations, call.known, tally.given_multiplier, tally.given_precision
        )
        tally.finding = tally.finding and dataclasses.replace(tally.finding, work=work)

    def _passed(self, call: KernelCall) -> None:
        """For a subclass that looks further at a call which is right."""

    def _judge_rivals(self, step: Step, scope: Scope, rivals: Sequence[Rival]) -> None:
        judged = {content for holder in step.results for content in holder.contents}
        others = [content for content in step.writes if content not in judged] if rivals else []
        usual = {content: self._contents.written(content, scope).clone() for content in others}
        try:
            for rival in rivals:
                with rival.in_place():
                    finished = self._graph.finish_again(step, scope)
                    self._judge(step, finished, rival)
                    self._hold_to_the_first(step, finished, rival, usual)
                if self._tally.finding:
                    break
        finally:
            if rivals:  # Those statements may write in place.
                self._graph.finish_again(step, scope)

    def _hold_to_the_first(
        self, step: Step, scope: Scope, rival: Rival, usual: dict[str, torch.Tensor]
    ) -> None:
        """For results without a reference. Later kernels see only the first configuration's."""
        named = self._graph.named_in(step, scope).values()
        dtypes = [self._tally.given_precision, *(getattr(each, "dtype", None) for each in named)]
        for content, first in usual.items():
            if self._tally.finding or agree(self._contents.written(content, scope), first, dtypes):
                continue
            variable = self._plan.variables[content]
            summary = f"leaves other values in {variable} when launched with {rival.name}"
            if step.given:  # Its author may mean that, as with one partial sum for each block.
                raise Uncheckable(f"kernel {step.kernel} {summary}")
            summary += " than with its first configuration"
            self._report(step, FailureKind.WRONG_KERNEL, variable, summary)

    def _keep_results(self, step: Step, scope: Scope) -> None:
        is_complete = self._handover and not self._handover.is_under_way
        is_settled = step.results or is_complete or self._is_delegated(step)
        self._contents.keep(step, scope, bool(is_settled))

    def _report_result(
        self,
        step: Step,
        scope: Scope,
        holder: Holder,
        assessment: BufferAssessment,
        rival: Rival | None,
    ) -> None:
        buffers = {
            self._plan.variables[c]: self._contents.written(c, scope) for c in holder.contents
        }
        variable = self._plan.variables[holder.content]
        parts = buffers if holder.fold else None
        kind, summary, evidence = describe_result(assessment, variable, parts)
        summary += f", when launched with {rival.name}" if rival else ""
        if step.carried and not self._graph.unchecked.isdisjoint(step.reads):
            evidence += "\nit reads an unchecked result of an earlier kernel, which may be at fault"
        ran = [self._plan.operations[name] for name in step.operations]
        operations = [each.name for each in needed_for(ran, [holder.value])] or [holder.value]
        replay = Replay(step, self._saved, expression_of(holder, list(buffers)), assessment)
        self._report(step, kind, variable, summary, replay, evidence, operations)
        if self._tally.finding and any(each.target in philox.DEFINITIONS.values() for each in ran):
            device = buffers[variable].device
            self._tally.finding = dataclasses.replace(self._tally.finding, drew_on=device)

    def _report(
        self,
        step: Step,
        kind: FailureKind,
        buffer: str,
        summary: str,
        replay: Replay | None = None,
        evidence: str = "",
        operations: Collection[str] = (),
    ) -> None:
        """`operations` are those behind a wrong result."""
        tally = self._tally
        origins = origins_of(self._plan, operations or step.operations)
        operator = name_of_group(each.operator for each in origins) if operations else None
        when = ", in the backward pass" * self._plan.backward
        if tally.step:
            when += f"{' of' if when else ', on'} {tally.step_name} {tally.step}"
        tally.finding = KernelFault(
            Failure(kind, buffer, tally.step, step.kernel, operator, kernel_fault=kind),
            f"kernel {step.kernel} {summary}{when}",
            f"{evidence}\n{describe_place(step, origins)}".strip(),
            source_of(self._graph.module),
            replay if self._saved else None,
            replay.assessment.values if replay and replay.assessment else (),
        )


def _part(content: str) -> str:
    """A name for partial results, which no value of the graph has."""
    return f"parts in {content}"


def _brief(value: Any) -> str:
    is_tensor = isinstance(value, torch.Tensor)
    return f"a {value.dtype} tensor of shape {list(value.shape)}" if is_tensor else repr(value)
