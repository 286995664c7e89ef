"""Makes a call that is not checked, and looks for a NaN or an infinity in what it leaves.

On the CPU, a call that gives one is made again with its kernels checked, if that can have no side
effect. An accelerator is not made to wait, so its outputs are read later, many calls at a time.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...tensors.eager_internals import apart_from_the_job, has_modes, plain_eager
from .checked_call import CheckedCall
from .live_graph import LiveGraph
from .non_finite import Worst, worst_in
from .repeating import Call, Repetition, is_small, leave_for_backward, repetition_of
from .score import Score

# For one graph, how often a call that gives a NaN is looked into. The same goes for infinities.
_MOST_INQUIRIES = 3
_CALLS_PER_READING = 256
_SCREENED = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class UncheckedCalls:
    def __init__(self) -> None:
        self._unread: list[tuple[torch.Tensor, LiveGraph, Score, int]] = []

    def run(self, graph: LiveGraph, score: Score, call: Call, args: list[Any]) -> Any:
        if not _is_news(Worst.NAN, graph, score):
            return call(args)
        repetition, updated = None, []
        try:
            with apart_from_the_job() if has_modes() else contextlib.nullcontext():
                repetition = repetition_of(graph, call, args)
                updated = [args[at] for at in graph.updated]
        except Exception as error:
            _give_up(graph, score, error)
        outputs = call(args)
        try:
            with apart_from_the_job() if has_modes() else contextlib.nullcontext():
                results = graph.visible(outputs)
                # A large one, such as a cache, is read only if the graph gives nothing else.
                if updated and (is_small(updated) or not any(map(torch.is_tensor, results))):
                    results += [each.detach() for each in updated]
                if not self._finds_news(graph, score, results, repetition) and repetition:
                    leave_for_backward(graph, repetition, outputs)
        except Exception as error:
            _give_up(graph, score, error)
        return outputs

    def _finds_news(
        self, graph: LiveGraph, score: Score, results: Sequence[Any], repetition: Repetition | None
    ) -> bool:
        number, worst, on_cards = score.counters[graph.name].calls, Worst.FINITE, []
        for position, each in enumerate(results):
            if type(each) is not torch.Tensor or each.dtype not in _SCREENED or each.is_sparse:
                continue
            may_be_infinite = position in graph.masks
            if not _is_read_at_once(each):
                on_cards += [each.detach()] * (each.numel() > 0 and not may_be_infinite)
                continue
            total = each.sum().item()
            if math.isnan(total) or (math.isinf(total) and not may_be_infinite):
                found = worst_in([each])
                worst = max(worst, found) if found > may_be_infinite else worst
        if on_cards:
            same_card = (each for each in on_cards if each.device == on_cards[0].device)
            largest = torch.nn.utils.get_total_norm(same_card, math.inf)
            self._unread.append((largest, graph, score, number))
            if len(self._unread) >= _CALLS_PER_READING:
                self.read()
        if is_news := _is_news(worst, graph, score):
            _inquire(graph, score, number, worst, repetition)
        return is_news

    def read(self) -> None:
        """Waits for the accelerators."""
        unread, self._unread = self._unread, []
        for largest, graph, score, number in unread:
            size = largest.item()
            if _is_news(
                worst := Worst.NAN if math.isnan(size) else Worst(math.isinf(size)), graph, score
            ):
                _inquire(graph, score, number, worst, None)


def _is_read_at_once(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _is_news(worst: Worst, graph: LiveGraph, score: Score) -> bool:
    is_known = (graph.name, worst) in score.non_finite
    return bool(worst) and not is_known and graph.inquiries[worst] < _MOST_INQUIRIES


def _give_up(graph: LiveGraph, score: Score, error: Exception) -> None:
    graph.inquiries[Worst.NAN] = _MOST_INQUIRIES
    score.add_error(error)
    score.changed()


def _inquire(
    graph: LiveGraph, score: Score, number: int, worst: Worst, repetition: Repetition | None
) -> None:
    graph.inquiries[worst] += 1
    if repetition is not None:
        checked = CheckedCall(graph, score, number)
        with apart_from_the_job(), plain_eager():
            repetition.make(checked.run)
        if score.finding or checked.worst >= worst:
            return
    why = "when it was made again, it did not" if repetition else "that call was not checked"
    score.non_finite[graph.name, worst] = (
        f"{worst} came out of call {number} of {graph.name}; {why}. "
        f"To have the kernel named, run the job again with `every` at {number}"
    )
    score.counters[graph.name].is_wanted = True
    score.changed()
