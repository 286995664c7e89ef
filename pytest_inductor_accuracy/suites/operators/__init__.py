"""Builds the cells of torch's operators, from the samples in its OpInfo database."""

import random

import torch

from ... import catalog
from ...compiler.op_database import operator_infos
from ...core.errors import CannotRunHere
from ...core.job import Job
from ...core.operator_samples import SampleAccount
from ...core.workload import Loaded, Workload
from ...tensors.devices import open_device
from ...tensors.precision import PRECISIONS
from .choosing import Chooser
from .sample_model import OperatorModel
from .trial_calls import Rehearsal

_SAMPLES_AT_SMALL_SCALE = 3


def load(job: Job) -> Loaded:
    name, config = job.cell.model, job.cell.config
    if config.pretrained or config.optimizer or config.batch_size:
        raise CannotRunHere("--pretrained, --optimizer and --batch-size do not apply to operators")
    if name not in operator_infos():
        raise CannotRunHere(f"torch {torch.__version__} has no operator {name}")
    recipe, device = catalog.recipe("operators", name), open_device(config.device, job.card).target
    if config.emulate and recipe.by_device:
        raise CannotRunHere(f"{name} has no reference under emulation: {recipe.reason}")
    rehearsal = Rehearsal(name, PRECISIONS[config.dtype], device, config.training)
    chooser = Chooser(
        operator_infos()[name], recipe, rehearsal, random.Random(f"{job.seed} {name}")
    )
    most = _SAMPLES_AT_SMALL_SCALE if config.scale == "small" else recipe.samples
    samples = chooser.choose(min(most, recipe.samples))
    if not chooser.given:
        raise CannotRunHere(f"torch has no sample of {name} in {config.dtype} on {device.type}")
    if not samples:
        raise CannotRunHere(f"eager refuses all {chooser.given} samples of {name}")
    account = SampleAccount(
        chooser.given,
        {sample.name: sample.written_out(name) for sample in samples},
        {sample.name: sample.written_out(name) for sample in chooser.refused},
    )
    calls = [samples]
    if config.shape == "dynamic":
        calls.append(list(map(chooser.at_second_size, samples)))
    wanted = [at for at, each in enumerate(samples) if not job.samples or each.name in job.samples]
    model = OperatorModel(name, {samples[at].name: samples[at].call for at in wanted})
    inputs = [({samples[at].name: call[at].inputs(device) for at in wanted},) for call in calls]
    return Loaded(Workload(model, inputs[0], inputs[1:]), "torch", samples=account)


def known_names() -> list[str]:
    return list(operator_infos())
