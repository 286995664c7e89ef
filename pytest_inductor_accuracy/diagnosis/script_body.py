"""The main part of every script. `script.py` copies it there, after the model's own code.

Its names start with underscores, to keep clear of the model's. The modules that it imports from
this package are copied into the script too.
"""

import base64 as _base64
import contextlib as _contextlib
import io as _io
import numbers as _numbers
import os as _os
import pickle as _pickle
import pkgutil as _pkgutil
import random as _random
import sys as _sys
import traceback as _traceback
import types as _types
import typing as _typing
from unittest import mock as _mock

import numpy as _numpy
import torch
import torch._inductor.config

from ..check.runs import program as _checks_program
from ..compiler import draws as _checks_draws
from ..compiler import signs as _checks_signs
from ..tensors import aliasing as _checks_aliasing
from ..tensors import calls as _checks_calls
from ..tensors import leaves as _checks_leaves
from . import saved_limits as _checks_limits

_Any = _typing.Any
# The diagnosis looks for these in the script's output.
_COMPILING, _RAISED, _WRONG = "compiling", "REPRODUCED, an error", "REPRODUCED, a wrong value"
_ON_GPU = "--on-gpu"


def _state(model: torch.nn.Module) -> dict[str, _Any]:
    """Weights, buffers, and the tensors and numbers that modules keep in attributes."""
    attributes = {f"model.{name}": value for name, value in _checks_leaves.attribute_state(model)}
    return dict(_checks_leaves.tensors_in(model, "model")) | attributes


def _snapshot(value: _Any) -> _Any:
    if isinstance(value, _checks_leaves.Container | _checks_leaves.Opaque):
        return f"a {value.type_name}"
    if isinstance(value, BaseException):
        return "an exception"
    if isinstance(value, _numpy.ndarray | _numbers.Number):
        value = torch.from_numpy(_numpy.array(value))
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return value.detach().to_dense().cpu().clone()


def _form(value: _Any) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, torch.Tensor) else str(value)


def _tensors(leaves: dict[str, _Any]) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def _widen(tensors: list[torch.Tensor]) -> None:
    """To float64. Inputs that shared memory still share it."""
    floats = [(t, t.data) for t in dict.fromkeys(tensors) if t.is_floating_point()]
    wide: dict[int, torch.Tensor] = {}
    for tensor, data in floats:
        if data.layout != torch.strided or data.is_nested:
            tensor.data = data.double()
            continue
        storage = data.untyped_storage()
        if storage.data_ptr() not in wide:
            wide[storage.data_ptr()] = data.new_empty(0).set_(storage).to(torch.float64, copy=True)
        place = data.shape, data.stride(), data.storage_offset()
        tensor.data = wide[storage.data_ptr()].as_strided(*place)


