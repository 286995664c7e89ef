"""torch's own database of operators, each with samples of its arguments.

A diagnosis copies this file into its script, so it needs only torch and expecttest.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.boundary import hands_over


@functools.cache
def operator_infos() -> Mapping[str, Any]:
    """The `OpInfo` of each operator, by its full name."""
    # The import would forbid every later assignment to the flags in torch.backends.
    with torch.backends.__allow_nonbracketed_mutation():
        database: Any = importlib.import_module(
            "torch.testing._internal.common_methods_invocations"
        )
    # Random operators seed the generator around each call, which would break the graph.
    database.wrapper_set_seed = _call_as_it_is
    return {info.full_name: info for info in database.op_db}


@hands_over
def _call_as_it_is(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)
