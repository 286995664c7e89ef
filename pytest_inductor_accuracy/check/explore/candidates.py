"""Lists the variations of layouts, values and order that fit a call, the likeliest first."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...core.variation import Call, Change
from ..subject import Subject
from .changes import LAYOUTS, PERMUTED, REVERSED, SHARING, VALUES, other_manners
from .sizes import Changes, in_turn

Tensors = Mapping[str, torch.Tensor]
Calls = tuple[Call, ...]

_REPEATS = 6


def values_of_all(tensors: Tensors) -> list[Changes]:
    """Each change of values, made to all inputs that it fits."""
    fitting = (
        tuple(Change(how, (path,)) for path, tensor in tensors.items() if recipe.fits(tensor))
        for how, recipe in VALUES.items()
        if how != REVERSED
    )
    return list(filter(None, fitting))


def values_of_one(tensors: Tensors) -> list[Changes]:
    together = [changes for changes in values_of_all(tensors) if len(changes) > 1]
    return [(change,) for changes in together for change in changes]


def layouts_of_all(tensors: Tensors) -> list[Changes]:
    """Each layout, for all inputs whose strides it changes."""
    found: dict[tuple[object, ...], Changes] = {}
    given = [_placement(tensor) for tensor in tensors.values()]
    for how, recipe in LAYOUTS.items():
        made = [recipe.make(t.detach()) if recipe.fits(t) else t for t in tensors.values()]
        placements = list(map(_placement, made))
        paths = [p for p, old, new in zip(tensors, given, placements, strict=True) if old != new]
        found.setdefault(tuple(placements), tuple(Change(how, (path,)) for path in paths))
    return list(filter(None, found.values()))


def layouts(tensors: Tensors) -> list[Changes]:
    """For all inputs at once, for each alone, and for pairs that share memory."""
    together = layouts_of_all(tensors)
    singly = list(in_turn(*(layouts_of_all({path: tensor}) for path, tensor in tensors.items())))
    permuted = [changes for changes in (*together, *singly) if changes[0].how in PERMUTED]
    first = in_turn(permuted, [c for c in together if c not in permuted], sharing(tensors))
    return list(dict.fromkeys([*permuted[:2], *first, *singly]))


def sharing(tensors: Tensors) -> list[Changes]:
    return [
        (Change(how, pair),)
        for how, recipe in SHARING.items()
        for pair in itertools.combinations(tensors, 2)
        if recipe.fits(*(tensors[path] for path in pair))
    ]


def repeated(subject: Subject, tensors: Tensors) -> Calls:
    """Six calls, in which the values alternate, so that a stale result shows."""
    if len(subject.calls) > 1:
        return tuple(Call(given=number % len(subject.calls)) for number in range(_REPEATS))
    floats = [
        path
        for path, tensor in tensors.items()
        if tensor.is_floating_point() or tensor.is_complex()
    ]
    paths = [path for path in floats or tensors if VALUES[REVERSED].fits(tensors[path])]
    other = tuple(Change(REVERSED, (path,)) for path in paths)
    return tuple(Call(other if number % 2 else ()) for number in range(_REPEATS))


def back_and_forth(base: Changes, others: Sequence[Changes]) -> Calls:
    """Five calls, which return to where they have been."""
    first, second = others[0], others[-1]
    return tuple(map(Call, (base, first, base, second, first)))


def switches(subject: Subject) -> Iterator[Calls]:
    """Five calls between train and eval, and five with and without gradients."""
    for how in other_manners(subject):
        yield back_and_forth((), [(Change(how),)])


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = (step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return tensor.storage_offset(), *strides
