"""What each rank of test_ranks.py runs. It prints how each case ended, as a line of JSON.

Usage: python -m tests.check.rank_cases STORE RANK RANKS CASE...
"""

import contextlib
import datetime
import functools
import itertools
import json
import sys
import unittest
import warnings
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check import strict
from tests.check.faults import wrong_lowering
from tests.checking import Stateful, mlp, off_by_a_percent, randn, wrong_when

FAULTY_RANK = 1
TIMEOUT = datetime.timedelta(minutes=5)


def is_faulty():
    return distributed.get_rank() == FAULTY_RANK


def batch(rows=4):
    return (randn(rows, 8, seed=distributed.get_rank()),)


@functools.cache
def mesh():
    return distributed.init_device_mesh("cpu", (distributed.get_world_size(),))


def summed(x, group=None):
    return collectives.all_reduce(x, "sum", group or distributed.group.WORLD)


def plain_all_reduce(self, x):
    total = self.net(x)
    distributed.all_reduce(total.detach())
    return total.tanh()


def around(step=lambda x: x, group=None):
    """`step` comes between two collectives."""
    return Stateful(lambda self, x: summed(step(summed(self.net(x), group)), group), net=mlp())


def traceable(*layers):
    """Inside a wrapper, Dynamo passes over a module whose forward is torch's own."""
    return Stateful(lambda self, x: self.net(x), net=nn.Sequential(*layers))


MODELS = {
    "all_reduce": lambda: Stateful(plain_all_reduce, net=mlp()),
    "functional": around,
    "ddp": lambda: DistributedDataParallel(traceable(mlp(), nn.BatchNorm1d(8))),
    "fsdp": lambda: fully_shard(traceable(mlp()), mesh=mesh()),
    "tensor_parallel": lambda: parallel.parallelize_module(
        mlp(), mesh(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    ),
}


def check(model, inputs=None, backend="aot_eager", on_faulty_rank=None, **keywords):
    backend = on_faulty_rank if on_faulty_rank and is_faulty() else backend
    return assert_compiles_accurately(model, inputs or batch(), backend=backend, **keywords)


def right(model, mode, backend="aot_eager"):
    return check(MODELS[model](), mode=mode, backend=backend)


def wrong_graph(model, mode):
    return check(MODELS[model](), mode=mode, backend="eager", on_faulty_rank=off_by_a_percent)


def wrong_kernel(model, mode, watched="watched"):
    with wrong_lowering(torch.ops.aten.erf.default) if is_faulty() else contextlib.nullcontext():
        kernel_check = watched == "watched"
        return check(MODELS[model](), mode=mode, backend="inductor", kernel_check=kernel_check)


def wrong_after_the_last_collective():
    """Only the faulty rank wants more samples of noise."""
    return check(around(), on_faulty_rank=off_by_a_percent)


def refuse(*args):
    raise LookupError("not here")


def compiler_raises(model):
    """The others are refused a collective, which for the wrappers is in the backward pass."""
    return check(MODELS[model](), mode="training", on_faulty_rank=refuse)


def raises_between_collectives():
    return check(around(refuse) if is_faulty() else around())


def raises_before_any_collective():
    return check(around(), (randn(4, 3),) if is_faulty() else None)


def skips():
    def skip(x):
        raise unittest.SkipTest("not today")

    return check(around(skip) if is_faulty() else around())


def fails_itself():
    with (
        mock.patch.object(strict, "word_comparison", None)
        if is_faulty()
        else contextlib.nullcontext()
    ):
        return check(around())


def other_keywords():
    return check(around(), explore=is_faulty())


def wrong_keyword():
    return check(around(), mode="train" if is_faulty() else "inference")


def uneven_batches():
    return check(MODELS["ddp"](), batch(6 if is_faulty() else 4), mode="training", shape="dynamic")


def drops_a_collective():
    return check(around(), on_faulty_rank=lambda graph, inputs: lambda *args: (randn(4, 8),))


def other_sizes():
    return check(around(), batch(6 if is_faulty() else 4))


def has_no_fp64():
    return check(around(lambda x: x.view(torch.int32).view(x.dtype)) if is_faulty() else around())


def is_unsteady():
    counter = itertools.count(1)
    return check(around(lambda x: x * next(counter)) if is_faulty() else around())


def has_state_and_a_graph_break():
    """Only the faulty rank wants more calls, and a count of its operators."""

    def forward(self, x):
        if self.counts:
            self.calls += 1
            torch._dynamo.graph_break()
        return summed(self.net(x))

    return check(Stateful(forward, net=mlp(), calls=torch.zeros(()), counts=is_faulty()))


def sends():
    def forward(self, x):
        passed = self.net(x)
        (distributed.recv if is_faulty() else distributed.send)(passed, 1 - distributed.get_rank())
        return passed.sin()

    return check(Stateful(forward, net=mlp()), on_faulty_rank=off_by_a_percent)


def alone(fault="right"):
    if is_faulty():
        return check(mlp(), backend="eager" if fault == "right" else off_by_a_percent)


def explores(fault="right"):
    backend = wrong_when(lambda x, *_: not x.is_contiguous()) if fault == "wrong" else "eager"
    inputs = batch(5 if fault == "uneven" and is_faulty() else 4)
    return check(lambda x: summed(x.sin().sum(0)), inputs, "eager", backend, explore=True)


def draws():
    """Only the faulty rank has a generator to test."""
    step = torch.rand_like if is_faulty() else torch.cos
    return check(lambda x: summed(step(x)), (randn(()),), "inductor", explore=True)


def never_comes():
    distributed.barrier()
    distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
    try:
        return None if is_faulty() else check(around())
    finally:
        distributed.group.WORLD.set_timeout(TIMEOUT)


def twin():
    return check(around(), backend="inductor", wrapper="cpp")


def in_pairs():
    """Of four ranks, the last two never meet the faulty one."""
    group, _ = distributed.new_subgroups(2)
    return check(around(group=group), on_faulty_rank=off_by_a_percent)


def ddp_in_pairs():
    group, _ = distributed.new_subgroups(2)
    model = DistributedDataParallel(traceable(mlp()), process_group=group)
    return check(model, mode="training", backend="eager", on_faulty_rank=off_by_a_percent)


def ddp_that_cannot_be_copied():
    class Unique(Stateful):
        def __deepcopy__(self, memo):
            raise LookupError

    model = DistributedDataParallel(Unique(lambda self, x: self.net(x), net=mlp()))
    passed = check(model, mode="training")
    model(*batch()).sum().backward()
    gradient = next(model.parameters()).grad
    torch.testing.assert_close(summed(gradient) / 2, gradient)  # It is still averaged.
    return passed


def in_a_grid():
    """The last of four ranks meets the faulty one, and the third only meets those that do."""
    grid = distributed.init_device_mesh("cpu", (2, 2))
    rows, columns = grid.get_all_groups()
    model = Stateful(lambda self, x: summed(summed(self.net(x), rows), columns), net=mlp())
    return check(model, on_faulty_rank=off_by_a_percent)


def ending_of(case):
    name, *arguments = case.split()
    torch.manual_seed(0)
    try:
        passed = globals()[name](*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return f"passed: {passed}"


if __name__ == "__main__":
    store, rank, ranks, *cases = sys.argv[1:]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(store, int(ranks)),
        rank=int(rank),
        world_size=int(ranks),
        timeout=TIMEOUT,
    )
    for case in cases:
        print(json.dumps([case, ending_of(case)]), flush=True)
    distributed.barrier()
    distributed.destroy_process_group()
