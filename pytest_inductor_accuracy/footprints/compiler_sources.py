"""The text of torch's compiler at one version, and sets of its lines."""

import functools
import hashlib
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

# Dynamo, AOTAutograd, Inductor and the decompositions, within the folder `torch`.
COMPILER_FOLDERS = ("_dynamo", "_functorch", "_inductor", "_decomp", "_refs")
# Every C++ kernel includes this file. A build copies it to torch/include.
KERNEL_HEADER = "csrc/inductor/cpp_prefix.h"

_DEFINITION = re.compile(r"\s*(?:def|class) (\w+)")

# A set of lines, with one bit for each line of each file. `CompilerSources` knows which is which.
Lines = bytes
# Lines that stand together in two versions of a file: their start in each, and how many they are.
_Stretch = tuple[int, int, int]


class CompilerSources:
    """The files by their paths within `torch`. In `Lines`, each file starts at a whole byte."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(sorted(texts.items()))
        widths = ((text.count("\n") + 1) // 8 + 1 for text in self.texts.values())
        bounds = list(itertools.accumulate(widths, initial=0))
        self.width = bounds[-1]
        self._places = dict(
            zip(self.texts, itertools.starmap(slice, itertools.pairwise(bounds)), strict=True)
        )

    @classmethod
    def read(cls, torch_folder: Path) -> "CompilerSources":
        files = {
            file.relative_to(torch_folder).as_posix(): file
            for folder in COMPILER_FOLDERS
            for file in (torch_folder / folder).rglob("*.py")
        }
        files[KERNEL_HEADER] = torch_folder / "include" / "torch" / KERNEL_HEADER
        return cls(
            {
                path: file.read_text(encoding="utf-8", errors="replace")
                for path, file in files.items()
                if file.is_file()
            }
        )

    @classmethod
    def unpack(cls, packed: bytes) -> "CompilerSources":
        return cls(msgspec.msgpack.decode(zlib.decompress(packed), type=dict[str, str]))

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self.texts))

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(msgspec.msgpack.encode(self.texts))

    def set_of(self, lines: Iterable[tuple[str, int]]) -> Lines:
        """Each is a path and a line number. Those of other files are left out."""
        bits = bytearray(self.width)
        for path, number in lines:
            if (place := self._places.get(path)) and place.start + number // 8 < place.stop:
                bits[place.start + number // 8] |= 1 << number % 8
        return bytes(bits)

    def in_file(self, lines: Lines, path: str) -> int:
        """Bit N of the result stands for line N."""
        return int.from_bytes(lines[self._places[path]], "little")

    def place_of(self, path: str) -> slice:
        return self._places[path]


class Renumbering:
    """Turns sets of lines of one version into those of another. A line that was edited is lost."""

    def __init__(self, old: CompilerSources, new: CompilerSources) -> None:
        # Each step gives some bytes of the result: a slice of the old set, or an edited file's.
        self._steps: list[slice | tuple[slice, int, tuple[_Stretch, ...]]] = []
        for path, text in new.texts.items():
            place = old.place_of(path) if path in old.texts else slice(0, 0)
            last = self._steps[-1] if self._steps else None
            if old.texts.get(path) != text:
                width = new.place_of(path).stop - new.place_of(path).start
                self._steps.append((place, width, _stretches(old.texts.get(path, ""), text)))
            elif isinstance(last, slice) and last.stop == place.start:
                self._steps[-1] = slice(last.start, place.stop)
            else:
                self._steps.append(place)
        self._moved: dict[tuple[int, bytes], bytes] = {}

    def __call__(self, lines: Lines) -> Lines:
        parts = []
        for index, step in enumerate(self._steps):
            if isinstance(step, slice):
                parts.append(lines[step])
                continue
            place, width, stretches = step
            if (key := (index, lines[place])) not in self._moved:
                bits = int.from_bytes(lines[place], "little")
                moved = sum((bits >> old & (1 << n) - 1) << new for old, new, n in stretches)
                self._moved[key] = moved.to_bytes(width, "little")
            parts.append(self._moved[key])
        return b"".join(parts)


@functools.lru_cache(maxsize=4096)
def _stretches(old: str, new: str) -> tuple[_Stretch, ...]:
    """This takes linear time, unlike difflib, since a month of nights has hundreds of edits."""
    now = _numbers_by_identity(new)
    kept = [(n, now[line]) for line, n in _numbers_by_identity(old).items() if line in now]
    runs = itertools.groupby(enumerate(kept), lambda at: (at[1][0] - at[0], at[1][1] - at[0]))
    pairs = ([pair for _, pair in run] for _, run in runs)
    return tuple((*run[0], len(run)) for run in pairs)


@functools.lru_cache(maxsize=1024)
def _numbers_by_identity(text: str) -> dict[tuple[str, str, int], int]:
    """A line is known by the last `def` above it, by its text, and by which repeat it is."""
    numbers, repeats, within = {}, Counter[tuple[str, str]](), ""
    for number, line in enumerate(text.split("\n"), 1):
        if definition := _DEFINITION.match(line):
            within = definition[1]
        key = within, line.strip()
        numbers[(*key, repeats[key])] = number
        repeats[key] += 1
    return numbers


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
