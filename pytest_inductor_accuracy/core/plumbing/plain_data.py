"""Converts dataclasses to and from built-in types, for JSON and for xdist's channel."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

_Self = TypeVar("_Self", bound="PlainData")


class PlainData:
    """The base of each dataclass that passes from one process to another."""

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self, enc_hook=_as_base_type)
        return fields

    @classmethod
    def from_dict(cls: type[_Self], fields: Mapping[str, Any]) -> _Self:
        """Raises msgspec.ValidationError, which names the field, if a value has the wrong type."""
        return msgspec.convert(fields, cls)


def _as_base_type(value: object) -> object:
    """msgspec refuses subclasses of the built-in types, such as a user's numpy.float64."""
    for base in (float, int, str):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to another process")
