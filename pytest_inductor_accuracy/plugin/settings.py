"""The options of a run, read from the command line and the ini file, and checked."""

import ast
import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from ..catalog import model_names
from ..core import configuration
from ..core.configuration import (
    DEFAULT_DIAGNOSE_SECONDS,
    Configuration,
    parse_axis,
    parse_choice,
    parse_choices,
    split_list,
)
from ..core.errors import InputError
from ..core.plumbing.durations import parse_duration
from ..core.suites import MODEL_SUITES, SUITES, suite_called
from ..expectations.lookup import ExpectedFolder, shipped_folder
from ..expectations.update import check_folders
from ..results.run_plan import MOST_SHARDS
from .options import OPTIONS

T = TypeVar("T")

_DEFAULT_TIMEOUT = 3600.0
_LARGEST_BATCH = 1 << 24
_LARGEST_SEED = (1 << 32) - 1  # NumPy takes no larger one.
_MOST_RERUNS = 1000
_MOST_THREADS = 4096
# --inductor-config refuses these Inductor settings, because a cell's id must show them. Each maps
# to the option to use instead.
_SETTINGS_IN_THE_ID = {
    "cpp_wrapper": "--wrapper cpp",
    "fx_wrapper": "--wrapper",
    "freezing": "--freezing",
    "max_autotune": "--max-autotune",
    "triton.cudagraphs": "--cudagraphs",
}


@dataclass(frozen=True)
class Settings:
    """The checked options of a run. The command line takes precedence over the ini file."""

    # The names of the options on the command line, as opposed to in the ini file.
    typed: frozenset[str]
    # The names in `typed`, and those of the options that the ini file or -o sets.
    given: frozenset[str]
    # The argument of pytest's -c.
    chosen_ini: Path | None
    suites: tuple[str, ...]
    models: tuple[str, ...]
    axes: Mapping[str, tuple[str, ...]]
    variants: Configuration
    inductor_config: Mapping[str, Any]
    torch_config: Mapping[str, Any]
    seed: int
    # Read in this order, so that the last wins. By default: the shipped rows, then expected/.
    expected_dirs: tuple[Path, ...]
    default_expected_dirs: bool
    update_expected: bool
    graph_breaks: str
    results_dir: Path | None
    resume: bool
    cell_timeout: float
    cold: bool
    stock_build: bool
    kernel_check: bool
    # Maps a suite's name to the checkout that its models come from.
    checkouts: Mapping[str, Path]
    # The I and N of `--shard I/N`. I counts from 1.
    shard: tuple[int, int] | None
    baseline: Path | None
    footprints: bool
    changed: Path | None
    # In seconds.
    budget: float | None
    confirm: int
    # None without --diagnose.
    diagnose_timeout: float | None
    # Whether pytest captures no output, as with -s.
    streams_output: bool

    @property
    def own_expected_dirs(self) -> tuple[Path, ...]:
        """The user's expected folders, without the default one that ships with this package."""
        return self.expected_dirs[-1:] if self.default_expected_dirs else self.expected_dirs


