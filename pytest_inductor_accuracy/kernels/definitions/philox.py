"""Inductor's own random numbers, each of which is a function of a seed and its position.

The generator is Philox4x32-10, from "Parallel Random Numbers: As Easy as 1, 2, 3" by Salmon and
others. C++ and Triton differ in how they turn its bits into floats.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...compiler import internals

_ANY_SEED, _ENOUGH_DRAWS = -0x123456789ABCDEF, 100
_ROUNDS = 10
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD, _HALF = 0xFFFFFFFF, np.uint64(32)
# The largest float32 that keeps 2**31 - 1 times itself below 1.
_TO_UNIT = np.nextafter(np.float32(2.0**-31), np.float32(0))
_TRITONS_LEAST_UNIFORM = 1e-7
# The keyword of `floats` for a kernel that uses all four words of each counter.
IN_FOURS = "in_fours"


def floats(
    size: Sequence[int],
    seed: torch.Tensor,
    mode: str,
    *,
    in_cpp: bool,
    in_fours: bool = False,
    **_: Any,
) -> Any:
    """`mode` is "rand" or "randn"."""
    count = math.prod(size)
    words = _words(int(seed), -(-count // 4) if in_fours else count, in_cpp)
    lanes = [_uniform(word, in_cpp) for word in words[: 4 if in_fours else 2]]
    if mode == "randn":
        pairs = zip(lanes[::2], lanes[1::2], strict=True)
        lanes = [normal for first, second in pairs for normal in _normals(first, second, in_cpp)]
    numbers = np.stack(lanes, 1).reshape(-1)[:count] if in_fours else lanes[0]
    return torch.from_numpy(numbers).view(tuple(size)).to(seed.device)


def floats_as_eager(size: Sequence[int], state: torch.Tensor, width: int, threads: int) -> Any:
    """Uniform numbers under the setting align_random_eager. `state` has a seed and an offset.

    In each round, each of the `threads` of eager's kernel draws `width` numbers.
    """
    seed, offset = state.tolist()
    rounds, place = np.divmod(np.arange(math.prod(size), dtype=np.int64), width * threads)
    thread, turn = np.divmod(place, width)
    counter = offset + rounds * (width // 4) + turn // 4
    halves = [(each >> shift).astype(np.uint32) for each in (counter, thread) for shift in (0, 32)]
    bits = np.choose(turn % 4, _mixed(halves, [seed & _WORD, (seed >> 32) & _WORD]))
    numbers = 1 - (bits.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33))
    return torch.from_numpy(numbers).view(tuple(size)).to(state.device)


def integers(low: int, high: int, size: Sequence[int], seed: torch.Tensor, *, in_cpp: bool) -> Any:
    first, second = (w.astype(np.uint64) for w in _words(int(seed), math.prod(size), in_cpp)[:2])
    numbers = ((first | (second << _HALF)) % np.uint64(high - low)).astype(np.int64) + low
    return torch.from_numpy(numbers).view(tuple(size)).to(seed.device)


def is_inductors(device: torch.device) -> bool:
    """Whether the installed Inductor still draws in this way. That takes a compilation."""
    seed = torch.tensor(_ANY_SEED, device=device)
    drawn = internals.own_draws(_ENOUGH_DRAWS, seed)
    return any(
        floats([_ENOUGH_DRAWS], seed, "rand", in_cpp=in_cpp, in_fours=in_fours).equal(drawn)
        for in_cpp, in_fours in ((True, False), (False, False), (False, True))
    )


# A kernel's operations are evaluated in several precisions, one after the other.
@functools.lru_cache(maxsize=2)
def _words(seed: int, count: int, in_cpp: bool) -> list[Any]:
    """The four words for each position. C++ uses only half of the seed."""
    keys = [seed & _WORD, 0 if in_cpp else (seed >> 32) & _WORD]
    return _mixed([np.arange(count, dtype=np.uint32), *[np.zeros(count, np.uint32)] * 3], keys)


def _mixed(words: list[Any], keys: list[int]) -> list[Any]:
    for _ in range(_ROUNDS):
        left, right = (words[2 * side].astype(np.uint64) * _MULTIPLIERS[side] for side in (0, 1))
        words = [
            (right >> _HALF).astype(np.uint32) ^ words[1] ^ np.uint32(keys[0]),
            right.astype(np.uint32),
            (left >> _HALF).astype(np.uint32) ^ words[3] ^ np.uint32(keys[1]),
            left.astype(np.uint32),
        ]
        keys = [(key + step) & _WORD for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return words


def _normals(first: Any, second: Any, in_cpp: bool) -> list[Any]:
    """Two from two uniform numbers, by the method of Box and Muller."""
    if in_cpp:
        first, second = 1 - first, 1 - second
    else:
        first = np.maximum(first, np.float32(_TRITONS_LEAST_UNIFORM))
    radius = np.sqrt(-2 * np.log(first.astype(np.float64)))
    angle = 2 * math.pi * second.astype(np.float64)
    return [(radius * wave(angle)).astype(np.float32) for wave in (np.cos, np.sin)]


def _uniform(word: Any, in_cpp: bool) -> Any:
    signed = word.view(np.int32)
    positive = signed & 0x7FFFFFFF if in_cpp else np.where(signed < 0, ~signed, signed)
    return positive.astype(np.float32) * _TO_UNIT


DEFINITIONS = {"prims.inductor_random.default": floats, "prims.inductor_randint.default": integers}
