"""Chooses the samples of an operator's cell. The choice follows the seed, and counts bound it."""

import itertools
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...catalog import Recipe
from ...compiler.op_database import samples_of
from .growing import grown_versions
from .sample_model import IN_PLACE, NEIGHBOURS, ON_THE_INPUT, with_tensors
from .trial_calls import OperatorSample, Rehearsal

# No vector's width divides these, and the first is beyond the widest: 32 numbers of 16 bits.
_GROWN_SIZE, _SECOND_SIZE = 37, 19
# How many samples are tried for each one that is to be grown.
_TRIES = 12
_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass
class Chooser:
    info: Any
    recipe: Recipe
    rehearsal: Rehearsal
    draw: random.Random
    # How many samples the database has in the dtypes that were used, and those that eager refused.
    given: int = 0
    refused: list[OperatorSample] = field(default_factory=list)

    def choose(self, count: int) -> list[OperatorSample]:
        """Samples as the database has them, then larger ones, then some among neighbours.

        Of every three, about one is of each kind. A call in place, integers and booleans
        come on top.
        """
        dtype, *others = self._dtypes()
        samples = self._most_unlike_first(self._samples(dtype))
        third = -(-count // 3)
        larger = list(itertools.islice(self._grown(samples[::-1]), max(1, third - 1)))
        neighbours = self.draw.sample(NEIGHBOURS, min(third, len(NEIGHBOURS)))
        plain = self._accepted(samples, count - len(larger) - len(neighbours) or 1)
        if self.info.inplace_variant and len(neighbours) == len(NEIGHBOURS):
            neighbours.append(IN_PLACE)
        bases = larger or plain
        among = [
            self._first_among(neighbour, [*bases[turn % len(bases) :], *bases])
            for turn, neighbour in enumerate(neighbours if bases else ())
            if neighbour not in self.recipe.never
        ]
        for other in others[:third]:
            samples = self._samples(other)
            self.draw.shuffle(samples)
            if grown := next(self._grown(samples), None):
                larger.append(grown)
            else:
                plain += self._accepted(samples, 1)
        return [*plain, *larger, *filter(None, among)]

    def at_second_size(self, sample: OperatorSample) -> OperatorSample:
        """For the second call of a dynamic cell. A sample that has no other size stays as it is."""
        versions = () if self.recipe.fixed_sizes else self._versions(sample, _SECOND_SIZE, False)
        return next(filter(None, map(self.rehearsal.accepted, versions)), sample)

    def _dtypes(self) -> list[torch.dtype]:
        """First the cell's own, or for an operator without floats the first that it has."""
        supported = self.info.supported_dtypes(self.rehearsal.device.type)
        narrow = self.draw.choice(_NARROW_INTEGERS)
        exact = [each for each in (torch.int64, narrow, torch.bool) if each in supported]
        own = self.rehearsal.precision.storage
        if own not in supported and own == torch.float32:
            return exact or [torch.complex64]
        return [own, *(exact if own in supported and not self.rehearsal.training else [])]

    def _samples(self, dtype: torch.dtype) -> list[OperatorSample]:
        info, device = self.info, self.rehearsal.device
        if dtype not in info.supported_dtypes(device.type):
            return []
        needs_gradients = (
            self.rehearsal.training
            and info.supports_autograd
            and dtype in info.supported_backward_dtypes(device.type)
        )
        name = str(dtype).removeprefix("torch.")
        made = samples_of(info, str(device), dtype, needs_gradients)
        samples = [
            OperatorSample.of(f"{name} sample {number}", each, self.recipe.uninitialised)
            for number, each in enumerate(made)
        ]
        self.given += len(samples)
        return samples

    def _most_unlike_first(self, samples: list[OperatorSample]) -> list[OperatorSample]:
        """Each next one has the most traits that none before it has."""
        self.draw.shuffle(samples)
        unseen = {sample: set(_traits(sample)) for sample in samples}
        ordered = []
        while unseen and unseen[best := max(unseen, key=lambda each: len(unseen[each]))]:
            seen = unseen.pop(best)
            unseen = {sample: traits - seen for sample, traits in unseen.items()}
            ordered.append(best)
        return [*ordered, *unseen]

    def _accepted(self, samples: Iterable[OperatorSample], count: int) -> list[OperatorSample]:
        accepted: list[OperatorSample] = []
        for sample in samples:
            if len(accepted) >= count:
                break
            if ready := self._first_accepted([sample]):
                accepted.append(ready)
        return accepted

    def _first_accepted(self, versions: Sequence[OperatorSample]) -> OperatorSample | None:
        """If eager refuses all these versions of a sample, that counts as one refusal."""
        ready = next(filter(None, map(self.rehearsal.accepted, versions)), None)
        if ready is None:
            self.refused += versions[:1]
        return ready

    def _grown(self, samples: Sequence[OperatorSample]) -> Iterator[OperatorSample]:
        """Of each sample that can grow, the first version that eager accepts."""
        if self.recipe.fixed_sizes:
            return
        versions = (self._versions(sample, _GROWN_SIZE, True) for sample in samples)
        growing = itertools.islice(filter(None, map(list, versions)), _TRIES)
        yield from filter(None, map(self._first_accepted, growing))

    def _versions(
        self, sample: OperatorSample, size: int, with_numbers: bool
    ) -> Iterator[OperatorSample]:
        return grown_versions(sample, size, self.recipe.fixed_indices, with_numbers)

    def _first_among(
        self, neighbour: str, bases: Sequence[OperatorSample]
    ) -> OperatorSample | None:
        fitting = [
            base.among(neighbour)
            for base in dict.fromkeys(bases)
            if all(tensor.layout == torch.strided for tensor in base.tensors)
            and (base.tensors or neighbour not in ON_THE_INPUT)
        ]
        return self._first_accepted(fitting)


def _traits(sample: OperatorSample) -> Iterator[Hashable]:
    """What may take a lowering another way: the kind of each argument, but not its exact size."""
    args, kwargs = with_tensors((sample.call.args, sample.call.kwargs), sample.tensors)
    yield len(args), tuple(kwargs)
    for place, value in (*enumerate(args), *kwargs.items()):
        yield from ((place, trait) for trait in _traits_of(value))


def _traits_of(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield "tensor", value.ndim, value.dtype, value.layout
        yield (
            "tensor",
            min((*value.shape, 2)),
            value.layout == torch.strided and value.is_contiguous(),
        )
    elif isinstance(value, list | tuple):
        yield "sequence", min(len(value), 3)
        for part in value:
            yield from (("part", trait) for trait in _traits_of(part))
    elif type(value) in (int, float):
        yield type(value), value < 0, abs(value) if value in (-1, 0, 1, 2) else None
    else:
        yield value if isinstance(value, Hashable) and not callable(value) else type(value)