class _Reproduction:
    """Runs the model eagerly, in fp64 and compiled. The bounds are those that the cell had."""

    def __init__(self, settings: dict[str, _Any], data: _Any, builder: _Any) -> None:
        if settings["emulate"] and _ON_GPU in _sys.argv:
            settings = settings | {"device": settings["emulate"], "emulate": None}
        self.settings, self.builder = settings, builder
        self.data = _base64.b64decode(data) if isinstance(data, str) else data.read_bytes()
        self.bounds: dict[tuple[int, str], _Any] = {}

        self.module = getattr(torch, settings["device"])
        # The cell's card, or another if this machine has fewer.
        card = settings["card"] and settings["card"] % self.module.device_count()
        self.device = torch.device(f"{settings['device']}:{card}" if card else settings["device"])

    def run(self) -> int:
        self.set_flags()
        with (
            _checks_draws.draws_by_position(self.device.type),
            _checks_signs.fixed_signs(self.device.type),
            self.emulating("cudas_operators"),
        ):
            return self.reproduce()

    def emulating(self, part: str) -> _Any:
        """Only the script of an emulated cell needs the package."""
        if not self.settings["emulate"]:
            return _contextlib.nullcontext()
        return _pkgutil.resolve_name(f"{self.settings['emulator']}:{part}")()

    def set_flags(self) -> None:
        """Sets torch's flags as the cell had them."""
        if self.device.index:
            self.module.set_device(self.device.index)
        torch.set_num_threads(self.settings["threads"])
        _os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        backends: _Any = torch.backends
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
        backends.cudnn.deterministic = backends.mkldnn.deterministic = True
        if self.settings["deterministic"]:
            torch.use_deterministic_algorithms(True, warn_only=True)
        for path, value in self.settings["torch_config"].items():
            owner, _, setting = f"torch.{path}".rpartition(".")
            setattr(_pkgutil.resolve_name(owner), setting, value)

    def random_state(self) -> list[list[int]]:
        """Of the host's generator, and of the card's own."""
        owners = (torch, self.module)
        return [each.get_rng_state().tolist() for each in owners if hasattr(each, "get_rng_state")]

    def reproduce(self) -> int:
        compiles_itself = self.settings["arrives_compiled"] or self.settings["has_program"]
        with torch.compiler.set_stance("force_eager" if compiles_itself else "default"):
            eager, random = self.observe("eager")
            try:  # One seed draws other numbers in fp64.
                reference = eager if random else self.observe("fp64")[0]
            except Exception:
                reference = eager
        print(_COMPILING, flush=True)
        try:
            with (
                torch._dynamo.config.patch(self.settings["dynamo_config"]),
                torch._inductor.config.patch(self.settings["inductor_config"]),
                self.replacing_inductor(),
                self.emulating("cudas_compiler"),
            ):
                compiled = self.observe("compiled")[0]
        except Exception as error:
            _traceback.print_exc()
            print(f"{_RAISED}: {type(error).__name__}")
            return 1
        name = self.settings["compare"]
        keys = [key for key in eager | compiled if name in (None, key[1])]
        if not keys:
            print(f"this script cannot see {name}, so it cannot tell whether the fault is there")
            return 2
        step = "yield" if self.settings["has_program"] else "call"
        for key in keys:
            runs = (run.get(key, ("absent", [])) for run in (compiled, eager, reference))
            if problem := self.compare(self.bounds.get(key), *runs):
                print(f"{_WRONG}: {key[1]} on {step} {key[0] + 1}: {problem}")
                return 1
        print("compiled agrees with eager")
        return 0

    def replacing_inductor(self) -> _Any:
        """The cell's backend also serves the model's own calls of torch.compile."""
        backend = self.settings["backend"]
        if backend == "inductor":
            return _contextlib.nullcontext()
        function = _pkgutil.resolve_name(backend) if ":" in backend else backend
        wrapper = torch._TorchCompileInductorWrapper
        inductor = wrapper.__call__

        def compile_graph(asked: _Any, graph: _Any, inputs: _Any, **_: _Any) -> _Any:
            with (
                _mock.patch.object(wrapper, "__call__", inductor),  # The backend may build on it.
                torch._inductor.config.patch(asked.config),
            ):
                return torch._dynamo.lookup_backend(function)(graph, inputs)

        return _mock.patch.object(wrapper, "__call__", compile_graph)

    def build(self, how: str) -> tuple[_Any, list[_Any], list[_Any]]:
        """The model, its calls, and the workload's loss, compile and program."""
        settings, functions = self.settings, [None] * 3
        data = self.load()
        model, self.bounds = data.get("model"), data["bounds"]
        if model is None:
            self.seed()
            model, *functions = self.builder()
            model = _checks_calls.as_module(model).get_submodule(settings["submodule"])
            model.to(self.device, settings["dtype"] and getattr(torch, settings["dtype"]))
            model.load_state_dict(data["weights"], assign=not self.holds_optimizer(model))
            for module, training in zip(model.modules(), data["training"], strict=True):
                module.training = training
        elif self.builder:  # A library's model, with a program.
            _, *functions = self.builder()
        if how == "fp64":
            model.double()
            _widen([tensor for _, tensor in _checks_leaves.tensors_in(data["calls"])])
        return model, data["calls"], [None] * 3 if settings["submodule"] else functions

    def load(self) -> _Any:
        """The classes of an operator's model are among the code that the script carries."""
        carried = self.settings["carried_module"]

        class Unpickler(_pickle.Unpickler):
            def find_class(self, module: str, name: str) -> _Any:
                if module.rpartition(".")[2] == carried:
                    return getattr(_checks_program, name)
                return super().find_class(module, name)

        pickle = _types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
        return torch.load(_io.BytesIO(self.data), self.device, pickle, weights_only=False)

    def holds_optimizer(self, model: torch.nn.Module) -> bool:
        """If so, its weights must stay the same objects."""
        attributes = (value for module in model.modules() for value in vars(module).values())
        return any(isinstance(value, torch.optim.Optimizer) for value in attributes)

    def seed(self) -> None:
        _random.seed(self.settings["seed"])
        _numpy.random.seed(self.settings["seed"])
        torch.manual_seed(self.settings["seed"])

    def compile(self, model: _Any, calls: list[_Any], own: _Any) -> _Any:
        backend, dynamic = self.settings["backend"], self.settings["dynamic"]
        if not self.settings["exported"]:
            for inputs in calls:
                for name, tensor in _checks_leaves.tensors_in(inputs, "inputs"):
                    torch._dynamo.maybe_mark_dynamic(tensor, dynamic.get(name, []))
            if own or self.settings["arrives_compiled"]:
                return _checks_program.compiled_by(own, model) if own else model
            backend = _pkgutil.resolve_name(backend) if ":" in backend else backend
            return torch.compile(model, backend=backend, fullgraph=self.settings["fullgraph"])
        packages: dict[str, _Any] = {}

        def exported(*args: _Any, **kwargs: _Any) -> _Any:
            sizes = [t.shape for _, t in _checks_leaves.tensors_in((args, kwargs))]
            key = "" if dynamic else str(sizes)
            if key not in packages:
                shapes = torch.export.ShapesCollection()
                for name, tensor in _checks_leaves.tensors_in(kwargs or args, "inputs"):
                    shapes[tensor] = dict.fromkeys(dynamic.get(name, []), torch.export.Dim.AUTO)
                program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
                packages[key] = program.module()
                if self.settings["exported"] == "aoti":
                    package = torch._inductor.aoti_compile_and_package(program)
                    packages[key] = torch._inductor.aoti_load_package(package)
            return packages[key](*args, **kwargs)

        return exported

    def observe(self, how: str) -> tuple[dict[tuple[int, str], _Any], bool]:
        """All that each call returns or changes, and whether the model drew random numbers."""
        settings = self.settings
        model, calls, (loss_of, own_compile, program) = self.build(how)
        forward = self.compile(model, calls, own_compile) if how == "compiled" else model
        amp = getattr(torch, settings["autocast"]) if settings["autocast"] else None
        self.seed()
        before, seen = self.random_state(), {}
        earlier: dict[str, _Any] = {}
        started: list[_Any] = []
        in_turn = _checks_program.in_manners(model, calls, settings["manners"])
        each_call = (started.append(inputs) or inputs for inputs in in_turn)  # type: ignore[func-returns-value]

        def autocast() -> _Any:
            wanted = amp is not None and how != "fp64"
            return torch.autocast(settings["device"], amp) if wanted else _contextlib.nullcontext()

        if program:
            given = _checks_program.stand_in(model, forward, autocast if amp else None)
            steps = _checks_program.run_program(program, given, each_call)
        else:
            backward = _checks_program.backpropagate if settings["training"] else None
            steps = _checks_program.call_in_turn(forward, each_call, autocast, loss_of, backward)
        with torch.set_grad_enabled(settings["training"]):
            for index, returned in enumerate(steps):
                walk, names = _checks_leaves.walk, _checks_leaves.weight_names(model)
                outputs = dict(walk(returned, "output", names=names))
                others = dict(walk(started[-1], "inputs", names=names)) | _state(model)
                grads = {
                    f"{name}.grad": torch.zeros_like(t) if t.grad is None else t.grad
                    for name, t in _tensors(others).items()
                    if settings["training"] and t.requires_grad and t.is_leaf
                }
                aliases = _checks_aliasing.find_aliases(
                    _tensors(outputs), _tensors(others | earlier)
                )
                for name, value in (outputs | others | grads).items():
                    shared = sorted(other for output, other in aliases if output == name)
                    seen[index, name] = _snapshot(value), shared
                for tensor in () if program else _tensors(others).values():
                    tensor.grad = None
                # CUDA graphs are left out, because they reuse their outputs by design.
                if not settings["inductor_config"]["triton.cudagraphs"]:
                    earlier = {
                        f"the previous step's {name}": value for name, value in outputs.items()
                    }
        return seen, before != self.random_state()

    def compare(self, limits: _Any, *runs: _Any) -> str | None:
        (got, got_shared), (plain, plain_shared), (aim, _) = runs
        if _form(got) != _form(plain):
            return f"it is {_form(got)}, but {_form(plain)} in eager"
        if got_shared != plain_shared:
            return f"it shares memory with {got_shared}, but with {plain_shared} in eager"
        if not isinstance(plain, torch.Tensor):
            return None
        aim = aim if getattr(aim, "shape", None) == plain.shape else plain
        return _checks_limits.breach(limits, got, plain, aim)
