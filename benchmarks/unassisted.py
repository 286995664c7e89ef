"""Runs cells without the plugin's sharing, as the yardsticks of benchmarks/cost.py."""

import argparse
import functools
import multiprocessing
import os
from pathlib import Path

import torch

from pytest_inductor_accuracy.catalog import upstream_rules
from pytest_inductor_accuracy.check.runs.upstream_steps import ITERATIONS
from pytest_inductor_accuracy.check.upstream import upstream_compiler
from pytest_inductor_accuracy.child.cells import check_cell, open_cell
from pytest_inductor_accuracy.child.frame_stack import call_with_roomy_stack
from pytest_inductor_accuracy.compiler import internals
from pytest_inductor_accuracy.compiler.fast_build import use_fast_build
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from pytest_inductor_accuracy.tensors.calls import invoke


def compile_and_run(job: Job) -> str:
    """What no checker can spare: no eager run, no reference and no comparison."""
    with open_cell(job) as subject:
        compiler = upstream_compiler(subject, upstream_rules(job.cell))
        autocast = subject.device.autocast(subject.precision.autocast)
        with compiler.active(), torch.no_grad(), autocast:
            compiled = compiler.compile(subject.model, subject.calls)
            for _ in range(ITERATIONS):
                invoke(compiled, subject.calls[0])
    return "ran"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="+", type=Cell.from_id)
    parser.add_argument("--bare", action="store_true", help="only compile and run")
    options = parser.parse_args()
    cores = usable_cores()
    jobs = [Job(cell, threads=max(2, cores), reuse=True) for cell in options.cells]
    if options.bare:
        internals.warm_up()
        use_fast_build(on_use=lambda: None)
        import timm  # noqa: F401
        import transformers.models.bert.modeling_bert  # noqa: F401

        tasks = [functools.partial(compile_and_run, job) for job in jobs]
        with multiprocessing.get_context("fork").Pool(cores, maxtasksperchild=1) as pool:
            found = pool.map(call_with_roomy_stack, tasks, chunksize=1)
    else:
        found = [check_cell(job).status for job in jobs]
    Path(f"{os.getpid()}.csv").write_text("\n".join(["accuracy", *found]))


if __name__ == "__main__":
    main()
