"""The axes and variants that say how a model is compiled and run."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .device_types import DEVICE_TYPES, HOST, device_type
from .errors import InputError, suggest

DEFAULT_DIAGNOSE_SECONDS = 900.0
DEFAULT_SEED = 1337

AXES: dict[str, tuple[str, ...]] = {
    "mode": ("inference", "training"),
    "dtype": ("float32", "bfloat16", "float16", "amp_bf16", "amp_fp16"),
    "shape": ("static", "dynamic"),
    "wrapper": ("default", "cpp", "aoti"),
    "device": tuple(name for name, known in DEVICE_TYPES.items() if known.is_in_all),
}
# The dtype that casts nothing. It is for users' own models, so `all` does not include it.
AS_GIVEN = "as_given"
AXIS_CHOICES = AXES | {"dtype": (*AXES["dtype"], AS_GIVEN)}
AXIS_DEFAULTS: dict[str, tuple[str, ...]] = {
    "mode": ("inference",),
    "dtype": ("float32",),
    "shape": ("static", "dynamic"),
    "wrapper": ("default", "cpp"),
    "device": (HOST.name,),
}
SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# The variants that are either on or off, in the order of their tokens in an id.
SWITCHES = ("freezing", "max_autotune", "cudagraphs", "channels_last", "pretrained")
# These are switches too, but their tokens stand at the end of an id.
LAST_SWITCHES = ("fullgraph", "export", "kv_cache", "explore")
OPTIMIZERS = ("sgd", "adamw")
BITWISE_KINDS = ("rerun", "warm", "batch", "eager")
EMULATIONS = ("cuda",)
_EMULATION_TOKENS = {f"emulated_{name}": name for name in EMULATIONS}
_BITWISE_TOKENS = {f"bitwise_{kind}": kind for kind in BITWISE_KINDS}
_LAST_TOKENS = ("fullgraph", "export", "kv_cache", *OPTIMIZERS, "explore")
_DEVICE_NAME = re.compile(r"[a-z][a-z0-9_]*")


@dataclass(frozen=True)
class Configuration:
    """Everything in a cell's id but the suite and the model.

    The first five fields are the axes, which every id names. The others are variants, which add a
    token to the id only when they differ from their default.
    """

    mode: str = "inference"
    dtype: str = "float32"
    shape: str = "static"
    wrapper: str = "default"
    device: str = HOST.name
    freezing: bool = False
    max_autotune: bool = False
    cudagraphs: bool = False
    channels_last: bool = False
    pretrained: bool = False
    threads: int | None = None
    batch_size: int | None = None
    backend: str = "inductor"
    scale: str = "full"
    protocol: str = "strict"
    fullgraph: bool = False
    kv_cache: bool = False
    optimizer: str | None = None
    explore: bool = False
    export: bool = False
    # In the order of `BITWISE_KINDS`.
    bitwise: tuple[str, ...] = ()
    # The device whose kernels Inductor generates, if that is not the one that they run on.
    emulate: str | None = None

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def is_exported(self) -> bool:
        """Whether the model goes through torch.export, and not through torch.compile."""
        return self.export or self.wrapper == "aoti"

    @property
    def uses_inductor(self) -> bool:
        return self.backend == "inductor" and not self.export

    @property
    def compiles_for_accelerator(self) -> bool:
        return device_type(self.emulate or self.device).is_accelerator

    @property
    def name(self) -> str:
        """The last part of the id."""
        tokens = [getattr(self, axis) for axis in AXES]
        tokens += [switch for switch in SWITCHES if getattr(self, switch)]
        if self.threads is not None:
            tokens.append(f"threads{self.threads}")
        if self.batch_size is not None:
            tokens.append(f"batch{self.batch_size}")
        if self.backend != "inductor":
            tokens.append(_backend_token(self.backend))
        if self.scale != "full":
            tokens.append(self.scale)
        if self.protocol != "strict":
            tokens.append(self.protocol)
        chosen = {self.optimizer, *(switch for switch in LAST_SWITCHES if getattr(self, switch))}
        tokens += [token for token in _LAST_TOKENS if token in chosen]
        tokens += [token for token, kind in _BITWISE_TOKENS.items() if kind in self.bitwise]
        tokens += [token for token, name in _EMULATION_TOKENS.items() if name == self.emulate]
        return "-".join(tokens)

    @property
    def conflict(self) -> str | None:
        """Why this combination cannot run, if it cannot."""
        if self.training and self.wrapper == "aoti":
            return "the aoti wrapper is for inference only"
        if self.training and self.freezing:
            return "freezing is for inference only"
        if self.emulate and (conflict := self._conflict_with_emulation):
            return conflict
        if self.cudagraphs and not device_type(self.device).has_cudagraphs:
            return "cudagraphs need the cuda device"
        if self.cudagraphs and self.wrapper == "aoti":
            return "the aoti wrapper does not use cudagraphs"
        if self.fullgraph and self.training and self.protocol == "upstream":
            return "the upstream protocol compiles backward(), which always breaks the graph"
        if self.kv_cache and self.training:
            return "kv-cache is for inference only"
        if self.optimizer and not self.training:
            return "an optimizer is for training only"
        if self.optimizer and self.fullgraph:
            return "fullgraph does not go with an optimizer, whose step always breaks the graph"
        if self.export and self.training:
            return "export is for inference only"
        if self.export and self.backend != "inductor":
            return "export runs the exported graph as it is, with no backend"
        if self.bitwise and self.protocol == "upstream":
            return "bitwise needs the strict protocol"
        if "batch" in self.bitwise and self.training:
            return "bitwise batch is for inference only, since gradients are sums over the batch"
        if "warm" in self.bitwise and self.is_exported:
            return "bitwise warm needs torch.compile, since an exported graph is never cached"
        if self.kv_cache or self.optimizer or self.explore:
            if self.protocol == "upstream":
                return "kv-cache, optimizer and explore need the strict protocol"
            if self.is_exported:
                return "kv-cache and explore need torch.compile, which aoti and export do not use"
        tunes_inductor = self.freezing or self.max_autotune or self.cudagraphs
        if not self.uses_inductor and (self.wrapper != "default" or tunes_inductor):
            return "wrappers, freezing, max-autotune and cudagraphs are for the inductor backend"
        return None

    @property
    def _conflict_with_emulation(self) -> str | None:
        if self.device != HOST.name:
            return "emulated kernels run on the cpu device"
        if self.wrapper != "default" or not self.uses_inductor:
            return "emulation needs the inductor backend, with its default wrapper"
        if self.protocol == "upstream":
            return "emulation needs the strict protocol"
        return None

    @classmethod
    def parse(cls, name: str, backend: str = "inductor") -> "Configuration":
        """Read the last part of an id.

        An id spells the backend `my.module:function` with underscores. Pass that as `backend` to
        get the real name back.
        """
        tokens = name.split("-")
        if len(tokens) < len(AXES):
            raise InputError(f"{name!r} is not of the form <{'>-<'.join(AXES)}>")
        fields: dict[str, Any] = {
            axis: parse_value(axis, token) for axis, token in zip(AXES, tokens, strict=False)
        }
        variants = tokens[len(AXES) :]
        for token in variants:
            fields.update({} if token in _BITWISE_TOKENS else _parse_variant(token, backend))
        bitwise = tuple(kind for token, kind in _BITWISE_TOKENS.items() if token in variants)
        return cls(**fields, bitwise=bitwise)


def parse_value(axis: str, word: str) -> str:
    name = word.strip().lower()
    return name if _may_be_a_device(axis, name) else parse_choice(axis, word, AXIS_CHOICES[axis])


def _may_be_a_device(axis: str, name: str) -> bool:
    """Only torch knows which devices there are, so any name will do for one here."""
    return axis == "device" and _DEVICE_NAME.fullmatch(name) is not None


def parse_choice(what: str, word: str, choices: Sequence[str]) -> str:
    value = word.strip().lower()
    value = SPELLINGS.get(value, value)
    if value not in choices:
        hint = suggest(word, choices)
        raise InputError(f"unknown {what} {word!r}.{hint} Choose from {', '.join(choices)}.")
    return value


def parse_choices(what: str, given: str | Iterable[str], choices: Sequence[str]) -> tuple[str, ...]:
    """Read comma-separated values, or `all`."""
    words = split_list(given)
    if not words:
        raise InputError(f"no {what} given. Choose from {', '.join(choices)}.")
    values = [parse_choice(what, word, (*choices, "all")) for word in words]
    return tuple(choices) if "all" in values else tuple(dict.fromkeys(values))


def parse_axis(axis: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """`all` stands for the values in `AXES`. Others may be named beside it."""
    words = split_list(given)
    asked = [word.lower() for word in words]
    devices = [name for name in asked if _may_be_a_device(axis, name) and name != "all"]
    named = parse_choices(axis, words, list(dict.fromkeys([*AXIS_CHOICES[axis], *devices])))
    return tuple(value for value in named if value != AS_GIVEN or AS_GIVEN in asked)


def parse_bitwise(given: Iterable[str]) -> tuple[str, ...]:
    named = parse_choices("kind", given, BITWISE_KINDS)
    return tuple(kind for kind in BITWISE_KINDS if kind in named)


def split_list(given: str | Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def multiply(axes: Mapping[str, Sequence[str]], variants: Configuration) -> list[Configuration]:
    """Every combination of the axes that can run. Raises InputError if none can."""
    combinations = [
        dataclasses.replace(variants, mode=mode, dtype=dtype, shape=shape, wrapper=wrap, device=on)
        for mode, dtype, shape, wrap, on in itertools.product(*(axes[axis] for axis in AXES))
    ]
    possible = [config for config in combinations if config.conflict is None]
    if not possible:
        raise InputError(f"{combinations[0].name} cannot run: {combinations[0].conflict}")
    return possible


def _backend_token(backend: str) -> str:
    return "backend_" + re.sub(r"[^A-Za-z0-9]", "_", backend)


def _parse_variant(token: str, backend: str) -> dict[str, Any]:
    if token in (*SWITCHES, *LAST_SWITCHES):
        return {token: True}
    if counted := re.fullmatch(r"(threads|batch)([1-9][0-9]*)", token):
        return {"threads" if counted[1] == "threads" else "batch_size": int(counted[2])}
    if re.fullmatch(r"backend_\w+", token):
        is_given = token == _backend_token(backend)
        return {"backend": backend if is_given else token.removeprefix("backend_")}
    if token in OPTIMIZERS:
        return {"optimizer": token}
    if token in _EMULATION_TOKENS:
        return {"emulate": _EMULATION_TOKENS[token]}
    if token == "small":
        return {"scale": token}
    if token == "upstream":
        return {"protocol": token}
    known = (*SWITCHES, "small", "upstream", *_LAST_TOKENS, *_BITWISE_TOKENS, *_EMULATION_TOKENS)
    hint = suggest(token, known)
    raise InputError(f"unknown variant {token!r}.{hint}")
