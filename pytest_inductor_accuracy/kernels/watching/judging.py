"""Holds the results of one kernel call to the rule, with the noise that its operations have."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from ...core.thresholds import LARGE_KERNEL_RESULT, LARGE_TENSOR, MOST_SAMPLES
from ...numerics import rule
from ...numerics.rule import Deviation, Flips, Limit, Yardstick
from ..arithmetic import Sampled, in_float32, in_float64
from ..evaluation import Arithmetic, apply

# Evaluates the named values from the kernel's inputs.
Evaluate = Callable[[Collection[str], Arithmetic], Iterator[tuple[str, torch.Tensor]]]


@dataclass
class BufferAssessment:
    """One buffer beside its limit. Each further sample of noise can only raise that limit."""

    value: str
    observed: torch.Tensor
    # These three are flat.
    numbers: torch.Tensor
    reference: torch.Tensor
    eager: torch.Tensor
    compute: torch.dtype
    multiplier: float
    _samples: list[list[Deviation]] = field(default_factory=list)
    integer_samples: list[torch.Tensor] = field(default_factory=list)

    @functools.cached_property
    def _measured(self) -> list[tuple[Yardstick, Deviation]]:
        sticks = Yardstick.for_tensor(self.reference, self.eager)
        return [(stick, stick.measure(self.numbers)) for stick in sticks]

    @property
    def bands(self) -> list[tuple[Yardstick, Deviation, Limit]]:
        """For floats. `Yardstick` says why there may be two."""
        bands = []
        for band, (stick, own) in enumerate(self._measured):
            limit = stick.limit([s[band] for s in self._samples], self.multiplier, self.compute)
            bands.append((stick, limit.excusing(own), limit))
        return bands

    @property
    def values(self) -> tuple[torch.Tensor, ...]:
        """The kernel's result, eager's and the reference's, in their shape."""
        runs = (self.numbers.clone(), self.eager, self.reference)
        fits = len(self.numbers) == self.observed.numel()
        return tuple(run.view(self.observed.shape) if fits else run for run in runs)

    @property
    def worst_band(self) -> tuple[Yardstick, Deviation, Limit]:
        return max(self.bands, key=lambda band: band[2].margin(band[1]))

    @property
    def flips(self) -> Flips:
        """For integers."""
        seen = [self.eager, *self.integer_samples]
        return rule.unexplained_integers(self.numbers, self.reference, seen, self.multiplier)

    @property
    def fails(self) -> bool:
        if self.numbers.is_floating_point():
            return any(limit.margin(own) > 1 for _, own, limit in self.bands)
        return not self.numbers.equal(self.eager) and self.flips.fails

    @property
    def resolution(self) -> float | None:
        if not self.numbers.is_floating_point():
            return None
        stick, own, limit = self.bands[0]
        if stick.vanishes(limit.noise):
            return None
        # An external kernel is eager's own, so its error is the noise that a fault must exceed.
        return dataclasses.replace(limit, noise=max(limit.noise, own.rmse)).rmse / stick.rms

    def add_sample(self, sample: torch.Tensor) -> None:
        numbers = _flat(sample).to(self.numbers.dtype)
        if numbers.is_floating_point():
            self._samples.append([stick.measure(numbers) for stick, _ in self._measured])
        else:
            self.integer_samples.append(numbers)


@dataclass(frozen=True)
class CallAssessment:
    # The first result that is out of bounds.
    wrong: BufferAssessment | None
    # Of each result that has floats and a true value other than zero.
    resolutions: list[float]


@dataclass(frozen=True)
class Judge:
    """Judges one kernel call. `precision_of` gives the dtype whose limits apply to a result."""

    precision_of: Callable[[str], torch.dtype]
    given_multiplier: float | None

    def __call__(
        self, results: Mapping[str, torch.Tensor], evaluate: Evaluate, generated: bool, gaps: bool
    ) -> CallAssessment:
        """Raises if a result cannot be evaluated. With `gaps`, a NaN in it allows any value."""
        resolutions, doubtful = [], []
        # Both go through the same operations, so they yield the same names in the same order.
        # An external kernel is eager's own, and most pass without being run a second time.
        narrow = evaluate(results, apply) if generated else None
        for name, reference in evaluate(results, in_float64):
            reference = _dense(reference, reference)
            observed = _dense(results[name], reference)
            if reference.shape != observed.shape:
                raise NotImplementedError(f"{name} is held in a buffer of another shape")
            if gaps and observed.is_floating_point():
                observed = observed.masked_fill(reference.isnan(), torch.nan)
            eager = _dense(next(narrow)[1], reference) if narrow else reference.to(observed.dtype)
            if not observed.numel():
                continue
            # Autocast casts every weight. Of a cast that is exact, a part gives the resolution.
            if (
                not reference.is_complex()
                and reference.dtype != torch.float64
                and observed.equal(eager)
            ):
                observed, reference, eager = map(_first_rows, (observed, reference, eager))
            if (assessment := self._assessment(name, observed, reference, eager)).fails:
                doubtful.append(assessment)
            elif assessment.resolution is not None:
                resolutions.append(assessment.resolution)
        for assessment in doubtful:
            assessment = self._with_more_noise(assessment, evaluate, generated)
            if assessment.fails:
                return CallAssessment(assessment, resolutions)
            resolutions += filter(None, [assessment.resolution])
        return CallAssessment(None, resolutions)

    def passes_in_float32(self, results: Mapping[str, torch.Tensor], evaluate: Evaluate) -> bool:
        """A cheaper and stricter test: all results are within the floor of a float32 evaluation."""
        return all(
            rule.is_within_floor(
                _dense(results[name], expected),
                _dense(expected, expected),
                rule.FLOORS[self.precision_of(name)],
            )
            for name, expected in evaluate(results, in_float32)
        )

    def _with_more_noise(
        self, assessment: BufferAssessment, evaluate: Evaluate, generated: bool
    ) -> BufferAssessment:
        def sample(arithmetic: Arithmetic) -> torch.Tensor:
            return _dense(next(evaluate([assessment.value], arithmetic))[1], assessment.observed)

        if not generated:
            eager = _flat(sample(apply)).to(assessment.numbers.dtype)
            assessment = dataclasses.replace(assessment, eager=eager)
        for number in range(MOST_SAMPLES):
            if not assessment.fails:
                break
            assessment.add_sample(sample(Sampled(number)))
        return assessment

    def _assessment(
        self, name: str, observed: torch.Tensor, reference: torch.Tensor, eager: torch.Tensor
    ) -> BufferAssessment:
        numbers = _flat(observed)
        compute, is_large = self.precision_of(name), len(numbers) >= LARGE_KERNEL_RESULT
        multiplier = rule.multiplier_for(self.given_multiplier, compute, is_large)
        eager = _flat(eager).to(numbers.dtype)
        return BufferAssessment(
            name, observed, numbers, _flat(reference), eager, compute, multiplier
        )


def _dense(tensor: torch.Tensor, beside: torch.Tensor) -> torch.Tensor:
    """On the other one's device, which is the host if the kernel's has no float64."""
    return (tensor if tensor.layout == torch.strided else tensor.to_dense()).to(beside.device)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return rule.comparable_numbers(tensor.reshape(-1))


def _first_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Just enough rows for the rule to treat them as a large tensor."""
    return tensor[: LARGE_TENSOR * len(tensor) // tensor.numel() + 1] if tensor.ndim else tensor
