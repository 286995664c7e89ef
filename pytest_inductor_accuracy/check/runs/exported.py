"""A model that torch.export has traced for one kind of input."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ...compiler import internals
from ...compiler.patching import call_compiler
from ...core.configuration import Configuration
from ...core.workload import Inputs
from ...tensors.calls import split_inputs
from ...tensors.leaves import tensors_in, walk
from ..subject import Dimensions


class Exported:
    """With `--export`, `run` is the exported graph. Otherwise it is AOTInductor's package of it.

    A package does not check its inputs, and may crash on the wrong ones. Ask `accepts` first.
    """

    def __init__(
        self, model: torch.nn.Module, inputs: Inputs, dynamic: Dimensions, config: Configuration
    ) -> None:
        shapes = torch.export.ShapesCollection()
        for path, tensor in tensors_in(inputs):
            shapes[tensor] = dict.fromkeys(dynamic.get(path, ()), torch.export.Dim.AUTO)
        args, kwargs = split_inputs(inputs)
        # The upstream harness's --export traces with Dynamo, which is not torch's default.
        strict = config.export and config.protocol == "upstream"
        program = call_compiler(
            torch.export.export, model, args, kwargs, dynamic_shapes=shapes, strict=strict
        )
        self.operators = sum(node.op == "call_function" for node in program.graph.nodes)
        self.symbolic = bool(program.range_constraints)
        self._layout = _layout(inputs)
        self._checked = call_compiler(program.module)
        self.run: Any = self._checked
        if not config.export:
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self.run = internals.compile_package(program, str(Path(self._folder.name, "model.pt2")))

    def accepts(self, inputs: Inputs) -> bool:
        return _layout(inputs) == self._layout and internals.passes_guards(
            self._checked, *split_inputs(inputs)
        )


def _layout(inputs: Inputs) -> list[Any]:
    return [
        (path, leaf.dtype, leaf.dim_order()) if isinstance(leaf, torch.Tensor) else path
        for path, leaf in walk(inputs, "")
    ]
