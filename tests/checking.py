"""Runs the real check in the test's own process."""

import torch

from pytest_inductor_accuracy import Workload
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.workload import Loaded

# With the eager backend, a branch on this is a miscompilation of the test's own choosing.
compiling = torch.compiler.is_compiling


def check(
    model, *inputs, more=(), loss=None, multiplier=None, options=None, kernel_check=True, **config
):
    config.setdefault("backend", "eager")
    cell = Cell("test_it.py", "model", Configuration(**config))
    job = Job(
        cell,
        inductor_config=options or {},
        threads=cell.config.threads or 2,
        kernel_check=kernel_check,
    )
    loaded = Loaded(Workload(model, inputs, more, loss), "test", multiplier=multiplier)
    return check_cell(job, loader=lambda job: loaded)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Stateful(torch.nn.Module):
    """A module whose forward is the given function of (self, *inputs)."""

    def __init__(self, forward, **state):
        super().__init__()
        self.body = forward
        for name, value in state.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *inputs):
        return self.body(self, *inputs)