def read_settings(config: pytest.Config, expected: Mapping[str, Any] | None = None) -> Settings:
    """Read and check the options.

    An xdist worker passes `expected`, from the controlling process's `share_expected`, because the
    expected folders may not exist on the worker's machine.
    """
    given = _Given(config)
    updating = given.is_set("update-expected")
    expected = expected or _find_expected(config, given, updating)
    switches = (*configuration.SWITCHES, *configuration.LAST_SWITCHES)
    variants = Configuration(
        **{switch: given.is_set(switch.replace("_", "-")) for switch in switches},  # type: ignore[arg-type]
        threads=given.last("threads", _threads, None),
        batch_size=given.last("batch-size", lambda text: _whole(text, 1, _LARGEST_BATCH), None),
        backend=given.last("backend", str.strip, "inductor"),
        scale=given.choice("scale", ("full", "small"), "full"),
        protocol=given.choice("protocol", ("strict", "upstream"), expected["protocol"]),
        optimizer=given.choice("optimizer", configuration.OPTIMIZERS, "") or None,
        bitwise=given.parse("bitwise", configuration.parse_bitwise, ()),
        emulate=given.choice("emulate", configuration.EMULATIONS, "") or None,
    )
    return Settings(
        typed=given.typed,
        given=frozenset(option.name for option in OPTIONS if given.is_set(option.name)),
        chosen_ini=config.inipath if config.getoption("inifilename") else None,
        suites=(suites := given.parse("suite", _suites, MODEL_SUITES)),
        models=tuple(given.parse("model", lambda texts: _names(texts, suites), [])),
        axes={axis: given.axis(axis) for axis in configuration.AXES},
        variants=variants,
        inductor_config=given.parse("inductor-config", lambda ts: dict(map(_setting, ts)), {}),
        torch_config=given.parse("torch-config", lambda ts: dict(map(_torch_setting, ts)), {}),
        seed=given.last(
            "seed", lambda text: _whole(text, 0, _LARGEST_SEED), configuration.DEFAULT_SEED
        ),
        expected_dirs=tuple(map(Path, expected["folders"])),
        default_expected_dirs=expected["default"],
        update_expected=updating,
        graph_breaks=given.choice("graph-breaks", ("strict", "warn", "ignore"), "strict"),
        results_dir=read_results_dir(config),
        resume=given.is_set("resume"),
        cell_timeout=given.last("cell-timeout", _seconds, _DEFAULT_TIMEOUT),
        cold=given.is_set("cold"),
        stock_build=given.is_set("stock-build"),
        kernel_check=not given.is_set("no-kernel-check"),
        checkouts=_checkouts(given),
        shard=given.last("shard", _shard, None),
        baseline=next(reversed(given.paths("baseline", files_too=True)), None),
        footprints=given.is_set("footprints"),
        changed=given.last(
            "changed", functools.partial(_diff_path, given.base_of("changed")), None
        ),
        budget=given.last("budget", parse_duration, None),
        confirm=given.last("confirm", lambda text: _whole(text, 0, _MOST_RERUNS), 0),
        diagnose_timeout=read_diagnose_timeout(config),
        streams_output=config.getoption("capture", None) in ("no", "tee-sys"),
    )


def read_results_dir(config: pytest.Config) -> Path | None:
    return next(reversed(_Given(config).paths("results-dir")), None)


def read_diagnose_timeout(config: pytest.Config) -> float | None:
    given = _Given(config)
    seconds = given.last("diagnose-timeout", _seconds, DEFAULT_DIAGNOSE_SECONDS)
    return seconds if given.is_set("diagnose") else None


def share_expected(settings: Settings) -> dict[str, Any]:
    """Return the `expected` argument for a worker's `read_settings`."""
    return {
        "folders": list(map(str, settings.expected_dirs)),
        "default": settings.default_expected_dirs,
        "protocol": settings.variants.protocol,
    }


def _find_expected(config: pytest.Config, given: "_Given", updating: bool) -> dict[str, Any]:
    chosen = given.paths("expected-dir")
    folders = chosen or [shipped_folder(), config.rootpath.resolve() / "expected"]
    check_folders(chosen, folders[-1] if updating else None)
    theirs = any(ExpectedFolder(folder).layout != "own" for folder in chosen)
    return {
        "folders": folders,
        "default": not chosen,
        "protocol": "upstream" if theirs else "strict",
    }


class _Given:
    """Reads an option from the command line, or else the ini file. Errors name the source."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._keys = {option.name: option.key for option in OPTIONS}
        self.typed = frozenset(name for name, key in self._keys.items() if config.getoption(key))

    def is_set(self, name: str) -> bool:
        return name in self.typed or bool(self._ini(name))

    def parse(self, name: str, parse: Callable[[list[str]], T], default: T) -> T:
        if name in self.typed:
            source, texts = f"--{name}", self._config.getoption(self._keys[name])
        else:
            value = self._ini(name)
            source = f"{self._config.inipath or '-o'}: {self._keys[name]}"
            texts = value if isinstance(value, list) else (value or "").strip().splitlines()
        try:
            return parse(texts) if texts else default
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def last(self, name: str, parse: Callable[[str], T], default: T) -> T:
        return self.parse(name, lambda texts: parse(texts[-1]), default)

    def choice(self, name: str, choices: tuple[str, ...], default: str) -> str:
        return self.last(name, lambda text: parse_choice("value", text, choices), default)

    def axis(self, name: str) -> tuple[str, ...]:
        return self.parse(
            name, lambda texts: parse_axis(name, texts), configuration.AXIS_DEFAULTS[name]
        )

    def base_of(self, name: str) -> Path:
        """The folder that the option's relative paths start from."""
        in_ini = name not in self.typed and self._config.inipath
        return in_ini.parent if in_ini else self._config.invocation_params.dir

    def paths(self, name: str, files_too: bool = False) -> list[Path]:
        base = self.base_of(name)
        return self.parse(name, lambda texts: [_path(base, t, files_too) for t in texts], [])

    def _ini(self, name: str) -> Any:
        try:
            return self._config.getini(self._keys[name])
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise InputError(f"{self._keys[name]} in the ini file: {error}") from None


