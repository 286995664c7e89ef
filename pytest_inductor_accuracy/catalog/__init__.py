"""The models of each built-in suite, from the TOML lists in this folder. It imports no torch."""

import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.cell import Cell
from ..core.suites import Checkout
from ..core.upstream_rules import UpstreamRules

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OLDEST_MAJOR_VERSIONS = {"transformers": 5, "timm": 1}
# How the names of transformers' causal and encoder-decoder language models end.
GENERATING_TASKS = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MTModel")

# Under `--protocol upstream`, a user's own model follows the general rules of TorchBench, which is
# upstream's suite of miscellaneous models.
_RULES_FOR_OWN_MODELS = "torchbench"


@dataclass(frozen=True)
class Recipe:
    """How to build one model. The comment atop each list explains the fields it uses."""

    library: str | None = None
    architecture: str = ""
    batch: int = 1
    length: int = 128
    labels: bool = True
    config: Mapping[str, Any] = field(default_factory=dict)
    small: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None
    fixed_batch: bool = False
    fixed_length: bool = False
    samples: int = 0
    fixed_sizes: bool = False
    fixed_indices: bool = False
    uninitialised: bool = False
    by_device: bool = False
    never: Sequence[str] = ()
    reason: str = ""


def list_path(suite: str) -> Path:
    return Path(__file__).with_name(f"{suite}.toml")


def model_names(suite: str) -> list[str]:
    return sorted(_read(suite)["models"])


def recipe(suite: str, model: str) -> Recipe:
    """A name that is not listed gets the suite's defaults."""
    listed = _read(suite)
    return Recipe(
        **{"architecture": model, **listed["defaults"], **listed["models"].get(model, {})}
    )


def torch_settings(cell: Cell) -> Mapping[str, Any]:
    """What the cell's suite sets, by dotted paths below `torch`. `--torch-config` wins over it."""
    return _read(cell.suite).get("torch_config", {}) if cell.built_in else {}


def may_decode(cell: Cell) -> bool:
    """Whether it is a model for `--kv-cache`. For a hub id or a folder, only loading it tells."""
    listed = recipe(cell.suite, cell.model)
    unknown = cell.config.pretrained and cell.model not in model_names(cell.suite)
    generates = listed.architecture.endswith(GENERATING_TASKS)
    return listed.library == "transformers" and (generates or unknown)


@functools.cache
def why_too_old(library: str | None) -> str | None:
    """None if the recipes can use the installed library, or if it is not installed."""
    if library not in _OLDEST_MAJOR_VERSIONS:
        return None
    try:
        version = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
    oldest = _OLDEST_MAJOR_VERSIONS[library]
    if int(version.partition(".")[0]) >= oldest:
        return None
    return (
        f"the built-in models need {library} {oldest} or later, and {version} is installed: "
        f'pip install "{library}>={oldest}"'
    )


def is_importable(checkout: Checkout) -> bool:
    spec = importlib.util.find_spec(checkout.package)
    # PyPI may have an unrelated package of the same name, so look for the models too.
    return bool(spec and spec.origin and Path(spec.origin).with_name("models").is_dir())


def upstream_rules(cell: Cell) -> UpstreamRules:
    """Each setting comes from the first `[[upstream]]` rule that matches the cell and sets it."""
    facts = vars(cell.config) | {"model": cell.model if cell.built_in else None}
    settings: dict[str, Any] = {}
    for rule in _read(cell.suite if cell.built_in else _RULES_FOR_OWN_MODELS)["upstream"]:
        if all(facts[name] in values for name, values in rule.get("when", {}).items()):
            settings = rule["set"] | settings
    return UpstreamRules(**settings)


@functools.cache
def _read(suite: str) -> dict[str, Any]:
    return tomllib.loads(list_path(suite).read_text(encoding="utf-8"))
