"""Copied into each script, from its second line. Underscores keep clear of the model's names."""

import base64 as _base64
import io as _io
import pathlib as _pathlib
import pkgutil as _pkgutil
import random as _random
import traceback as _traceback
import typing as _typing

import torch
import torch._inductor.config

_Any = _typing.Any


def _beside_this_script(name: str) -> _pathlib.Path:
    return _pathlib.Path(__file__).with_name(name)


def _leaves(value: _Any, name: str) -> dict[str, _Any]:
    if isinstance(value, _typing.Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    elif hasattr(value, "__dataclass_fields__"):
        parts = [(f".{field}", getattr(value, field)) for field in value.__dataclass_fields__]
    else:
        return {name: value} if isinstance(value, torch.Tensor | int | float) else {}
    return {k: leaf for step, part in parts for k, leaf in _leaves(part, name + step).items()}


def _tensors(leaves: dict[str, _Any]) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


class _Function(torch.nn.Module):
    def __init__(self, function: _Any) -> None:
        super().__init__()
        self.function, self.owner = function, getattr(function, "__self__", None)

    def forward(self, *args: _Any, **kwargs: _Any) -> _Any:
        return self.function(*args, **kwargs)


class _Reproduction:
    """Runs the model eagerly, in fp64 and compiled. Compiled may err a few times as much."""

    def __init__(self, settings: dict[str, _Any], data: _Any, builder: _Any) -> None:
        self.settings, self.builder = settings, builder
        self.data = _base64.b64decode(data) if isinstance(data, str) else data.read_bytes()

    def run(self) -> int:
        torch.set_num_threads(self.settings["threads"])
        torch.backends.cudnn.allow_tf32 = False
        eager, random = self.observe("eager")
        try:  # One seed draws other numbers in fp64.
            reference = eager if random else self.observe("fp64")[0]
        except Exception:
            reference = eager
        print("compiling", flush=True)
        try:
            with (
                torch._dynamo.config.patch(self.settings["dynamo_config"]),
                torch._inductor.config.patch(self.settings["inductor_config"]),
            ):
                compiled = self.observe("compiled")[0]
        except Exception as error:
            _traceback.print_exc()
            print(f"REPRODUCED, an error: {type(error).__name__}")
            return 1
        wanted = [key for key in eager if key[1] == self.settings["compare"]]
        for key in wanted or eager:
            if problem := self.compare(compiled.get(key), eager[key], reference.get(key)):
                print(f"REPRODUCED, a wrong value: {key[1]} on call {key[0] + 1} {problem}")
                return 1
        print("compiled agrees with eager")
        return 0

    def build(self, how: str) -> tuple[_Any, list[_Any], _Any]:
        settings, loss = self.settings, None
        data = torch.load(_io.BytesIO(self.data), settings["device"], weights_only=False)
        model = data.get("model")
        if model is None:
            self.seed()
            model, loss = self.builder()
            model = model if isinstance(model, torch.nn.Module) else _Function(model)
            model = model.get_submodule(settings["submodule"])
            model.to(settings["device"], getattr(torch, settings["dtype"]))
            model.load_state_dict(data["weights"], assign=True)
            for module, training in zip(model.modules(), data["training"], strict=True):
                module.training = training
        if how == "fp64":
            model.double()
            for tensor in _tensors(_leaves(data["calls"], "")).values():
                tensor.data = tensor.data.double() if tensor.is_floating_point() else tensor.data
        return model, data["calls"], None if settings["submodule"] else loss

    def seed(self) -> None:
        _random.seed(self.settings["seed"])
        torch.manual_seed(self.settings["seed"])

    def compile(self, model: _Any, calls: list[_Any]) -> _Any:
        backend, shapes = self.settings["backend"], torch.export.ShapesCollection()
        for inputs in calls:
            for name, tensor in _tensors(_leaves(inputs, "inputs")).items():
                dims = self.settings["dynamic"].get(name, [])
                if backend == "aoti":
                    shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
                else:
                    torch._dynamo.maybe_mark_dynamic(tensor, dims)
        if backend != "aoti":
            own = ":" in backend
            return torch.compile(model, backend=_pkgutil.resolve_name(backend) if own else backend)
        packages: dict[str, _Any] = {}

        def exported(*args: _Any, **kwargs: _Any) -> _Any:
            sizes = [t.shape for t in _tensors(_leaves((args, kwargs), "")).values()]
            key = "" if self.settings["dynamic"] else str(sizes)
            if key not in packages:
                program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
                package = torch._inductor.aoti_compile_and_package(program)
                packages[key] = torch._inductor.aoti_load_package(package)
            return packages[key](*args, **kwargs)

        return exported

    def observe(self, how: str) -> tuple[dict[tuple[int, str], _Any], bool]:
        """All that each call returns or changes, and whether the model drew random numbers."""
        settings = self.settings
        model, calls, loss_of = self.build(how)
        forward = self.compile(model, calls) if how == "compiled" else model
        amp = getattr(torch, settings["autocast"]) if settings["autocast"] else None
        self.seed()
        before, seen = torch.get_rng_state(), {}
        for index, inputs in enumerate(calls):
            with torch.set_grad_enabled(settings["training"]):
                with torch.autocast(settings["device"], amp, amp is not None and how != "fp64"):
                    returned = forward(**inputs) if isinstance(inputs, dict) else forward(*inputs)
                    loss = loss_of(returned) if loss_of and settings["training"] else None
                outputs = _leaves(returned, "output")
                if settings["training"]:
                    self.backward(outputs, loss)
            state = {
                f"model.{n}": t for n, t in (*model.named_parameters(), *model.named_buffers())
            }
            others = _leaves(inputs, "inputs") | state
            grads = {f"{n}.grad": t.grad for n, t in _tensors(others).items() if t.grad is not None}
            for name, value in (outputs | others | grads).items():
                shared = self.sharers(value, others) if name in outputs else []
                seen[index, name] = torch.as_tensor(value).detach().cpu().clone(), shared
            for tensor in _tensors(others).values():
                tensor.grad = None
        return seen, not before.equal(torch.get_rng_state())

    def backward(self, outputs: dict[str, _Any], loss: _Any) -> None:
        generator = torch.Generator().manual_seed(0)
        terms = [
            (output * torch.randn(output.shape, generator=generator).bfloat16().to(output)).sum()
            for output in _tensors(outputs).values()
            if output.requires_grad
        ]
        torch.autograd.backward(terms if loss is None else [loss])

    def sharers(self, value: _Any, others: dict[str, _Any]) -> list[str]:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return []
        memory = value.untyped_storage().data_ptr()
        return [n for n, t in _tensors(others).items() if t.untyped_storage().data_ptr() == memory]

    def compare(self, compiled: _Any, eager: _Any, reference: _Any) -> str | None:
        if compiled is None:
            return "is absent" if eager[0].any() else None
        (got, got_shared), (plain, plain_shared) = compiled, eager
        if (got.dtype, got.shape) != (plain.dtype, plain.shape):
            return f"is {got.dtype} {got.shape}, but {plain.dtype} {plain.shape} in eager"
        if got_shared != plain_shared:
            return f"shares memory with {got_shared}, but with {plain_shared} in eager"
        aim = reference[0] if reference and reference[0].shape == plain.shape else plain
        if not plain.is_floating_point():
            wrong = (got != plain) & (got != aim)
            return f"differs in {int(wrong.sum())} elements" if wrong.any() else None
        finite = plain.isfinite() & aim.isfinite()
        if (got.isfinite() != plain.isfinite()).logical_and(got.isfinite() != aim.isfinite()).any():
            return "disagrees with eager on where NaN and infinity are"
        if not finite.any():
            return None
        got, plain, aim = (run.double()[finite] for run in (got, plain, aim))
        error, noise, size = (x.square().mean().sqrt() for x in (got - aim, plain - aim, aim))
        multiplier, floor = self.settings["multiplier"], self.settings["floor"]
        worst, usual = (((run - aim).abs() / (aim.abs() + size)).max() for run in (got, plain))
        if error > multiplier * noise + floor * size or worst > 3 * (multiplier * usual + floor):
            return (
                f"has an RMSE of {error:.3e}, where eager's is {noise:.3e} and its RMS {size:.3e}"
            )
        return None
