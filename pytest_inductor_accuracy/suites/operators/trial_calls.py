"""One sample of an operator with its tensors, and whether eager accepts it."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.boundary import is_our_own
from ...numerics.directions import backward_from_outputs
from ...tensors.calls import invoke
from ...tensors.copies.copier import Copier
from ...tensors.leaves import tensors_in
from ...tensors.precision import Precision
from .sample_model import (
    AFTER_A_VIEW,
    IN_PLACE,
    OperatorCall,
    OperatorModel,
    TensorPlace,
    behind_a_view,
    with_tensors,
)

_WEIGHT = 0.75
_LARGEST_RESULT = 1 << 21


class _Unusable(Exception):
    """Eager runs the sample, but it cannot serve as a test."""


@dataclass(frozen=True, eq=False)
class OperatorSample:
    name: str
    call: OperatorCall
    tensors: Sequence[torch.Tensor]

    @classmethod
    def of(cls, name: str, given: Any, is_filled: bool) -> "OperatorSample":
        """From a `SampleInput` of the database."""
        places: dict[torch.Tensor, TensorPlace] = {}

        def without_tensors(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return places.setdefault(value, TensorPlace(len(places)))
            if isinstance(value, dict):
                return {key: without_tensors(part) for key, part in value.items()}
            is_sequence = isinstance(value, list | tuple) and not isinstance(value, torch.Size)
            kind = list if isinstance(value, list) else tuple
            return kind(map(without_tensors, value)) if is_sequence else value

        args, kwargs = without_tensors(((given.input, *given.args), given.kwargs))
        tensors = [each.detach().requires_grad_(each.requires_grad) for each in places]
        broadcasts = given.broadcasts_input
        call = OperatorCall(args, kwargs, is_filled=is_filled, broadcasts_input=broadcasts)
        return cls(name, call, tensors)

    def among(self, neighbour: str) -> "OperatorSample":
        call = dataclasses.replace(self.call, neighbour=neighbour)
        return OperatorSample(f"{self.name}, {neighbour}", call, self.tensors)

    def weighted(self) -> "OperatorSample":
        return dataclasses.replace(self, call=dataclasses.replace(self.call, is_weighted=True))

    def inputs(self, device: torch.device) -> list[torch.Tensor]:
        """What the model gets for it. No other sample shares these tensors."""
        tensors = Copier().copy(list(self.tensors))
        if self.call.neighbour == AFTER_A_VIEW:
            tensors = [behind_a_view(t.detach()).requires_grad_(t.requires_grad) for t in tensors]
        if self.call.is_weighted:
            tensors.append(torch.tensor(_WEIGHT, device=device, requires_grad=True))
        return tensors

    def written_out(self, operator: str) -> str:
        """Such as `sum(float32[5, 37], dim=0)`."""
        forms = [
            _Text(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}") for t in self.tensors
        ]
        args, kwargs = with_tensors((self.call.args, self.call.kwargs), forms)
        words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"{operator}({', '.join(words)})"


class _Text(str):
    __repr__ = str.__str__


@dataclass(frozen=True)
class Rehearsal:
    """Runs samples in eager, as their cell will."""

    operator: str
    precision: Precision
    device: torch.device
    training: bool

    def accepted(self, sample: OperatorSample) -> OperatorSample | None:
        """None if eager refuses it. In training, one without a gradient comes back weighted."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if self._has_gradients(sample) or not self.training:
                    return sample
                return sample.weighted() if self._has_gradients(sample.weighted()) else None
        except _Unusable:
            return None
        except Exception as error:
            if is_our_own(error):
                raise
            return None

    def _has_gradients(self, sample: OperatorSample) -> bool:
        model = OperatorModel(self.operator, {sample.name: sample.call})
        tensors = Copier(self.precision.cast_to).copy(sample.inputs(self.device))
        autocast = self.precision.autocast
        with (
            torch.set_grad_enabled(self.training),
            torch.autocast(self.device.type, autocast, enabled=autocast is not None),
        ):
            results = invoke(model, ({sample.name: tensors},))
        if any(result.numel() > _LARGEST_RESULT for _, result in tensors_in(results)):
            raise _Unusable("the numbers among its arguments have grown, and its result with them")
        if sample.call.neighbour == IN_PLACE and sample.call.broadcasts_input:
            _, written = next(iter(tensors_in(results)))
            if written.shape != sample.tensors[0].shape:
                raise _Unusable("eager resizes a broadcast input, which no operator promises")
        if self.training:
            backward_from_outputs(results)
        return any(result.requires_grad for _, result in tensors_in(results))
