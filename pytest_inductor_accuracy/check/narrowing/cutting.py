"""Cuts a snippet down for as long as it still fails. Each cut is tried before the next is made."""

import ast
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .arguments import Argument
from .snippet import Output, Snippet, Statement

log = logging.getLogger(__name__)

T = TypeVar("T")
Change = Callable[[Snippet], Snippet | None]
# Sizes of 0 and 1 are special to the compiler, and would often show another fault or none.
_SMALLEST_SIZE = 2


class Cutter:
    """`fails` tries a snippet. It may raise OutOfTrials, after which `best` still holds."""

    def __init__(self, failing: Snippet, fails: Callable[[Snippet], bool]) -> None:
        self.best = failing
        self._fails = fails

    def cut_operators(self) -> None:
        replace = dataclasses.replace
        self._try(lambda s: replace(s, calls=s.calls[-1:]) if s.calls[1:] else None)
        self._try(lambda s: replace(s, dynamic={}) if s.dynamic else None)
        self._try(lambda s: replace(s, trains=False) if s.trains else None)
        self._drop_among(_groups_of, _without_statements)
        before = len(self.best.statements)
        self._drop_among(lambda s: s.outputs if s.outputs[1:] else (), _without_outputs)
        for statement in self.best.statements:
            self._try(functools.partial(_bypassing, statement.name))
        if len(self.best.statements) < before:
            self._drop_among(_groups_of, _without_statements)

    def cut_the_rest(self) -> None:
        """The settings, and the layouts, values and sizes of the inputs."""
        replace = dataclasses.replace
        self._try(lambda s: replace(s, autocast=None) if s.autocast else None)
        self._try(lambda s: replace(s, has_plain_loss=True) if s.trains else None)
        self._drop_among(lambda s: list(s.settings), _without_settings, may_drop_all=True)
        self._drop_among(_with_own_values, _with_random_values, may_drop_all=True)
        self._try(_contiguous)
        if not _has_indices_on_a_card(self.best):
            self._shrink_sizes(lambda size, place: size)
            self._shrink_sizes(lambda size, place: (size, place))
        self._drop_among(_with_own_values, _with_random_values, may_drop_all=True)

    def _try(self, change: Change) -> bool:
        try:
            changed = change(self.best)
        except Exception:  # Eager refuses it, as when a cut has left a loop without its tuple.
            log.debug("cannot make a cut", exc_info=True)
            return False
        if changed is None or not self._fails(changed := changed.without_unused_inputs()):
            return False
        self.best = changed
        return True

    def _drop_among(
        self,
        parts_of: Callable[[Snippet], Sequence[T]],
        without: Callable[[Sequence[T], Snippet], Snippet | None],
        may_drop_all: bool = False,
    ) -> None:
        """Delta debugging: first halves, then quarters, and at last each part, from the end."""
        length = len(parts_of(self.best)) if may_drop_all else len(parts_of(self.best)) // 2
        while length:
            end = len(parts_of(self.best))
            while end > 0:
                parts = parts_of(self.best)
                chunk = parts[max(0, end - length) : end]
                if chunk and (may_drop_all or len(chunk) < len(parts)):
                    self._try(functools.partial(without, chunk))
                end -= length
            length = min(length // 2, max(1, len(parts_of(self.best)) // 2))

    def _shrink_sizes(self, group_of: Callable[[int, int], Any]) -> None:
        """Dimensions in one group shrink together. A place is counted from the last dimension."""
        done: set[Any] = set()
        while (groups := _dimensions(self.best, group_of)).keys() - done:
            left = (group for group in groups.items() if group[0] not in done)
            key, places = max(left, key=lambda group: _size_at(self.best, group[1]))
            size = _size_at(self.best, places)
            while smaller := self._smaller(places, size):
                size = smaller
            done |= {key, *(k for k, v in _dimensions(self.best, group_of).items() if v == places)}

    def _smaller(self, places: Collection[tuple[int, str, int]], size: int) -> int | None:
        """The size that they now have, if a smaller one fails too."""
        arguments = (self.best.calls[call][name] for call, name, _ in places)
        ends = (False, True) if any(each.has_own_values for each in arguments) else (False,)
        half = -(-size // 2)
        tries = [(_SMALLEST_SIZE, False), *((half, end) for end in ends)]
        for smaller, from_the_end in dict.fromkeys(tries):
            change = functools.partial(_resized, places, size, smaller, from_the_end)
            if _SMALLEST_SIZE <= smaller < size and self._try(change):
                return smaller
        return None


def _groups_of(snippet: Snippet) -> list[list[Statement]]:
    """The statements, one by one. Those that switch a mode on and off stay or go together."""
    switches = [each for each in snippet.statements if not each.operator and not each.reads]
    others = [[each] for each in snippet.statements if each not in switches]
    return [switches, *others] if switches else others


def _without_statements(groups: Sequence[Sequence[Statement]], snippet: Snippet) -> Snippet | None:
    """What the others needed of them becomes an input, and what only they used an output."""
    dropped = {each.name: each for group in groups for each in group}
    kept = [each for each in snippet.statements if each.name not in dropped]
    read = {name for each in kept for name in each.reads}
    lost_readers = {name for each in dropped.values() for name in each.reads}
    outputs = [each for each in snippet.outputs if each.name not in dropped]
    needed = [name for name in dropped if name in read]
    spoken_for = read | {each.name for each in outputs}
    loose = [each.name for each in kept if each.name in lost_readers - spoken_for]
    values = snippet.values_of({*needed, *loose})
    if not all(_can_be_given(values[0][name].value) for name in needed):
        return None
    outputs += [output for name in loose for output in _tensors_in(name, values[0][name].value)]
    calls = tuple(
        {**call, **{name: found[name] for name in needed}}
        for call, found in zip(snippet.calls, values, strict=True)
    )
    dynamic = {name: dropped[name].dynamic for name in needed if snippet.dynamic}
    return dataclasses.replace(
        snippet,
        statements=tuple(kept),
        outputs=tuple(outputs),
        calls=calls,
        dynamic={**snippet.dynamic, **dynamic},
    )


def _can_be_given(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float)


def _tensors_in(name: str, value: Any) -> Iterator[Output]:
    if isinstance(value, torch.Tensor):
        yield Output(name)
    elif isinstance(value, tuple | list):
        yield from (Output(name, n) for n, each in enumerate(value) if torch.is_tensor(each))


def _without_outputs(outputs: Sequence[Output], snippet: Snippet) -> Snippet:
    """The statements that led only to them go too."""
    kept_outputs = tuple(each for each in snippet.outputs if each not in outputs)
    used = {name for each in snippet.statements for name in each.reads}
    used |= {each.name for each in snippet.outputs}
    needed, kept = {each.name for each in kept_outputs}, []
    for each in reversed(snippet.statements):
        if each.name in needed or each.name not in used:  # The latter is there for its effect.
            needed.update(each.reads)
            kept.append(each)
    return dataclasses.replace(snippet, statements=tuple(kept[::-1]), outputs=kept_outputs)


def _bypassing(name: str, snippet: Snippet) -> Snippet | None:
    """Joins the statement before this one to those after it."""
    by_name = {each.name: each for each in snippet.statements}
    sources = [read for read in by_name[name].reads if read in by_name] if name in by_name else []
    if not sources or not any(name in each.reads for each in snippet.statements):
        return None
    values = snippet.values_of({name, sources[0]})[0]
    if not values[name].is_plain or values[name].shape != values[sources[0]].shape:
        return None
    kept = (each.renamed({name: sources[0]}) for each in snippet.statements if each.name != name)
    outputs = tuple(each for each in snippet.outputs if each.name != name)
    return dataclasses.replace(snippet, statements=tuple(kept), outputs=outputs)


def _without_settings(paths: Sequence[str], snippet: Snippet) -> Snippet:
    kept = {path: value for path, value in snippet.settings.items() if path not in paths}
    return dataclasses.replace(snippet, settings=kept)


def _with_own_values(snippet: Snippet) -> list[str]:
    return [n for n in snippet.inputs if any(call[n].has_own_values for call in snippet.calls)]


def _with_random_values(names: Sequence[str], snippet: Snippet) -> Snippet:
    def change(name: str, argument: Argument) -> Argument:
        return dataclasses.replace(argument, is_random=True) if name in names else argument

    return snippet.with_arguments(change)


def _contiguous(snippet: Snippet) -> Snippet | None:
    arguments = (each for call in snippet.calls for each in call.values() if each.is_plain)
    if all(each.value.is_contiguous() for each in arguments):
        return None
    return snippet.with_arguments(lambda name, argument: argument.contiguous())


def _has_indices_on_a_card(snippet: Snippet) -> bool:
    """There, an index beyond a smaller size would leave the device unusable."""
    tensors = (each.value for each in snippet.calls[0].values() if each.is_plain)
    return any(not each.is_cpu and each.dtype in (torch.int32, torch.int64) for each in tensors)


def _dimensions(
    snippet: Snippet, group_of: Callable[[int, int], Any]
) -> dict[Any, list[tuple[int, str, int]]]:
    """By group, the (call, input, dimension) of each size that might shrink."""
    groups: dict[Any, list[tuple[int, str, int]]] = {}
    for number, call in enumerate(snippet.calls):
        for name, argument in call.items():
            for dim, size in enumerate(argument.shape):
                if size > _SMALLEST_SIZE:
                    key = group_of(size, len(argument.shape) - dim)
                    groups.setdefault(key, []).append((number, name, dim))
    return groups


def _size_at(snippet: Snippet, places: Sequence[tuple[int, str, int]]) -> int:
    call, name, dim = places[0]
    return snippet.calls[call][name].shape[dim]


def _resized(
    places: Collection[tuple[int, str, int]], old: int, new: int, from_the_end: bool, given: Snippet
) -> Snippet:
    """If eager refuses the new size, the old one is replaced in the code too."""
    calls = [dict(call) for call in given.calls]
    for call, name, dim in places:
        calls[call][name] = calls[call][name].narrowed(dim, new, from_the_end)
    resized = dataclasses.replace(given, calls=tuple(calls))
    try:
        resized.values_of(())
    except Exception:
        statements = tuple(_with_number(each, old, new) for each in given.statements)
        resized = dataclasses.replace(resized, statements=statements)
        resized.values_of(())
    return resized


def _with_number(statement: Statement, old: int, new: int) -> Statement:
    tree = ast.parse(statement.code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value == old:
            node.value = new
    return dataclasses.replace(statement, code=ast.unparse(tree))
