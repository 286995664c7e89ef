"""A graph that Dynamo captured in a watched job, and the check of its rewrites.

That check needs the backward graph, which torch compiles only when the job first calls it. So it
waits for the end of that backward pass. If none comes, only the forward graph is checked.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compiler.patching import misfit
from ...compiler.running_job import has_compiled_autograd, is_capturing
from ...tensors.devices import open_device
from ...tensors.eager_internals import (
    apart_from_the_job,
    in_transform,
    own_autograd,
    plain_eager,
    tree_leaves,
)
from ...tensors.precision import autocast_around
from ...tensors.subclasses import is_freed
from .. import room
from ..graph_plan import GraphPlan
from ..losses import REWRITES, Losses, Uncheckable
from ..outcomes import Outcomes
from ..placing import describe_rewrite
from ..report import KernelFault
from ..rewrites import Capture, Rewrites
from .built_in_tensors import WRITES_TO_THEM, ReadOnly, versions_in
from .call_counter import positions_of_sizes
from .score import GraphName, LiveLosses, Score

# After this many further calls, a backward pass is no longer waited for.
_PATIENCE = 500
# Once it is clear that none will come, no more of the job's weights than this are kept alive.
_MOST_BYTES_HELD = 1 << 26


class _Sign:
    """It hangs on a node of the job's autograd graph, and so dies with that."""


@dataclasses.dataclass
class _Waiting:
    capture: Capture
    score: Score
    # Of its arguments, and of the tensors that are built into the graph, before the call.
    forms: list[Any]
    versions: list[int | None]
    has_written: bool = False
    sign_of_backward: Callable[[], _Sign | None] = lambda: None


def _weights(args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for arg in args if isinstance(arg, torch.nn.Parameter)]


def _forms(args: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device, is_freed(x)) for x in _weights(args)]