def _suites(texts: list[str]) -> tuple[str, ...]:
    words = [suite_called(word) for word in split_list(texts)]
    named = parse_choices("suite", words, tuple(SUITES))
    return tuple(name for name in named if name in MODEL_SUITES or name in map(str.lower, words))


def _names(texts: list[str], suites: tuple[str, ...]) -> list[str]:
    """Empty for every model. That is what `all` asks for, unless a suite has one of that name."""
    names = split_list(texts)
    if not names:
        raise InputError("no name given")
    means_every = "all" in names and not any("all" in model_names(suite) for suite in suites)
    return [] if means_every else list(dict.fromkeys(names))


def _path(base: Path, text: str, files_too: bool) -> Path:
    if not text.strip():
        raise InputError("no folder given")
    path = (base / Path(text.strip()).expanduser()).resolve()
    if path.is_file() and not files_too:
        raise InputError(f"{path} is a file, not a folder")
    return path


def _diff_path(base: Path, text: str) -> Path:
    """Links are not followed, since a shell's `<(git diff)` is one that leads nowhere."""
    if not text.strip():
        raise InputError("no file given")
    return base / Path(text.strip()).expanduser()


def _whole(text: str, lowest: int, highest: int) -> int:
    if not (text.strip().isdecimal() and lowest <= int(text) <= highest):
        raise InputError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)


def _threads(text: str) -> int | None:
    if text.strip().lstrip("-").isdecimal():
        return _whole(text, 1, _MOST_THREADS)
    return 1 if parse_choice("value", text, ("single", "multiple")) == "single" else None


def _shard(text: str) -> tuple[int, int]:
    index, slash, count = text.partition("/")
    if not slash:
        raise InputError(f"{text!r} is not of the form I/N, such as 1/4")
    shards = _whole(count, 1, MOST_SHARDS)
    return _whole(index, 1, shards), shards


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a positive number of seconds")


def _setting(text: str) -> tuple[str, Any]:
    """The value is a Python literal if it reads as one, and otherwise text."""
    key, equals, written = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"{text!r} is not of the form KEY=VALUE")
    if option := _SETTINGS_IN_THE_ID.get(key.removeprefix("_inductor.config.")):
        raise InputError(f"{key} is part of a cell's id: use {option}")
    if written.lower() in ("true", "false", "none"):
        written = written.capitalize()
    try:
        return key, json.loads(json.dumps(ast.literal_eval(written), allow_nan=False))
    except (ValueError, SyntaxError, TypeError):
        return key, written


def _torch_setting(text: str) -> tuple[str, Any]:
    path, value = _setting(text.strip().removeprefix("torch."))
    if "." not in path or not all(step.isidentifier() for step in path.split(".")):
        raise InputError(f"{path!r} is not a path such as _dynamo.config.compiled_autograd")
    return path, value


def _checkouts(given: _Given) -> dict[str, Path]:
    checkouts = {}
    for suite in SUITES.values():
        if suite.checkout and (paths := given.paths(suite.checkout_option)):
            models = f"{suite.checkout.package}/models"
            if not (paths[-1] / models).is_dir():
                raise InputError(f"--{suite.checkout_option}: {paths[-1]} has no {models}")
            checkouts[suite.name] = paths[-1]
    return checkouts
