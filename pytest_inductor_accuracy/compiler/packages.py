"""Shows the calls of AOTInductor packages that `aoti_load_package` has loaded."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ..core.errors import BadWorkload
from .patches import Patch
from .patching import Original

# A package reads this at its first call, and keeps to it for as long as it is loaded.
_CHECKS_INPUTS = "AOTI_RUNTIME_CHECK_INPUTS"
_REFUSAL = re.compile(r"input_handles\[\d+\]: .*|expected inputs vector size .*")


def before_each_package(notice: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    def run(call: Original, package: Any) -> Any:
        notice()
        return call()

    return _hooked_by(run)


def checking_inputs() -> contextlib.AbstractContextManager[None]:
    """By itself, a package reads any input as if it were like those that it was built for."""

    def run(call: Original, package: Any) -> Any:
        try:
            with mock.patch.dict(os.environ, {_CHECKS_INPUTS: os.environ.get(_CHECKS_INPUTS, "1")}):
                return call()
        except RuntimeError as error:
            if not (refusal := _REFUSAL.search(str(error))):
                raise
            raise BadWorkload(
                f"the package was not built for these inputs ({refusal[0].strip()})", "inputs"
            ) from error

    return _hooked_by(run)


def _hooked_by(hook: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """If this torch has moved them, packages go unseen, and so count as nothing compiled."""
    if not Patch.CALL_PACKAGE.exists:
        return contextlib.nullcontext()
    return Patch.CALL_PACKAGE.hooked_by(torch.compiler.disable(hook))
