"""The upstream protocol: the runs and the comparison of PyTorch's benchmarks/dynamo harness."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler import compiler_state
from ..compiler.dynamo import uncompiled
from ..compiler.seeding import seed_everything
from ..core.configuration import Configuration
from ..core.errors import describe_error
from ..core.failure import Failure, FailureKind, Phase
from ..core.result import Result, Status
from ..core.upstream_rules import LARGEST_COPIED_TO_FP64, UpstreamRules
from ..numerics.float64 import Float64, in_float64
from ..tensors.calls import invoke
from ..tensors.eager_internals import tree_map_only
from ..tensors.leaves import holds_numbers, tensors_in
from .compare.comparison import Comparison
from .compare.preconditions import no_numbers
from .compare.same import disagreement, largest_relative_errors
from .phases import Announce, CheckEnded, phase
from .runs.call_planning import batch_size
from .runs.compilation import Compiler
from .runs.sharing import SharedRuns
from .runs.upstream_steps import instance_for_steps, run_steps
from .subject import Subject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpstreamCheck:
    """What `prepare_upstream` found. `pipeline.PreparedCheck` says how it is used."""

    subject: Subject
    shared: SharedRuns
    notes: Sequence[str]
    rules: UpstreamRules
    eager: Any
    # None if the model does not run in fp64.
    fp64: Any

    @property
    def reference(self) -> str:
        return "eager" if self.fp64 is None else "fp64"

    def compiler(self) -> Compiler:
        return upstream_compiler(self.subject, self.rules)

    def run_compiled(self, compiler: Compiler) -> Any:
        subject = self.subject
        instance = instance_for_steps(subject, self.rules)
        if not subject.config.is_exported:
            return run_steps(
                subject, self.rules, instance, lambda step: compiler.compile(step, instance.calls)
            )
        seed_everything(subject.options.seed)
        with torch.no_grad(), subject.device.autocast(subject.precision.autocast):
            results = invoke(compiler.compile(instance.model, instance.calls), instance.calls[0])
        subject.device.synchronize()
        return results

    def compare(self, run: Any) -> Comparison:
        config, rules = self.subject.config, self.rules
        folded = config.freezing and compiler_state.inductors_count("binary_folding_conv")
        options: dict[str, Any] = {
            "tol": rules.tolerance,
            "equal_nan": _nans_are_equal(config),
            "cos_similarity": self.fp64 is None,
            "use_larger_multiplier_for_smaller_tensor": rules.larger_multiplier,
            "force_max_multiplier": bool(folded) and config.dtype == "bfloat16",
        }
        if rules.iou_threshold is not None:
            options.update(use_iou_for_bool=True, iou_threshold=rules.iou_threshold)
        mismatch = disagreement(self.eager, run, self.fp64, **options)
        error, noise = largest_relative_errors(self.eager, run, self.fp64)
        return Comparison([mismatch] if mismatch else [], error=error, noise=noise)


def prepare_upstream(
    given: Subject, rules: UpstreamRules, shared: SharedRuns, announce: Announce
) -> UpstreamCheck:
    subject = given.with_calls(given.calls[:1])
    with uncompiled():
        announce(Phase.EAGER)
        eager = shared.eager(subject, lambda: _run_eager_twice(subject, rules, announce))
        announce(Phase.REFERENCE)
        fp64, notes = shared.reference(
            subject,
            eager,
            # This protocol leaves autocast on in fp64, where it affects what the model casts down.
            subject.precision.autocast,
            lambda: _run_fp64(subject, rules),
            worth_keeping=lambda made: made[0] is not None,
        )
    return UpstreamCheck(subject, shared, notes, rules, eager, fp64)


def upstream_compiler(subject: Subject, rules: UpstreamRules) -> Compiler:
    """A dynamic cell marks, in each input, the first dimension that has the size of the batch."""
    inputs = subject.calls[0]
    batch = batch_size(inputs) or 1
    dimensions = {}
    if subject.config.shape == "dynamic" and batch > 1 and rules.mark_batch:
        dimensions = {
            path: [tensor.shape.index(batch)]
            for path, tensor in tensors_in(inputs)
            if batch in tensor.shape
        }
    settings = {"emulate_precision_casts": True} if rules.emulate_precision_casts else {}
    return Compiler(subject.options, dimensions, settings)


def _run_eager_twice(subject: Subject, rules: UpstreamRules, announce: Announce) -> Any:
    with phase(announce, Phase.EAGER, Status.EAGER_1ST_RUN_FAIL):
        first = run_steps(subject, rules, instance_for_steps(subject, rules))
    if not holds_numbers(first):  # This protocol looks at the results alone, not at any state.
        raise CheckEnded(no_numbers())
    with phase(announce, Phase.SECOND_EAGER, Status.EAGER_2ND_RUN_FAIL):
        second = run_steps(subject, rules, instance_for_steps(subject, rules))
    tolerance = rules.tolerance if subject.device.upstream_tolerates_unsteady_eager() else 0
    equal_nan = _nans_are_equal(subject.config)
    if differing := disagreement(first, second, None, tol=tolerance, equal_nan=equal_nan):
        reason = f"{differing.key[1]} differs between two eager runs"
        failure = Failure(FailureKind.UNSTEADY_EAGER, differing.key[1])
        raise CheckEnded(Result(Status.EAGER_TWO_RUNS_DIFFER, reason, differing.evidence, failure))
    return first


def _run_fp64(subject: Subject, rules: UpstreamRules) -> tuple[Any, list[str]]:
    """The results, or None with a note that says why there are none."""
    try:
        if _too_large_to_copy(subject):
            instance = subject.instance(torch.float64, share_weights=True)
            with torch.no_grad(), in_float64(Float64([])):
                results = invoke(instance.model, instance.calls[0])
        else:
            results = run_steps(subject, rules, subject.instance(torch.float64))
    except Exception as error:
        log.info("no fp64 reference", exc_info=True)
        return None, [f"compared by cosine similarity: the fp64 run raised {describe_error(error)}"]
    widened = tree_map_only(
        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, results
    )
    return widened, []


def _too_large_to_copy(subject: Subject) -> bool:
    can_widen = subject.loaded.read_only_weights and not subject.config.training
    return can_widen and sum(w.nbytes for w in subject.model.parameters()) > LARGEST_COPIED_TO_FP64


def _nans_are_equal(config: Configuration) -> bool:
    return config.dtype != "float32"
