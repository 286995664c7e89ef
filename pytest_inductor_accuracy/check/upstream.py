"""The upstream protocol: the sequence and verdict of PyTorch's benchmarks/dynamo harness."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pytest_inductor_accuracy.check import internals
from pytest_inductor_accuracy.check.bounds import Yardstick
from pytest_inductor_accuracy.check.compiler import Compiler
from pytest_inductor_accuracy.check.copying import has_plain_storage
from pytest_inductor_accuracy.check.faults import Announce, CellEnded, headline, stage
from pytest_inductor_accuracy.check.leaves import holds_numbers, tensors_in
from pytest_inductor_accuracy.check.reference import Float64, in_float64
from pytest_inductor_accuracy.check.seeding import seed_everything
from pytest_inductor_accuracy.check.sharing import SharedRuns
from pytest_inductor_accuracy.check.sizes import batch_size
from pytest_inductor_accuracy.check.subject import Instance, Subject, invoke
from pytest_inductor_accuracy.check.verdict import NOTHING_TO_COMPARE, Mismatch, Verdict, rmse_line
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.suites.catalog import UpstreamRules
from pytest_inductor_accuracy.workload import Inputs

log = logging.getLogger(__name__)

ITERATIONS = 2
_LEARNING_RATE = 0.01
_LARGEST_COPIED = 1 << 30
_TRAINING_RESULTS = ("prediction", "loss", "gradients", "parameters", "buffers")


class UpstreamCheck:
    """Creating it makes every run but the compiled one."""

    def __init__(self, subject: Subject, announce: Announce, rules: UpstreamRules) -> None:
        self.subject = subject
        self._rules = rules
        subject.calls = subject.calls[:1]
        self._equal_nan = subject.config.dtype != "float32"
        self.shared = SharedRuns(subject)
        with torch.compiler.set_stance("force_eager"):
            announce("eager run")
            self._eager = self.shared.eager(lambda: self._run_eager_twice(announce))
            announce("fp64 run")
            # Autocast leaves fp64 alone, but not what the model itself casts down.
            self._fp64 = self.shared.reference(
                self._eager, subject.precision.autocast, self._run_fp64, lambda r: r is not None
            )
        self.reference = "eager" if self._fp64 is None else "fp64"

    def compiler(self) -> Compiler:
        return upstream_compiler(self.subject, self._rules)

    def run_compiled(self, compiler: Compiler) -> Any:
        instance = self._instance()
        if self.subject.config.wrapper != "aoti":
            return self._run(instance, lambda step: compiler.compile(step, instance.calls))
        seed_everything(self.subject.job.seed)
        with torch.no_grad(), self.subject.device.autocast(self.subject.precision.autocast):
            return invoke(compiler.compile(instance.model, instance.calls), instance.calls[0])

    def judge(self, run: Any) -> Verdict:
        config, rules = self.subject.config, self._rules
        folded = config.freezing and config.dtype == "bfloat16" and internals.folded_convolutions()
        options: dict[str, Any] = {
            "tol": rules.tolerance,
            "equal_nan": self._equal_nan,
            "cos_similarity": self._fp64 is None,
            "use_larger_multiplier_for_smaller_tensor": rules.larger_multiplier,
            "force_max_multiplier": bool(folded),
        }
        if rules.iou_threshold is not None:
            options.update(use_iou_for_bool=True, iou_threshold=rules.iou_threshold)
        mismatch = disagreement(self._eager, run, self._fp64, **options)
        error, noise = _largest_relative_errors(self._eager, run, self._fp64)
        return Verdict([mismatch] if mismatch else [], error=error, noise=noise)

    def _run_eager_twice(self, announce: Announce) -> Any:
        with stage(announce, "eager run", Status.EAGER_1ST_RUN_FAIL):
            first = self._run(self._instance())
        if not holds_numbers(first):  # This protocol looks at nothing else.
            raise CellEnded(Result(Status.EAGER_1ST_RUN_FAIL, NOTHING_TO_COMPARE))
        with stage(announce, "second eager run", Status.EAGER_2ND_RUN_FAIL):
            second = self._run(self._instance())
        tolerance = self._rules.tolerance if torch.version.hip else 0
        if differing := disagreement(first, second, None, tol=tolerance, equal_nan=self._equal_nan):
            reason = f"{differing.key[1]} differs between two eager runs"
            raise CellEnded(Result(Status.EAGER_TWO_RUNS_DIFFER, reason, differing.evidence))
        return first

    def _instance(self) -> Instance:
        return self.subject.instance(share_weights=False if self._optimizes() else None)

    def _optimizes(self) -> bool:
        config = self.subject.config
        return config.training and config.device == "cuda" and self._rules.optimizer != "none"

    def _too_large_to_copy(self) -> bool:
        subject = self.subject
        widens = subject.loaded.read_only_weights and not subject.config.training
        return widens and sum(w.nbytes for w in subject.model.parameters()) > _LARGEST_COPIED

    def _run_fp64(self) -> Any:
        try:
            if self._too_large_to_copy():
                instance = self.subject.instance(torch.float64, share_weights=True)
                with torch.no_grad(), in_float64(Float64([])):
                    results = invoke(instance.model, instance.calls[0])
            else:
                results = self._run(self.subject.instance(torch.float64))
        except Exception as error:
            log.warning("no fp64 reference", exc_info=True)
            self.subject.notes.append(
                f"compared by cosine similarity: the fp64 run raised {headline(error)}"
            )
            return None
        return internals.tree_map_only(
            torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, results
        )

    def _run(
        self,
        instance: Instance,
        compile_step: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda step: step,
    ) -> Any:
        seed_everything(self.subject.job.seed)
        training = self.subject.config.training
        step = compile_step(self._training_step(instance) if training else self._inference_step())
        with torch.set_grad_enabled(training):
            for iteration in range(1, ITERATIONS + 1):
                results = step(instance.model, instance.calls[0], iteration == ITERATIONS)
        self.subject.device.synchronize()
        if not training:
            return results
        named = dict(zip(_TRAINING_RESULTS, results, strict=False))
        return {**named, "input gradients": results[len(_TRAINING_RESULTS) :]}

    def _autocast(self) -> Callable[[], torch.autocast]:
        """A context that Dynamo can trace, since the whole step is compiled."""
        kind, dtype = self.subject.device.kind, self.subject.precision.autocast
        return lambda: torch.autocast(kind, dtype=dtype, enabled=dtype is not None)

    def _inference_step(self) -> Callable[..., Any]:
        autocast = self._autocast()

        def step(model: torch.nn.Module, inputs: Inputs, last: bool) -> Any:
            with autocast():
                return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)

        return step

    def _training_step(self, instance: Instance) -> Callable[..., Any]:
        autocast, divisor = self._autocast(), self._rules.loss_divisor
        loss_of = self.subject.loaded.workload.loss or internals.reduce_to_scalar_loss
        optimizer = self._optimizer(instance.model) if self._optimizes() else None

        def step(model: torch.nn.Module, inputs: Inputs, last: bool) -> Any:
            own = internals.clone_inputs(inputs)
            (optimizer or model).zero_grad(True)
            with autocast():
                loss = loss_of(model(**own) if isinstance(own, Mapping) else model(*own))
                if divisor != 1:
                    loss = loss / divisor
            loss.backward()
            if optimizer is not None:
                optimizer.step()
            return internals.collect_results(model, None, loss, own) if last else None

        return step

    def _optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        weights = list(model.parameters())
        if self._rules.optimizer == "adam":
            capturable = weights[0].is_cuda
            return torch.optim.Adam(weights, _LEARNING_RATE, capturable=capturable, foreach=True)
        optimizer = torch.optim.SGD(weights, _LEARNING_RATE, foreach=True)
        optimizer.step = torch.compiler.disable(optimizer.step)  # type: ignore[method-assign]
        return optimizer


def upstream_compiler(subject: Subject, rules: UpstreamRules) -> Compiler:
    inputs = subject.calls[0]
    batch = batch_size(inputs) or 1
    dimensions = {}
    if subject.config.shape == "dynamic" and batch > 1 and rules.mark_batch:
        dimensions = {
            path: [tensor.shape.index(batch)]
            for path, tensor in tensors_in(inputs)
            if batch in tensor.shape
        }
    options = {"emulate_precision_casts": True} if rules.emulate_precision_casts else {}
    return Compiler(subject.job, dimensions, options)


def _largest_relative_errors(eager: Any, run: Any, fp64: Any) -> tuple[float | None, float | None]:
    """Compiled and eager, in the largest floating-point result. They decide nothing."""
    runs = [dict(tensors_in(results)) for results in (eager, run, fp64)]
    paired = [
        name
        for name, tensor in runs[0].items()
        if tensor.is_floating_point()
        and has_plain_storage(tensor)
        and not name.startswith("['parameters']")
        and all(name in other and other[name].shape == tensor.shape for other in runs)
    ]
    if not paired:
        return None, None
    largest = max(paired, key=lambda name: runs[0][name].numel())
    plain, compiled, precise = (tensors[largest].detach().cpu().flatten() for tensors in runs)
    stick = Yardstick.for_tensor(precise, plain)[0]
    return stick.relative(stick.measure(compiled)), stick.relative(stick.eager_error)


def disagreement(eager: Any, run: Any, fp64: Any, **options: Any) -> Mismatch | None:
    """None if torch's `same` accepts the run; otherwise the first value that it rejects."""
    if _complaint(eager, run, fp64, options) is None:
        return None
    name, evidence = next(_rejected("output", eager, run, fp64, options))
    return Mismatch((ITERATIONS - 1, name), "is out of bounds", evidence)


def _rejected(
    name: str, eager: Any, run: Any, fp64: Any, options: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """Rejected values, innermost first."""
    complaint = _complaint(eager, run, fp64, options)
    if complaint is None:
        return
    keys: list[Any] = []
    if isinstance(eager, dict) and isinstance(run, dict) and eager.keys() == run.keys():
        keys = sorted(eager, key=str)
    elif isinstance(eager, list | tuple) and isinstance(run, list | tuple):
        keys = list(range(len(eager))) if len(eager) == len(run) else []
    for key in keys:
        precise = None if fp64 is None else fp64[key]
        yield from _rejected(f"{name}[{key!r}]", eager[key], run[key], precise, options)
    yield name, complaint


def _complaint(eager: Any, run: Any, fp64: Any, options: dict[str, Any]) -> str | None:
    complaints = []

    def note(message: str, *args: Any) -> None:
        # Its own format has five decimals, which prints most float32 errors as 0.00000.
        complaints.append(rmse_line(*args[:6]) if message.startswith("RMSE") else message % args)

    try:
        if internals.same(eager, run, fp64, log_error=note, **options):
            return None
    except Exception as error:
        return f"the comparison raised {headline(error)}"
    return complaints[0] if complaints else "cosine similarity is below 0.99"
