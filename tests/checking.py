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


OFF_BY_A_PERCENT = f"{__name__}:off_by_a_percent"


def off_by_a_percent(graph, example_inputs):
    """A backend that scales the floating-point outputs of each graph."""

    def scaled(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value * 1.01 if is_float else value

    return lambda *inputs: tuple(map(scaled, graph(*inputs)))


def wrong_when(condition):
    """A backend that is off by 1% on just those tensors that meet the condition."""

    def backend(graph, example_inputs):
        wrong = off_by_a_percent(graph, example_inputs)

        def run(*args):
            tensors = [arg for arg in args if type(arg) is torch.Tensor]
            return wrong(*args) if condition(*tensors) else graph(*args)

        return run

    return backend


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))


def check(
    model, *inputs, more=(), loss=None, multiplier=None, options=None, kernel_check=True, **config
):
    config.setdefault("backend", "eager")
    narrows = config.pop("narrows", False)  # It takes further compilations.
    own = {name: config.pop(name, None) for name in ("compile", "program")}
    cell = Cell("test_it.py", "model", Configuration(**config))
    job = Job(
        cell,
        inductor_config=options or {},
        threads=cell.config.threads or 2,
        kernel_check=kernel_check,
        narrows=narrows,
    )
    loaded = Loaded(Workload(model, inputs, more, loss, **own), "test", multiplier=multiplier)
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
