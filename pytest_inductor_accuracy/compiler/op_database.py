"""torch's own database of operators, each with samples of its arguments.

A diagnosis copies this file into its script, so it needs only torch and expecttest.
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.boundary import hands_over

_FOREACH_KINDS = ("unary", "binary", "pointwise", "reduce", "other")
# The samples of a foreach operator would have lists of 20 tensors and more.
_LIST_LENGTH = 3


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
    lists = (getattr(database, f"foreach_{kind}_op_db") for kind in _FOREACH_KINDS)
    return {info.full_name: info for info in itertools.chain(database.op_db, *lists)}


@hands_over
def samples_of(info: Any, device: str, dtype: torch.dtype, with_gradients: bool) -> list[Any]:
    """Each has `input`, `args`, `kwargs` and `broadcasts_input`."""
    sizes = {"num_input_tensors": [_LIST_LENGTH]} if info.name.startswith("_foreach_") else {}
    return list(info.sample_inputs_func(info, device, dtype, with_gradients, **sizes))


@hands_over
def _call_as_it_is(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)
