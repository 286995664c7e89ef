"""Plain versions of the matrix products with an `out_dtype`, which not every device has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..tensors.eager_internals import named_arguments, operator_named, tree_map_only


@dataclass(frozen=True)
class MixedProduct:
    """Works in `out_dtype`, or in the dtype of the factors if that is wider."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = named_arguments(operator_named(f"aten.{self.name}.dtype"), args, kwargs)
        dtype = named.pop("out_dtype")
        named = tree_map_only(
            torch.Tensor, lambda each: each.to(torch.promote_types(each.dtype, dtype)), named
        )
        return operator_named(f"aten.{self.name}.default")(**named)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    f"aten.{name}.dtype": MixedProduct(name) for name in ("mm", "bmm", "addmm", "baddbmm")
}
