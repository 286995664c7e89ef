"""One cell's footprint, and its files in a results folder."""

import os
import zlib

import msgspec

from ..core.record import FORMAT_VERSION
from .compiler_sources import Lines, digest_of

FOOTPRINTS = "footprints"
# What many footprints refer to. Each file is named by a hash of what it holds.
SHARED = f"{FOOTPRINTS}/shared"
SUFFIX = ".footprint"


class Footprint(msgspec.Struct, frozen=True):
    """docs/reference/selection.md describes each field."""

    cell: str
    seconds: float
    # The names of two files in SHARED.
    sources: str
    at_start: str
    packed_lines: bytes
    operators: list[str]
    functions: list[str]
    format_version: int = FORMAT_VERSION

    @property
    def lines(self) -> Lines:
        return zlib.decompress(self.packed_lines)

    @property
    def shared_paths(self) -> list[str]:
        return [f"{SHARED}/{name}" for name in (self.sources, self.at_start)]

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Footprint":
        return msgspec.msgpack.decode(packed, type=cls)


def footprint_path(cell_id: str) -> str:
    """A hash, since two operators' names may differ only in letter case."""
    return f"{FOOTPRINTS}/{digest_of(os.fsencode(cell_id))}{SUFFIX}"
