"""Makes a call that is not checked, and looks for a NaN or an infinity in what it returns.

On the CPU, a call that gives one is made again with its kernels checked, if that can have no side
effect. An accelerator is not made to wait, so its outputs are read later, many calls at a time.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...tensors.eager_internals import apart_from_the_job, has_modes, plain_eager
from ..graph_plan import Role
from ..watching.memory import address_of
from .checked_call import CheckedCall
from .live_graph import LiveGraph
from .non_finite import Worst, worst_in
from .score import Score

Call = Callable[[list[Any]], Any]

# Inputs that a graph writes to are copied before each call, if they have at most this many bytes.
_MOST_COPIED = 1 << 20
_MOST_INQUIRIES = 3
_CALLS_PER_READING = 256
_SCREENED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_NOT_REPEATABLE = {Role.FOREIGN, Role.UNKNOWN}
# On a storage that a forward graph keeps for its backward graph: a `_Kept`.
_MADE_BY = "accuracy_made_by"


@dataclass(frozen=True)
class _Recipe:
    """What it takes to make a call again."""

    call: Call
    args: list[Any]
    random_state: torch.Tensor | None

    @contextlib.contextmanager
    def with_its_draws(self) -> Iterator[None]:
        if self.random_state is None:
            yield
            return
        now = torch.get_rng_state()
        torch.set_rng_state(self.random_state)
        try:
            yield
        finally:
            torch.set_rng_state(now)


@dataclass(frozen=True)
class _Kept:
    """A backward graph frees and overwrites what its forward graph kept. This makes it again."""

    forward: _Recipe
    # Among the forward graph's outputs: the position of the tensor that carries this, and those of
    # all that only the backward graph sees.
    position: int
    private: list[int]


class UncheckedCalls:
    def __init__(self) -> None:
        self._unread: list[tuple[torch.Tensor, LiveGraph, Score, int]] = []

    def run(self, graph: LiveGraph, score: Score, call: Call, args: list[Any]) -> Any:
        if graph.name in score.non_finite or graph.inquiries >= _MOST_INQUIRIES:
            return call(args)
        recipe = kept = None
        try:
            with apart_from_the_job() if has_modes() else contextlib.nullcontext():
                recipe, kept = _recipe_for(graph, call, args)
        except Exception as error:
            _give_up(graph, score, error)
        outputs = call(args)
        try:
            with apart_from_the_job() if has_modes() else contextlib.nullcontext():
                self._look_at(graph, score, outputs, recipe, kept)
        except Exception as error:
            _give_up(graph, score, error)
        return outputs

    def _look_at(
        self,
        graph: LiveGraph,
        score: Score,
        outputs: Any,
        recipe: _Recipe | None,
        kept: tuple[int, _Kept] | None,
    ) -> None:
        number, total, on_cards = score.counters[graph.name].calls, 0.0, []
        visible = graph.visible(outputs)
        for each in visible:
            if (
                type(each) is torch.Tensor
                and each.dtype in _SCREENED
                and each.layout is torch.strided
            ):
                if _is_read_at_once(each):
                    total += each.sum().item()
                elif each.numel():
                    on_cards.append(each)
        if on_cards:
            self._note_for_later(graph, score, number, on_cards)
        elif math.isfinite(total) or not _is_news(worst := worst_in(visible), graph):
            if recipe and graph.plan.visible and not graph.plan.backward:
                _leave_recipe(graph, recipe, outputs)
        else:
            _inquire(graph, score, number, worst, recipe, kept)

    def _note_for_later(
        self, graph: LiveGraph, score: Score, number: int, outputs: list[torch.Tensor]
    ) -> None:
        same_card = (each.detach() for each in outputs if each.device == outputs[0].device)
        largest = torch.nn.utils.get_total_norm(same_card, math.inf)
        self._unread.append((largest, graph, score, number))
        if len(self._unread) >= _CALLS_PER_READING:
            self.read()

    def read(self) -> None:
        """Waits for the accelerators."""
        unread, self._unread = self._unread, []
        for largest, graph, score, number in unread:
            size = largest.item()
            worst = Worst.NAN if math.isnan(size) else Worst(math.isinf(size))
            if _is_news(worst, graph) and graph.name not in score.non_finite:
                _inquire(graph, score, number, worst, None, None)


def _is_read_at_once(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _is_news(worst: Worst, graph: LiveGraph) -> bool:
    return worst > (Worst.INFINITY if graph.gives_infinities else Worst.FINITE)


def _give_up(graph: LiveGraph, score: Score, error: Exception) -> None:
    graph.inquiries = _MOST_INQUIRIES
    score.add_error(error)
    score.changed()


def _recipe_for(
    graph: LiveGraph, call: Call, args: list[Any]
) -> tuple[_Recipe | None, tuple[int, _Kept] | None]:
    """For a backward graph, also where among its arguments the forward graph's recipe was."""
    if graph.roles & _NOT_REPEATABLE or not graph.is_on_the_host:
        return None, None
    again, kept = list(args), None
    if graph.plan.backward and (graph.source is None or graph.source.keeps_tensors is not False):
        if (kept := _find_recipe(args)) is None:
            return None, None
        for position in kept[1].private:
            again[position - kept[1].position + kept[0]] = None
    if graph.updated:
        if sum(args[at].untyped_storage().nbytes() for at in graph.updated) > _MOST_COPIED:
            return None, None
        for at in graph.updated:
            again[at] = args[at].detach().clone(memory_format=torch.preserve_format)
            if again[at].stride() != args[at].stride():
                return None, None
    state = torch.get_rng_state() if Role.RANDOM in graph.roles else None
    return _Recipe(call, again, state), kept


