"""Looks for a setting of the compiler under which a failure goes away."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from ...compiler import compiler_state, internals
from ...core.errors import InputError
from ...core.result import Result, Status
from ..strict import StrictCheck
from .allowance import Allowance
from .reruns import reconfigured, try_with

# Each makes the compiler round more as eager does. The likeliest come first.
_KNOWN_SETTINGS = {
    "_inductor.config.emulate_precision_casts": True,
    "_functorch.config.backward_pass_autocast": "off",
    "_inductor.config.pattern_matcher": False,
    "_inductor.config.split_reductions": False,
    "_inductor.config.eager_numerics.division_rounding": True,
    "_inductor.config.eager_numerics.use_pytorch_libdevice": True,
    "_inductor.config.eager_numerics.disable_ftz": True,
    "_inductor.config.layout_optimization": False,
}
_NO_GRAPH_CACHES = {
    "_inductor.config.fx_graph_cache": False,
    "_functorch.config.enable_autograd_cache": False,
}


def find_cure(check: StrictCheck, allowance: Allowance) -> str | None:
    """Python that makes the setting, or several. Raises OutOfTrials before it knows of any."""
    settings = _in_this_torch(_KNOWN_SETTINGS)

    def cures(chosen: Mapping[str, Any]) -> bool:
        allowance.spend()
        return _passes_with(check, chosen)

    first, *others = ({path: value} for path, value in settings.items())
    if cures(first):
        return _as_python(first)
    if not cures(settings):
        return None
    return _as_python(next(filter(cures, others), settings))


def is_due_to_caches(check: StrictCheck, failure: Result, kernels_too: bool) -> bool:
    """Whether it passes if no graph is reused, even within the run, and else fails again.

    With `kernels_too`, each kernel is also built anew.
    """
    with compiler_state.empty_caches() if kernels_too else contextlib.nullcontext():
        passes = _passes_with(check, _NO_GRAPH_CACHES)
    return passes and try_with(check, check.subject.options).repeats(failure)


def _passes_with(check: StrictCheck, settings: Mapping[str, Any]) -> bool:
    options = reconfigured(check.subject.options)
    options = dataclasses.replace(options, torch_config={**options.torch_config, **settings})
    return try_with(check, options).result.status is Status.PASS


def _in_this_torch(settings: Mapping[str, Any]) -> dict[str, Any]:
    known = {}
    for path, value in settings.items():
        with contextlib.suppress(InputError):
            internals.find_setting(path)
            known[path] = value
    return known


def _as_python(settings: Mapping[str, Any]) -> str:
    return "; ".join(f"torch.{path} = {value!r}" for path, value in settings.items())
