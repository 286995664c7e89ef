"""A made-up nightly of 5,400 cells and its baseline, with a few of every kind of result."""

import dataclasses
import random
from datetime import datetime, timezone

from pytest_inductor_accuracy.core.configuration import Configuration, multiply
from pytest_inductor_accuracy.results.baseline import Baseline
from pytest_inductor_accuracy.results.findings import Findings
from tests.records import PLATFORM, record

AXES = {
    "mode": ["inference", "training"],
    "dtype": ["float32", "bfloat16", "float16", "amp_bf16", "amp_fp16"],
    "shape": ["static", "dynamic"],
    "wrapper": ["default", "cpp"],
    "device": ["cpu"],
}
CONFIGS = multiply(AXES, Configuration())
PLAIN = CONFIGS[0].name
NAMED = ["hf_T5", "hf_T5_base", "hf_T5_generate", "hf_T5_large", "nanogpt"]
NAMED.append("a_model_with_a_long_name_patch16_224.fb_in22k_ft_in1k")
MODELS = [*NAMED, *(f"net_{n}" for n in range(135 - len(NAMED)))]
# The first five are new tonight.
FAILURES = [
    ("fail_accuracy", "output is off by 0.{n} of its RMS, {n}0 times its limit, on call 1"),
    ("fail_accuracy", "output disagrees on NaN or infinity in {n} of 640 elements on call 1"),
    ("fail_to_run", "RuntimeError: expected float32 for buf{n}, but it has size [{n}, 96]"),
    (
        "fail_to_run",
        "InductorError: LoweringException: AssertionError: the strides of convolution_{n} are not "
        "those that its layout was given, which had been frozen before the scheduler ran",
    ),
    ("crash", "the process died of SIGSEGV in its 'compiled run' phase"),
    ("fail_accuracy", "model.fc.grad is off by 0.0{n} of its RMS, {n} times its limit, on call 2"),
    ("timeout", "still in its 'compiled run' phase after 3600 s"),
    ("not_compiled", "no graph was compiled"),
]
# Each of these models has one cell that is out of the ordinary, in the first configuration.
EXPECTED, OFFLINE, SKIPPED, FIXED, MISSING, LOST, FRESH = (f"net_{n}" for n in range(100, 107))
GROWTHS = {"net_110": 8, "net_111": 300, "net_112": 40}
# They would round to the threshold of 0.8 on either side.
EDGES = {"net_113": 0.8002, "net_114": 0.7999}


def cell_id(model, config=PLAIN):
    return f"{'torchbench' if model in NAMED else 'timm'}::{model}::{config}"


def morning():
    draw, now, before = random.Random(0), {}, {}
    for number, model in enumerate(MODELS):
        for column, config in enumerate(CONFIGS):
            place = {"suite": cell_id(model).split("::")[0], "config": dataclasses.asdict(config)}
            noise = (1e-7 if config.dtype == "float32" else 1e-3) * 10 ** draw.random()
            figures = {"margin": 0.92 * draw.random(), "error": noise, "noise": noise}
            now[model, column] = before[model, column] = record(model, **place, **figures)
            if 10 <= number < 58 and column % 10 == number % 8:
                now[model, column] = _failure(model, number, place)
                if number % 8 >= 5:
                    before[model, column] = now[model, column]
    for model, factor in GROWTHS.items():
        before[model, 0] = record(model, margin=0.01, error=1e-7, noise=1e-7)
        now[model, 0] = record(model, margin=0.3, error=factor * 1e-7, noise=1e-7)
    now |= {(model, 0): record(model, margin=margin) for model, margin in EDGES.items()}
    known = record(EXPECTED, "fail_to_run", "NotImplementedError: no sparse kernel")
    now[EXPECTED, 0] = before[EXPECTED, 0] = dataclasses.replace(
        known, outcome="xfailed", expected="fail_to_run", expected_reason="it is sparse"
    )
    now[OFFLINE, 0] = record(OFFLINE, "infra_error", "No space left on device")
    now[SKIPPED, 0] = before[SKIPPED, 0] = record(SKIPPED, "skipped", "needs 90 GiB of memory")
    before[FIXED, 0] = record(FIXED, "crash", "died")
    del now[MISSING, 0], now[LOST, 0], before[FRESH, 0]
    old = _on_night(before.values(), 3, "0a1b2c3")
    return Findings(
        _on_night(now.values(), 4, "5c48869"),
        lost=["all of shard 4/4", cell_id(LOST)],
        baseline=Baseline({each.cell.id: each for each in old}),
    )


def _failure(model, number, place):
    status, reason = FAILURES[number % 8]
    figures = {}
    if status == "fail_accuracy":
        size = float("inf") if "NaN" in reason else 0.1 + number / 1000
        figures = {"margin": 1e4 * size, "error": size, "noise": 1e-7}
    reason = reason.format(n=number)
    return record(model, status, reason, detail=f"{reason}\n    more", **place, **figures)


def _on_night(records, day, commit):
    started = datetime(2026, 3, day, 2, 17, tzinfo=timezone.utc)
    platform = PLATFORM | {"torch_commit": commit}
    return [dataclasses.replace(each, started=started, platform=platform) for each in records]
