"""A graph that Dynamo captured in a watched job, and the check of its rewrites.

That check needs the backward graph, which torch compiles only when the job first calls it. So it
waits for the end of that backward pass. If none comes, only the forward graph is checked.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...compiler.running_job import has_compiled_autograd, is_capturing
from ...tensors.devices import open_device
from ...tensors.eager_internals import (
    apart_from_the_job,
    in_transform,
    own_autograd,
    plain_eager,
    tree_leaves,
)
from .. import room
from ..graph_plan import GraphPlan
from ..losses import REWRITES, Losses, Uncheckable
from ..outcomes import Outcomes
from ..placing import describe_rewrite
from ..report import KernelFault
from ..rewrites import Capture, Rewrites, Substitute
from .call_counter import positions_of_sizes
from .score import GraphName, Score

# After this many further calls, a backward pass is no longer waited for.
_PATIENCE = 500


class SourceGraph:
    def __init__(
        self, name: GraphName, module: torch.fx.GraphModule, substitute: Substitute
    ) -> None:
        self.name = name
        self.outcomes = Outcomes()
        # The generated code of the graphs that Inductor has made of it.
        self.modules: dict[GraphPlan, Any] = {}
        self.has_hidden_part = False
        self.is_checked = False
        # Whether the forward graph makes tensors for the backward graph alone. None if unknown.
        self.keeps_tensors: bool | None = None
        self._has_run_backward = False
        self._module, self._substitute = module, substitute
        self._positions: list[int] | None = None
        self._sizes: set[tuple[int, ...]] = set()
        self._most_sizes = 1
        self._waiting: list[tuple[Capture, Score]] = []
        self._calls_waited = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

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
        capture = Capture(self._module, compiled, args, torch.is_grad_enabled())
        self._most_sizes = capture.most_sizes if sizes else 1
        losses = Losses(logs=False)
        try:
            with apart_from_the_job(), own_autograd(), plain_eager(), room.sparing_the_job():
                if any(isinstance(arg, list) for arg in args):
                    raise Uncheckable("it is a backward pass that compiled autograd has captured")
                self._waiting.append((capture.kept(), score))
        except torch.OutOfMemoryError:
            losses.add(REWRITES, Uncheckable("the device has no room for a copy of its inputs"))
        except Exception as error:
            losses.add(REWRITES, error)
        score.add_losses(losses)
        self.outcomes.room += 1
        self._calls_waited = 0

    def call_has_given(self, outputs: Any) -> None:
        leaves = (each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor))
        expects_backward = torch.is_grad_enabled() and any(each.requires_grad for each in leaves)
        is_due = not expects_backward or self._calls_waited > _PATIENCE
        if is_due and not (in_transform() or is_capturing()):
            self.check_rewrites()

    def backward_runs(self) -> None:
        if not (self._has_run_backward or self._waiting):  # It was checked without gradients.
            self._sizes.clear()
        self._has_run_backward = True

    def check_rewrites(self) -> None:
        waiting, self._waiting = self._waiting, []
        while waiting:
            capture, score = waiting.pop(0)
            with_gradients = self._has_run_backward and not has_compiled_autograd()
            capture = dataclasses.replace(capture, with_gradients=with_gradients)
            try:
                self._check(capture, score)
            except Exception as error:
                score.add_error(error)
            score.changed()
        self.outcomes.clear()

    def _check(self, capture: Capture, score: Score) -> None:
        losses = Losses(logs=False)
        try:
            if self.has_hidden_part:
                raise Uncheckable("a part of it could not be watched")
            finding = None if score.finding else self._wherever_there_is_room(capture, losses)
        except Exception as error:
            losses.add(REWRITES, error)
        else:
            self.is_checked = True
            score.rewritten.add(self.name.number)
            if finding:
                sentence = f"{finding.sentence}, in {self.name}"
                score.finding = dataclasses.replace(finding, sentence=sentence)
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
            # Nothing here draws, but DTensor moves a card's generator on as if it had.
            for kind in kinds - {"cpu", "meta"}:
                undo.enter_context(open_device(kind).restoring_generators())
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._compare(capture, losses)
            with room.on_the_host():
                return self._compare(capture, losses)

    def _compare(self, capture: Capture, losses: Losses) -> KernelFault | None:
        rewrites = Rewrites(capture, self._substitute, self.outcomes, share_weights=False)
        if difference := rewrites.first_difference(()):
            return describe_rewrite(rewrites, difference, self.modules)
        losses.remark(rewrites.reading.remark)
        return None
