"""Calls a function just before a process first compiles. Until then it imports nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Each way into the compiler, as its module and its path within that.
_ENTRANCES = {
    "torch._dynamo.output_graph": "OutputGraph.call_user_compiler",
    "torch._inductor.compile_fx": "compile_fx",
}


class Tripwire:
    """`start` says whether it has done its work. If not, it is called again the next time."""

    def __init__(self, start: Callable[[], bool], complain: Callable[[Exception], None]) -> None:
        self._start, self._complain = start, complain
        self._has_fired = False

    def lay(self) -> None:
        sys.meta_path.insert(0, self)
        for name in _ENTRANCES.keys() & sys.modules.keys():
            self._guard(sys.modules[name])

    def lift(self) -> None:
        self._has_fired = True
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ENTRANCES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            spec.loader = _ThenCalling(spec.loader, self._guard)
        return spec

    def _guard(self, module: Any) -> None:
        import functools

        *owners, name = _ENTRANCES[module.__name__].split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            entrance = getattr(owner, name)
        except AttributeError as error:
            self._complain(error)
            return

        @functools.wraps(entrance)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            is_outermost = getattr(owner, name) is guarded
            if self._fire() and is_outermost:  # It may have been patched just now.
                return getattr(owner, name)(*args, **kwargs)
            return entrance(*args, **kwargs)

        setattr(owner, name, guarded)

    def _fire(self) -> bool:
        if self._has_fired:
            return False
        self._has_fired = True
        try:
            self._has_fired = self._start()
        except Exception as error:
            self._complain(error)
        return self._has_fired


class _ThenCalling:
    """Stands in for the loader of one module, until that has been run."""

    def __init__(self, loader: Any, then: Callable[[Any], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
