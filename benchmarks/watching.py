"""Measures what watching with the defaults costs a training job.

    python -m benchmarks.watching [--size small,medium] [--steps 2000] [--pairs 3]

The job trains a GPT-2 with dropout and AdamW. It runs by itself and under `inductor-accuracy
watch` in turn, after one run of each to fill the caches. The table has the medians.
"""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from pytest_inductor_accuracy import watch_compiled

_WARM_STEPS = 10
_STEPS_PER_TURN = 100
_MIB = 2**20


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    tokens: int


_SIZES = {
    "small": Size(2, 64, 8, 32),
    "medium": Size(4, 128, 12, 64),
    "large": Size(6, 384, 8, 128),
}


def _trainer(size: Size) -> Callable[[], None]:
    """Returns a function that makes one step."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {"n_layer": size.layers, "n_embd": size.width, "n_positions": size.tokens}
    ids = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(n_head=4, use_cache=False, **shape, **ids)).train()
    compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters())

    def step() -> None:
        tokens = torch.randint(256, (size.batch, size.tokens))
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def alternate(size: Size, steps: int) -> float:
    """The ratio for steps that are not due. Turns in one process cancel the machine's drift."""
    step, turns = _trainer(size), []
    for is_watched in [True, False] * (steps // _STEPS_PER_TURN):
        with watch_compiled() if is_watched else contextlib.nullcontext():
            timeit.timeit(step, number=_WARM_STEPS)
            turns.append(timeit.timeit(step, "gc.enable()", number=_STEPS_PER_TURN))
    return statistics.median(a / b for a, b in zip(turns[::2], turns[1::2], strict=True))


def train(size: Size, steps: int) -> dict[str, float]:
    make_step = _trainer(size)
    times, memory = [time.perf_counter()], []
    for step in range(steps):
        make_step()
        times.append(time.perf_counter())
        memory += [psutil.Process().memory_info().rss] * (step % 20 == 0)
    half, quarter = len(memory) // 2, len(memory) // 4
    return {
        "first steps, s": times[_WARM_STEPS] - times[0],
        "later steps, s": times[-1] - times[_WARM_STEPS],
        "peak, MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / _MIB,
        "growth, MiB": (max(memory[-quarter - 1 :]) - max(memory[quarter : half + 1])) / _MIB,
    }


def _run(size: str, steps: int, is_watched: bool) -> dict[str, float]:
    job = [sys.executable, "-m", "benchmarks.watching", "--job", f"--size={size}"]
    with tempfile.TemporaryDirectory() as folder:
        cli = [sys.executable, "-m", "pytest_inductor_accuracy.cli"]
        watch = [*cli, "watch", f"--results-dir={folder}", "--"] * is_watched
        ran = subprocess.run([*watch, *job, f"--steps={steps}"], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr)
    figures: dict[str, float] = json.loads(ran.stdout.splitlines()[-1])
    return figures


def _compare(size: str, steps: int, pairs: int) -> None:
    for is_watched in (False, True):
        _run(size, 2 * _WARM_STEPS, is_watched)
    runs = [[_run(size, steps, is_watched) for is_watched in (False, True)] for _ in range(pairs)]
    for figure in runs[0][0]:
        plain, watched = (statistics.median(pair[at][figure] for pair in runs) for at in (0, 1))
        ratios = ", ".join(f"{b[figure] / a[figure]:.3f}" for a, b in runs if a[figure] > 1)
        print(f"| {size} | {figure} | {plain:.1f} | {watched:.1f} | {ratios} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small,medium", help=", ".join(_SIZES))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--job", action="store_true", help="be the job itself")
    parser.add_argument("--alternate", action="store_true", help="take turns in one process")
    options = parser.parse_args(arguments)
    if options.alternate:
        for size in options.size.split(","):
            print(f"{size}: {alternate(_SIZES[size], options.steps):.3f}")
        return
    if options.job:
        print(json.dumps(train(_SIZES[options.size], options.steps)))
        return
    print("| size | figure | alone | watched | ratio in each pair |\n|---|---|---|---|---|")
    for size in options.size.split(","):
        _compare(size, options.steps, options.pairs)


if __name__ == "__main__":
    main()