class SourceGraph:
    def __init__(
        self, name: GraphName, module: torch.fx.GraphModule, substitute: Callable[..., Any]
    ) -> None:
        self.name = name
        self.outcomes = Outcomes()
        # The generated code of the graphs that Inductor has made of it.
        self.modules: dict[GraphPlan, Any] = {}
        self.has_hidden_part = False
        self.is_checked = False
        # Whether its call came through our hook. If not, its kernels would run on wide tensors.
        self.is_seen = False
        # Whether the forward graph makes tensors for the backward graph alone. None if unknown.
        self.keeps_tensors: bool | None = None
        self._has_run_backward = False
        self._awaits_backward = True
        self._module, self._substitute = module, substitute
        self._positions: list[int] | None = None
        self._sizes: set[tuple[int, ...]] = set()
        self._most_sizes = 1
        self._waiting: list[_Waiting] = []
        self._coming: _Waiting | None = None
        self._calls_waited = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting or self._coming)

    @property
    def is_due(self) -> bool:
        """Whether no backward pass is to be expected any more."""
        is_over = not any(each.sign_of_backward() for each in self._waiting)
        return not self._coming and (is_over or self._calls_waited > _PATIENCE)

    @property
    def latest_capture(self) -> Capture | None:
        waiting = self._coming or next(reversed(self._waiting), None)
        return waiting.capture if waiting else None

    def call_comes(self, compiled: Any, args: Sequence[Any], score: Score) -> None:
        self._calls_waited += 1
        if len(self._sizes) >= self._most_sizes:
            return
        if self._positions is None:
            self._positions = positions_of_sizes(args)
        sizes = tuple(args[at] for at in self._positions)
        if sizes in self._sizes or in_transform() or is_capturing():
            return
        self._sizes.add(sizes)
        self.is_seen = False
        autocast = autocast_around(args)
        capture = Capture(self._module, compiled, args, torch.is_grad_enabled(), autocast=autocast)
        self._most_sizes = capture.most_sizes if sizes else 1
        losses = LiveLosses()
        try:
            with apart_from_the_job(), own_autograd(), plain_eager(), room.sparing_the_job():
                if any(isinstance(arg, list) for arg in args):
                    raise Uncheckable("it is a backward pass that compiled autograd has captured")
                kept = capture.kept()
                self._coming = _Waiting(kept, score, _forms(kept.args), versions_in(self._module))
        except Exception as error:
            losses.add(REWRITES, error)
        score.add_losses(losses)
        self.outcomes.room += 1
        self._calls_waited = 0

    def call_has_given(self, outputs: Any) -> None:
        waiting, self._coming = self._coming, None
        if waiting is None:
            return
        waiting.has_written = versions_in(self._module) != waiting.versions
        self._waiting.append(waiting)
        nodes: list[Any] = [getattr(each, "grad_fn", None) for each in tree_leaves(outputs)]
        if not (any(nodes) and waiting.capture.grad_enabled and self._awaits_backward):
            return
        waiting.sign_of_backward = weakref.ref(sign := _Sign())
        for node in filter(None, nodes):
            node.metadata[__name__, id(sign)] = sign
        held = sum(each.numel() * each.element_size() for each in _weights(waiting.capture.args))
        if held > _MOST_BYTES_HELD:
            weakref.finalize(sign, self._let_go, id(waiting)).atexit = False

    def _let_go(self, waiting: int) -> None:
        """The job may be about to delete its model. So the next call is checked, and at once."""
        if waiting in map(id, self._waiting):
            self._waiting = [each for each in self._waiting if id(each) != waiting]
            self._awaits_backward = False
            self._sizes.clear()

    def backward_runs(self) -> None:
        if not (self._has_run_backward or self._waiting):  # It was checked without gradients.
            self._sizes.clear()
        self._has_run_backward = self._awaits_backward = True

    def check_rewrites(self) -> None:
        queue, self._waiting, self._coming = self._waiting, [], None
        while queue:
            waiting = queue.pop(0)
            try:
                self._check(waiting)
            except Exception as error:
                waiting.score.add_error(error)
            waiting.score.changed()
        self.outcomes.clear()

    def _check(self, waiting: _Waiting) -> None:
        with_gradients = self._has_run_backward and not has_compiled_autograd()
        capture = dataclasses.replace(waiting.capture, with_gradients=with_gradients)
        score, losses = waiting.score, LiveLosses()
        try:
            if waiting.has_written:
                raise Uncheckable(WRITES_TO_THEM)
            if _forms(capture.args) != waiting.forms:
                raise Uncheckable("its weights were moved or freed before a backward pass came")
            if self.has_hidden_part:
                raise Uncheckable("a part of it could not be watched")
            if not self.is_seen:
                raise misfit("the call of a compiled graph did not come through our hook")
            finding = None if score.finding else self._wherever_there_is_room(capture, losses)
        except Exception as error:
            losses.add(REWRITES, error)
        else:
            self.is_checked = True
            score.rewritten.add(self.name.number)
            if finding:
                sentence = f"{finding.sentence}, in {self.name}"
                kept = capture if score.keeps_graphs else None
                score.finding = dataclasses.replace(finding, sentence=sentence, captured=kept)
                self._sizes.clear()  # A later stretch of watching must find it too.
        score.add_losses(losses)

    def _wherever_there_is_room(self, capture: Capture, losses: Losses) -> KernelFault | None:
        kinds = {arg.device.type for arg in capture.args if isinstance(arg, torch.Tensor)}
        with (
            apart_from_the_job(),
            own_autograd(),
            room.sparing_the_job(),
            contextlib.ExitStack() as undo,
        ):
            if (read_only := ReadOnly(self._module)).is_needed:
                undo.enter_context(read_only)
            # Nothing here draws, but DTensor moves a card's generator on as if it had.
            for kind in kinds - {"cpu", "meta"}:
                undo.enter_context(open_device(kind).restoring_generators())
            for kind in kinds - {"meta"}:
                undo.callback(open_device(kind).release_memory)
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._compare(capture, losses)
            with room.on_the_host():
                return self._compare(capture, losses)

    def _compare(self, capture: Capture, losses: Losses) -> KernelFault | None:
        if capture.grad_enabled and self._agrees_in_less_memory(capture):
            return None
        rewrites = Rewrites(capture, self._substitute, self.outcomes, share_weights=False)
        if difference := rewrites.first_difference(()):
            return describe_rewrite(rewrites, difference, self.modules)
        losses.remark(rewrites.reading.remark)
        return None

    def _agrees_in_less_memory(self, capture: Capture) -> bool:
        substitute = functools.partial(self._substitute, narrows=True)
        try:
            return Rewrites(capture, substitute, self.outcomes, False).agree_in_less_memory()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # torch.func.grad, for one, allows no hooks on what is saved.
            return False
