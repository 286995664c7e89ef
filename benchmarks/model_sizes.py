"""Rewrites suites/sizes.csv, from which cells' memory is estimated. Run it after adding a model.

Each model runs once on the meta device, so this needs no memory and about two minutes.
"""

import csv
import math
from collections.abc import Iterable
from typing import Any

import torch

from pytest_inductor_accuracy.check.internals import TorchDispatchMode
from pytest_inductor_accuracy.check.leaves import tensors_in
from pytest_inductor_accuracy.check.subject import invoke
from pytest_inductor_accuracy.errors import CannotRunHere
from pytest_inductor_accuracy.execution.estimates import SIZES_FILE
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.matrix import SUITES, Cell, Configuration
from pytest_inductor_accuracy.suites import catalog
from pytest_inductor_accuracy.suites.loaded import load


class Activations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 1  # Meta tensors have no values.
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.sizes += (tensor.nbytes for _, tensor in tensors_in(result))
        return result


def mebibytes(sizes: Iterable[int]) -> int:
    return math.ceil(sum(sizes) / (1 << 20))


def measure(suite: str, name: str) -> dict[str, Any]:
    with torch.device("meta"):
        workload = load(Job(Cell(suite, name, Configuration(protocol="upstream")))).workload
        model = workload.model
        assert isinstance(model, torch.nn.Module)
        weights = [weight.nbytes for weight in model.parameters()]
        saved: list[int] = []

        def note_saved(tensor: torch.Tensor) -> torch.Tensor:
            base = tensor if tensor._base is None else tensor._base
            saved.append(0 if isinstance(base, torch.nn.Parameter) else tensor.nbytes)
            return tensor

        activations, outputs = Activations(), None
        try:
            with activations, torch.autograd.graph.saved_tensors_hooks(note_saved, lambda t: t):
                outputs = invoke(model.eval(), workload.inputs)
        except (RuntimeError, NotImplementedError) as error:
            print(f"{name} needs real values, so its activations are undercounted: {error}")
    return {
        "suite": suite,
        "model": name,
        "weights": mebibytes(weights),
        "largest_weight": mebibytes([max(weights)]),
        "outputs": mebibytes(tensor.nbytes for _, tensor in tensors_in(outputs)),
        "largest_activation": mebibytes([max(activations.sizes)]),
        "saved_for_backward": mebibytes(saved),
    }


def main() -> None:
    rows = []
    for suite in SUITES:
        for name in catalog.model_names(suite):
            try:
                rows.append(measure(suite, name))
            except CannotRunHere:
                continue
    with SIZES_FILE.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