def _leave_recipe(graph: LiveGraph, recipe: _Recipe, outputs: Any) -> None:
    """It then lives as long as the backward pass may come, and no longer."""
    if graph.private_outputs is None:
        shared = set(map(address_of, (*recipe.args, *graph.visible(outputs))))
        graph.private_outputs = [
            position
            for position, each in enumerate(outputs)
            if type(each) is torch.Tensor
            and each.numel()
            and position > max(graph.plan.visible or ())
            and address_of(each) not in shared
        ]
        if source := graph.source:
            source.keeps_tensors = source.keeps_tensors or bool(graph.private_outputs)
    if private := graph.private_outputs:
        setattr(outputs[private[0]].untyped_storage(), _MADE_BY, _Kept(recipe, private[0], private))


def _find_recipe(args: list[Any]) -> tuple[int, _Kept] | None:
    for position, arg in enumerate(args):
        is_plain = type(arg) is torch.Tensor and arg.layout is torch.strided
        if is_plain and (kept := vars(arg.untyped_storage()).pop(_MADE_BY, None)):
            return position, kept
    return None


def _inquire(
    graph: LiveGraph,
    score: Score,
    number: int,
    worst: Worst,
    recipe: _Recipe | None,
    kept: tuple[int, _Kept] | None,
) -> None:
    graph.inquiries += 1
    if recipe is not None:
        with apart_from_the_job(), plain_eager():
            args = list(recipe.args)
            if kept is not None:
                args = _with_kept_tensors(args, *kept)
            with recipe.with_its_draws():
                again = CheckedCall(graph, score, number).run(recipe.call, args)
        if score.non_finite or score.finding or worst_in(graph.visible(again)) is worst:
            return
    why = "when it was made again, it did not" if recipe else "that call was not checked"
    score.non_finite[graph.name] = (
        f"{worst} came out of call {number} of {graph.name}; {why}. "
        f"To have the kernel named, run the job again with `every` at {number}"
    )
    score.counters[graph.name].is_wanted = True
    score.changed()


def _with_kept_tensors(args: list[Any], found_at: int, kept: _Kept) -> list[Any]:
    """The backward graph takes them in the order in which the forward graph gives them."""
    with kept.forward.with_its_draws():
        outputs = kept.forward.call(list(kept.forward.args))
    for position in kept.private:
        args[position - kept.position + found_at] = outputs[position]
    return args
