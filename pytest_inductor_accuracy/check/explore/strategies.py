"""Which variations are tried, and in what order.

Compiling takes most of the time, so a search goes in rounds. Each compiles for one variation,
and then tries others that its graph accepts as it is.
"""

import itertools

from ...core.variation import Call, Variation
from ...tensors.leaves import tensors_in
from ..ranks.agreement import from_each_rank
from ..runs.call_planning import batch_size
from . import candidates
from .changes import PERMUTED
from .search import Budget, Search, count_weights, single
from .sizes import Changes, Sizes, in_turn
from .trials import Bench, Session

# A model gets as many shares of the budget as its operators go into this number, within limits.
_OPERATORS_TO_SHARE = 360
_FEWEST_SHARES, _MOST_SHARES = 4, 12
# The inputs may grow by this factor, or for a model with few weights to this many elements.
_MOST_GROWTH, _BRIEF_GROWTH = 3, 1.6
_FEW_WEIGHTS = 1 << 20
_ELEMENTS_WITH_FEW_WEIGHTS = 1 << 17


def search_thoroughly(bench: Bench) -> Search:
    """For a user's own model. The smaller it is, the more is tried."""
    operators = from_each_rank("the number of operators", bench.plain.counters["calls_captured"])
    shares = _OPERATORS_TO_SHARE // max(1, *operators)
    shares = max(_FEWEST_SHARES, min(_MOST_SHARES, shares))
    elements = _MOST_GROWTH * _input_elements(bench)
    if count_weights(bench) < _FEW_WEIGHTS:
        elements = max(elements, _ELEMENTS_WITH_FEW_WEIGHTS)
    search = Search(bench, Budget(3 * shares, 5 * shares, 2 * shares, elements))
    layouts = candidates.layouts(search.tensors)
    _static_round(search, layouts)
    if search.sizes.axes:
        _symbolic_round(search)
    openings = in_turn(
        map(single, layouts[::2]),
        map(single, _static_sizes(search)),
        map(single, layouts[1::2]),
        list(search.beyond_guards),
    )
    for number, opening in enumerate(dict.fromkeys(openings)):
        _short_round(search, opening, number)
    return search


def search_briefly(bench: Bench) -> Search:
    """For a built-in model, as a suite has many. Each seed draws other variations.

    One graph takes a layout, other sizes and values. A second would take the cell past
    four times its plain cost.
    """
    # A batch of 1 must grow further, since torch takes it for a constant.
    is_single = batch_size(bench.given.calls[0]) == 1
    growth = _MOST_GROWTH if is_single else _BRIEF_GROWTH
    search = Search(bench, Budget(1, 3, 2, int(growth * _input_elements(bench))))
    tensors, draw = search.tensors, search.draw
    # Symbolic heights and widths take several times as long to compile. They get one other size.
    inner = [axis for axis in search.sizes.axes if all(dim for _, dim in axis.places)]
    fixed = inner if len(inner) > 1 else []
    sizes = search.sizes.without(fixed)
    others = [axis.at(axis.accepted) for axis in fixed]
    if is_single and not fixed:  # The batch grows, so the sequence shrinks to keep the cost.
        others = [axis.at(max(3, axis.given // _MOST_GROWTH | 1)) for axis in inner]
    base = search.fitted((*sizes.above_one(), *others))
    layouts = [*candidates.layouts_of_all(tensors), *candidates.sharing(tensors)]
    draw.shuffle(layouts)
    search.leave_out(map(single, layouts))
    accepted = (each for each in layouts if search.accepts((*base, *each)))
    with bench.session() as session:
        # If eager is ill-conditioned on one opening, the next is plainer.
        for changes in itertools.chain(
            ((*base, *each) for each in itertools.islice(accepted, 2)), [base, ()]
        ):
            if search.attempt(session, opening := single(changes, sizes.places)):
                _follow_briefly(search, session, opening, sizes)
            if session.compiler:
                break
    return search


def _follow_briefly(search: Search, session: Session, opening: Variation, sizes: Sizes) -> None:
    passed = search.try_sizes(session, opening, sizes)
    values = candidates.values_of_all(search.tensors)
    search.try_values(session, opening, search.draw.sample(values, len(values)))
    if passed:
        calls = candidates.back_and_forth(tuple(opening.changes), passed[:1])
        search.attempt(session, Variation(calls, opening.symbolic), may_compile=False)


def _static_round(search: Search, layouts: list[Changes]) -> None:
    subject, tensors = search.bench.given, search.tensors
    with search.bench.session() as session:
        search.attempt(session, Variation(candidates.repeated(subject, tensors)))
        if not session.graphs:  # The model takes no more calls than it was given.
            search.attempt(session, single(()))
        search.try_values(session, single(()), candidates.values_of_all(tensors))
        search.try_values(session, single(()), candidates.values_of_one(tensors))
        # The graph's guards must turn away every layout that it cannot handle.
        for changes in layouts[: search.budget.sizes]:
            search.attempt(session, Variation((Call(), Call(changes))), may_compile=False)
        for calls in candidates.switches(subject):
            search.attempt(session, Variation(calls))
        # Here Dynamo makes sizes symbolic by itself, as it does for a user who marks none.
        if others := list(filter(None, map(search.fitted, search.sizes.neighbours()[:2]))):
            search.attempt(session, Variation(candidates.back_and_forth((), others)))


def _symbolic_round(search: Search) -> None:
    base, marks = search.sizes.above_one(), search.sizes.places
    with search.bench.session() as session:
        if not search.attempt(session, single(base, marks)):
            return
        if passed := search.try_sizes(session, single(base, marks), search.sizes):
            search.try_values(
                session, single(passed[0], marks), candidates.values_of_all(search.tensors)
            )
            search.attempt(session, Variation(candidates.back_and_forth(base, passed), marks))


def _static_sizes(search: Search) -> list[Changes]:
    """A kernel that reads across a layout works in tiles, so those layouts get odd sizes too."""
    sizes = search.sizes
    odd = [sizes.affordable(each) for each in (sizes.all_at(17), sizes.neighbours()[0])]
    tiled = [each for each in candidates.layouts_of_all(search.tensors) if each[0].how in PERMUTED]
    plain = map(sizes.affordable, in_turn(sizes.ones(), sizes.uniform(), sizes.neighbours()))
    combined = ((*size, *layout) for size in filter(None, odd) for layout in tiled)
    return list(in_turn(combined, filter(None, plain)))


def _short_round(search: Search, opening: Variation, number: int) -> None:
    if not search.can_compile:
        search.leave_out([opening])
        return
    if opening.changes[0].size and not opening.symbolic:
        if not (fitted := search.fitted(tuple(opening.changes))):
            return
        opening = single((*fitted, *(change for change in opening.changes if not change.size)))
    with search.bench.session() as session:
        if not search.attempt(session, opening):
            return
        if opening in search.beyond_guards:
            for variation in search.beyond_guards:
                if variation.symbolic == opening.symbolic:
                    search.attempt(session, variation, may_compile=False)
            return
        # Where the budget allows only some values, each round starts with others.
        values = candidates.values_of_all(search.tensors)
        start = number * search.budget.values % max(1, len(values))
        search.try_values(session, opening, values[start:] + values[:start])
        search.attempt(session, Variation((*opening.calls, Call())), may_compile=False)


def _input_elements(bench: Bench) -> int:
    return sum(tensor.numel() for _, tensor in tensors_in(bench.given.calls[0]))
