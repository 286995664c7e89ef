"""Updates catalog/sizes.csv, from which cells' memory and time are estimated.

python -m benchmarks.model_sizes [NAME ...]

It measures the named models, or in a few minutes all of them. Each runs once on the meta device,
which takes no memory. A model whose library is not installed keeps its row.
"""

import argparse
import contextlib
import csv
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from pytest_inductor_accuracy import Workload, catalog
from pytest_inductor_accuracy.catalog.estimates import SIZES_FILE
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import CannotRunHere
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.suites import MODEL_SUITES
from pytest_inductor_accuracy.suites.loaders import load
from pytest_inductor_accuracy.tensors.calls import invoke
from pytest_inductor_accuracy.tensors.eager_internals import TorchDispatchMode, tree_map_only
from pytest_inductor_accuracy.tensors.leaves import tensors_in


class Activations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        # Repeats of an operator at one shape mostly share a kernel.
        self.operators: list[str] = []
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            if not args[0].is_meta:
                return func(*args)
            return False if args[0].dtype == torch.bool else 1  # Meta tensors have no values.
        if any(tensor.is_meta for _, tensor in tensors_in(args)):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        if func is torch.ops.aten._grouped_mm.default:  # Its meta kernel takes only bfloat16.
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        result = func(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(func.overloadpacket):
            self.flops += count_flops(*args, **(kwargs or {}), out_val=result)
        if not func.is_view:
            self.operators.append(f"{func} {[tensor.shape for _, tensor in tensors_in(result)]}")
            self.sizes += (tensor.nbytes for _, tensor in tensors_in(result))
        return result


def mebibytes(sizes: Iterable[int]) -> int:
    return math.ceil(sum(sizes) / (1 << 20))


def weight_sizes(workload: Workload) -> list[int]:
    assert isinstance(workload.model, torch.nn.Module)
    return [weight.nbytes for weight in workload.model.parameters()]


def measure(suite: str, name: str) -> dict[str, Any]:
    with torch.device("meta"):
        workload, small = (
            load(Job(Cell(suite, name, Configuration(protocol="upstream", scale=scale)))).workload
            for scale in ("full", "small")
        )
        model = workload.model
        assert isinstance(model, torch.nn.Module)
        weights, small_weights = weight_sizes(workload), weight_sizes(small)
        saved: list[int] = []

        def note_saved(tensor: torch.Tensor) -> torch.Tensor:
            base = tensor if tensor._base is None else tensor._base
            saved.append(0 if isinstance(base, torch.nn.Parameter) else tensor.nbytes)
            return tensor

        activations, outputs = Activations(), None
        saving = torch.autograd.graph.saved_tensors_hooks(note_saved, lambda t: t)
        try:
            with activations, saving:
                outputs = invoke(model.eval(), workload.inputs)
        except (RuntimeError, NotImplementedError) as error:
            print(f"{name} needs real values, so its activations are undercounted: {error}")
    return {
        "suite": suite,
        "model": name,
        "weights": mebibytes(weights),
        "largest_weight": mebibytes([max(weights, default=0)]),
        "outputs": mebibytes(tensor.nbytes for _, tensor in tensors_in(outputs)),
        "largest_activation": mebibytes([max(activations.sizes)]),
        "saved_for_backward": mebibytes(saved),
        "operators": len(activations.operators),
        "distinct_operators": len(set(activations.operators)),
        "gigaflops": math.ceil(activations.flops / 1e9),
        "small_weights": mebibytes(small_weights),
        "small_largest_weight": mebibytes([max(small_weights, default=0)]),
    }


def main() -> None:
    listed = [(suite, name) for suite in MODEL_SUITES for name in catalog.model_names(suite)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    wanted = set(parser.parse_args().names)
    if unknown := wanted - {name for _, name in listed}:
        parser.error(f"no suite lists {min(unknown)}")
    with SIZES_FILE.open(newline="", encoding="utf-8") as file:
        rows = {(row["suite"], row["model"]): row for row in csv.DictReader(file)}
    for suite, name in listed:
        if name in wanted or not wanted:
            with contextlib.suppress(CannotRunHere):
                rows[suite, name] = measure(suite, name)
    kept = [rows[key] for key in listed if key in rows]
    with SIZES_FILE.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(kept[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept)


if __name__ == "__main__":
    main()
