"""A run as the upstream harness makes it: a whole step, with its backward pass, is one function."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...compiler.internals import harness_function
from ...compiler.seeding import seed_everything
from ...core.boundary import hands_over
from ...core.device_types import device_type
from ...core.upstream_rules import UpstreamRules
from ...core.workload import Inputs
from ..subject import Instance, Subject
from .program import call_in_turn

# The upstream harness runs each step twice, and keeps the results of the second.
ITERATIONS = 2

_LEARNING_RATE = 0.01
_TRAINING_RESULTS = ("prediction", "loss", "gradients", "parameters", "buffers")

# It takes the model, the inputs, and whether this is the last iteration.
Step = Callable[[torch.nn.Module, Inputs, bool], Any]


def run_steps(
    subject: Subject,
    rules: UpstreamRules,
    instance: Instance,
    compile_step: Callable[[Step], Step] = lambda step: step,
) -> Any:
    """The results of the last iteration."""
    seed_everything(subject.options.seed)
    model, training = instance.model, subject.config.training
    step = _training_step(subject, rules, instance) if training else _inference_step(subject)
    calls = [(model, instance.calls[0], n == ITERATIONS) for n in range(1, ITERATIONS + 1)]
    with torch.set_grad_enabled(training):
        *_, results = call_in_turn(compile_step(step), calls)
    subject.device.synchronize()
    if not training:
        return results
    named = dict(zip(_TRAINING_RESULTS, results, strict=False))
    return {**named, "input gradients": results[len(_TRAINING_RESULTS) :]}


def instance_for_steps(subject: Subject, rules: UpstreamRules) -> Instance:
    """An optimizer writes to the weights, so a run that has one cannot share them."""
    return subject.instance(share_weights=False if _optimizes(subject, rules) else None)


def _optimizes(subject: Subject, rules: UpstreamRules) -> bool:
    wanted = subject.device.type.upstream_steps_optimizer and rules.optimizer != "none"
    return subject.config.training and wanted


def _autocast(subject: Subject) -> Callable[[], torch.autocast]:
    """Plain torch.autocast, which Dynamo can trace when it compiles the whole step."""
    kind, dtype = subject.device.kind, subject.precision.autocast
    return lambda: torch.autocast(kind, dtype=dtype, enabled=dtype is not None)


def _inference_step(subject: Subject) -> Step:
    autocast = _autocast(subject)

    @hands_over
    def step(model: torch.nn.Module, inputs: Inputs, last: bool) -> Any:
        with autocast():
            return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)

    return step


def _training_step(subject: Subject, rules: UpstreamRules, instance: Instance) -> Step:
    autocast, divisor = _autocast(subject), rules.loss_divisor
    loss_of = instance.loss or harness_function("reduce_to_scalar_loss")
    clone_inputs = harness_function("clone_inputs")
    collect_results = harness_function("collect_results")
    optimizer = _optimizer(rules, instance.model) if _optimizes(subject, rules) else None

    @hands_over
    def step(model: torch.nn.Module, inputs: Inputs, last: bool) -> Any:
        own = clone_inputs(inputs)
        (optimizer or model).zero_grad(True)
        with autocast():
            loss = loss_of(model(**own) if isinstance(own, Mapping) else model(*own))
            if divisor != 1:
                loss = loss / divisor
        loss.backward()
        if optimizer is not None:
            optimizer.step()
        return collect_results(model, None, loss, own) if last else None

    return step


@hands_over
def _optimizer(rules: UpstreamRules, model: torch.nn.Module) -> torch.optim.Optimizer:
    weights = list(model.parameters())
    if rules.optimizer == "adam":
        capturable = device_type(weights[0].device.type).has_cudagraphs
        return torch.optim.Adam(weights, _LEARNING_RATE, capturable=capturable, foreach=True)
    optimizer = torch.optim.SGD(weights, _LEARNING_RATE, foreach=True)
    optimizer.step = torch.compiler.disable(optimizer.step)  # type: ignore[method-assign]
    return optimizer
