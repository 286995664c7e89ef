"""Shortens the build of Inductor's C++ wrapper on the CPU.

The wrapper is one function of thousands of statements, which allocates buffers and calls kernels.
g++'s time for it at -O3 grows much faster than its length. Inductor itself builds that function at
-O1 for a GPU and for AOTInductor, and it is given that level here. The kernels stay at -O3.
"""

import re
from collections.abc import Callable
from typing import Any

from ..patches import Patch
from ..patching import Original

_ENTRY_FUNCTION = re.compile(r"^(?=void inductor_entry_impl\()", re.MULTILINE)
# Only g++ has this attribute, and a debugging build is to stay unoptimised.
_AT_O1 = """\
#if defined(__GNUC__) && !defined(__clang__) && defined(__OPTIMIZE__)
__attribute__((optimize("O1")))
#endif
"""


def build_wrappers_at_o1(on_use: Callable[[], None], fall_back: Callable[[str], None]) -> None:
    def load_at_o1(load: Original) -> Any:
        given = load.given.arguments
        # When the kernels come apart from the wrapper, Inductor already builds the wrapper at -O1.
        if given.get("device_type", "cpu") == "cpu" and not given.get("optimized_code"):
            code, found = _ENTRY_FUNCTION.subn(_AT_O1, given.get("main_code", ""))
            if found:
                on_use()
                given["main_code"] = code
            else:
                fall_back("this torch's C++ wrapper has an unknown form")
        return load()

    Patch.BUILD_WRAPPER.hook_for_good(load_at_o1)
