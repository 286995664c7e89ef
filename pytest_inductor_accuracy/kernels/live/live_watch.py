"""Follows one call of a wrapper as `Watch` does, but can neither end nor disturb the job."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ...tensors.copies.copier import Copier
from ...tensors.eager_internals import apart_from_the_job, plain_eager, tree_leaves, tree_map_only
from .. import room
from ..graph_plan import Step
from ..losses import Losses
from ..outcomes import Outcomes
from ..rivals import Rival
from ..watching import memory
from ..watching.kernel_call import KernelCall
from ..watching.loaded_graph import Graph
from ..watching.tally import Tally
from ..watching.watch import Watch
from ..wrapper import Bystander, Scope, sizes_in
from .non_finite import Birth, Trail


class LiveWatch(Watch):
    """Any kernel may turn out wrong, and will not run again. So each keeps its inputs."""

    def __init__(
        self,
        graph: Graph,
        args: list[Any],
        tally: Tally,
        losses: Losses,
        outcomes: Outcomes,
        has_guards: bool,
    ) -> None:
        super().__init__(graph, args, tally, losses, outcomes)
        self._has_guards = has_guards
        self._trail = Trail(graph.plan)
        # Where the NaNs and infinities that the function returns began, by their memory.
        self.births: dict[int, Birth] = {}

    def allocated(self, buffer: torch.Tensor) -> torch.Tensor:
        return super().allocated(buffer) if self._has_guards else buffer

    def after(self, step: int, scope: Scope) -> None:
        super().after(step, scope)
        self._trail.pass_through(self._plan.steps[step])

    def returning(self, outputs: Any, scope: Scope) -> Any:
        lasting = (each for each in self._trail.births if each in self._plan.lasting)
        spoilt = {each: memory.address_of(self._contents.buffer(each, scope)) for each in lasting}
        leaves = tree_leaves(outputs)
        addresses = list(map(memory.address_of, leaves))
        super().returning(outputs, scope)
        moved = dict(zip(addresses, map(memory.address_of, leaves), strict=True))
        for content, address in spoilt.items():
            self.births.setdefault(moved.get(address, address), self._trail.births[content])
        return outputs

    def _variables_for_a_replay(self, step: Step, scope: Scope) -> dict[str, Any]:
        """Only what the kernel will overwrite is copied."""
        named = self._graph.named_in(step, scope)
        named = tree_map_only(torch.Tensor, torch.Tensor.detach, named)
        written = {memory.address_of(scope[name]) for name in step.changes if name in scope}
        changing = {
            name: each for name, each in named.items() if memory.address_of(each) in written
        }
        return {**sizes_in(scope), **named, **Copier().copy(changing)}

    def _judge(self, step: Step, scope: Scope, rival: Rival | None = None) -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            return super()._judge(step, scope, rival)
        with room.on_the_host():
            return super()._judge(step, scope, rival)

    def _passed(self, call: KernelCall) -> None:
        self._trail.follow(call)


class Shield:
    """An observer around a watch. After an error of ours, it only lets the wrapper finish."""

    replaces_call = False
    outputs = None

    def __init__(
        self,
        watch: LiveWatch,
        on_host: bool,
        after_each: Callable[[], None],
        tell: Callable[[Exception], None],
    ) -> None:
        self.watch = watch
        self.is_given_up = False
        self._on_host, self._after_each, self._tell = on_host, after_each, tell

    def allocated(self, buffer: torch.Tensor) -> torch.Tensor:
        guarded = self._safely(self.watch.allocated, buffer)
        return buffer if guarded is None else guarded

    def before(self, step: int, scope: Scope) -> None:
        self._safely(self.watch.before, step, scope)

    def after(self, step: int, scope: Scope) -> None:
        self._safely(self.watch.after, step, scope)

    def returning(self, outputs: Any, scope: Scope) -> Any:
        self._safely(self.watch.returning, outputs, scope)
        if self.is_given_up:
            with apart_from_the_job(), plain_eager():
                memory.release(tree_leaves(outputs), [])
        return outputs

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        if self.is_given_up:
            return None
        try:
            with apart_from_the_job(), room.on_the_host(self._on_host):
                result = action(*args)
                self._after_each()
                return result
        except Exception as error:
            self.is_given_up = True
            self._tell(error)
            return None


@dataclasses.dataclass
class PartitionObserver(Bystander):
    """For a function that holds some of the steps of the one that calls it."""

    caller: Shield

    def before(self, step: int, scope: Scope) -> None:
        self.caller.before(step, scope)

    def after(self, step: int, scope: Scope) -> None:
        self.caller.after(step, scope)
