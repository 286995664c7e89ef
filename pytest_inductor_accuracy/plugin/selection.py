"""Works out which cells the options and the ids on the command line select."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import catalog
from ..core.cell import Cell
from ..core.configuration import AS_GIVEN, Configuration, multiply
from ..core.errors import InputError, suggest
from ..core.suites import MODEL_SUITES, SUITES, suite_called
from .settings import Settings

# Returns every name that a suite's library can build. That takes seconds, so it is called only for
# a name that is not in the catalog.
LibraryNames = Callable[[str], Sequence[str]]


@dataclass(frozen=True)
class Selector:
    """An id on the command line, or the start of one."""

    suite: str
    model: str | None = None
    config: str | None = None

    @classmethod
    def parse(cls, argument: str) -> "Selector | None":
        """Return None for an ordinary path.

        The path of a suite's catalog file counts as the suite's name, because editors rerun a test
        by its file.
        """
        first, *rest = argument.split("::")
        # When run from a subfolder, pytest prints ids with a leading "../".
        name = re.sub(r"^(\.\.[/\\])+", "", first)
        suite = suite_called(name) if rest else None
        if first.endswith(".toml"):
            suite = next((s for s in SUITES if Path(first).resolve() == catalog.list_path(s)), None)
        if suite not in SUITES or len(rest) > 2:
            return None
        return cls(suite, *(part or None for part in rest))


def built_in_cells(
    settings: Settings, selectors: Sequence[Selector], library_names: LibraryNames
) -> list[Cell]:
    """Return the cells that the selectors name. The options fill in whatever they leave open."""
    cells = []
    for selector in selectors or [Selector(suite) for suite in settings.suites]:
        if selector.model is not None:
            pretrained = settings.variants.pretrained or "-pretrained" in (selector.config or "")
            models = _resolve([selector.model], [selector.suite], library_names, pretrained)
        elif settings.models:
            suites = [selector.suite] if selectors else settings.suites
            unlisted = library_names if selectors or "suite" in settings.typed else None
            models = _resolve(settings.models, suites, unlisted, settings.variants.pretrained)
        else:
            models = {selector.suite: catalog.model_names(selector.suite)}
        if selector.config is None:
            configs = multiply(_built_in_axes(settings), settings.variants)
        else:
            configs = [pasted_configuration(selector.config, settings)]
        if not (configs := [config for config in configs if config.dtype != AS_GIVEN]):
            raise InputError(f"the dtype {AS_GIVEN} is for your own models: pass their file's path")
        cells += [Cell(selector.suite, m, c) for m in models[selector.suite] for c in configs]
    possible = [cell for cell in cells if not cell.config.kv_cache or catalog.may_decode(cell)]
    if cells and not possible:
        raise InputError(
            "--kv-cache needs a causal or encoder-decoder model of transformers, "
            f"and none is selected; {cells[0].model} is not one"
        )
    return list(dict.fromkeys(possible))


def _built_in_axes(settings: Settings) -> Mapping[str, tuple[str, ...]]:
    """--optimizer implies training and --kv-cache inference, unless --mode is given."""
    variants = settings.variants
    if "mode" in settings.typed or not (variants.optimizer or variants.kv_cache):
        return settings.axes
    return {**settings.axes, "mode": ("training" if variants.optimizer else "inference",)}


def own_configurations(
    settings: Settings, declared: Mapping[str, tuple[str, ...]]
) -> list[Configuration]:
    """Return the configurations of a user's model, ignoring the variants for built-in ones."""
    axes = {
        axis: values if axis in settings.typed else declared.get(axis, values)
        for axis, values in settings.axes.items()
    }
    variants = dataclasses.replace(
        settings.variants,
        pretrained=False,
        batch_size=None,
        scale="full",
        kv_cache=False,
        optimizer=None,
    )
    if not variants.uses_inductor and "wrapper" not in settings.typed:
        axes["wrapper"] = ("default",)
    return multiply(axes, variants)


def pasted_configuration(name: str, settings: Settings) -> Configuration:
    try:
        config = Configuration.parse(name, settings.variants.backend)
    except InputError as error:
        raise InputError(f"in the id ...::{name}: {error}") from None
    if config.conflict:
        raise InputError(f"{name} cannot run: {config.conflict}")
    return config


def _resolve(
    names: Sequence[str],
    suites: Sequence[str],
    library_names: LibraryNames | None,
    pretrained: bool,
) -> dict[str, list[str]]:
    """Map each suite to those of `names` that it can build. Raise for a name that none can."""
    served: dict[str, list[str]] = {suite: [] for suite in suites}
    for name in names:
        known = {suite: catalog.model_names(suite) for suite in suites}
        open_suites = [s for s in suites if SUITES[s].takes_unlisted_models and library_names]
        owners = [suite for suite in suites if name in known[suite]]
        if not owners and pretrained and ("/" in name or Path(name).is_dir()):
            if len(open_suites) != 1:
                choices = (f"--suite {s}" for s in MODEL_SUITES if SUITES[s].takes_unlisted_models)
                raise InputError(f"--model {name} needs {' or '.join(choices)}")
            owners = open_suites
        if not owners and library_names:
            for suite in open_suites:
                known[suite] += library_names(suite)
            owners = [suite for suite in suites if name in known[suite]]
        if not owners:
            raise InputError(_unknown_model(name, known, library_names is None))
        for suite in owners:
            served[suite].append(name)
    return served


def _unknown_model(name: str, known: Mapping[str, list[str]], only_listed: bool) -> str:
    message = f"unknown model {name!r} in {', '.join(known)}."
    if elsewhere := [suite for suite in SUITES if name in catalog.model_names(suite)]:
        return f"{message} It is in --suite {elsewhere[0]}."
    for suite in () if only_listed else known:
        if problem := catalog.why_too_old(catalog.recipe(suite, name).library):
            return f"{message} For names that are not listed, {problem}"
    listed = [model for suite in known for model in catalog.model_names(suite)]
    hint = suggest(name, listed) or suggest(name, (m for names in known.values() for m in names))
    if "/" in name:
        hint += " A hub id or a folder needs --pretrained."
    elif only_listed:
        hint += " With --suite, any timm name or transformers class will do."
    return message + hint
