"""The one way in which this package patches torch. `patches.py` lists what it patches."""

import contextlib
import enum
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from ..core.boundary import called_back
from ..core.errors import NO_FIT, Misfit, describe_error
from ..tensors.calls import invoke_with

# Gets the `Original` call, and then the arguments that its patch names.
Hook = Callable[..., Any]


@dataclass(frozen=True)
class Original:
    """Call this to make the call that torch asked for. A hook may change `given` first."""

    function: Callable[..., Any]
    given: inspect.BoundArguments

    def __call__(self) -> Any:
        return invoke_with(self.function, self.given.args, self.given.kwargs)

    def replace(self, position: int, value: Any) -> None:
        """Give the function's parameter at this position another value."""
        self.given.arguments[list(self.given.signature.parameters)[position]] = value


class Need(enum.Enum):
    """Which cells cannot run without a patch."""

    EVERY_CELL = enum.auto()
    KERNEL_CHECK = enum.auto()
    # Only the cells that use it stop, or it has a fallback that checks as much.
    ONE_FEATURE = enum.auto()


@dataclass(frozen=True)
class Loss:
    """What is lost without a patch."""

    need: Need
    what: str


class Patchable(enum.Enum):
    def __init__(self, target: str, loss: Loss, purpose: str) -> None:
        """`target` lists the function's first parameters, up to the last one that we read."""
        path, _, parameters = target.partition("(")
        self.owner, _, self.attribute = path.rpartition(".")
        self.parameters = re.findall(r"\w+", parameters)
        self.loss, self.purpose = loss, purpose

    def __str__(self) -> str:
        return f"{self.owner}.{self.attribute}"

    @property
    def exists(self) -> bool:
        try:
            self.original()
        except Misfit:
            return False
        return True

    def original(self) -> Any:
        try:
            return getattr(pkgutil.resolve_name(self.owner), self.attribute)
        except (ImportError, AttributeError) as error:
            raise self._misfit(f"it has no {self} ({describe_error(error)})") from error

    def identity(self) -> tuple[Any, ...]:
        """Where the function that stands there now was defined."""
        function = self.original()
        code = getattr(function, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (type(function).__name__,)

    def replaced_by(self, value: Any) -> contextlib.AbstractContextManager[Any]:
        self.original()
        return mock.patch.object(private(self.owner), self.attribute, value)

    @contextlib.contextmanager
    def hooked_by(self, hook: Hook) -> Iterator[None]:
        with self.replaced_by(self._calling(hook)):
            yield

    @contextlib.contextmanager
    def looked_on_by(self, hook: Hook, tell: Callable[[Exception], None]) -> Iterator[None]:
        """For a running job. If the hook fails, `tell` gets the error, and torch goes on."""
        hooks = [_harmless(hook, tell)]
        try:
            with self.lent_to(self._calling(lambda *given: hooks[0](*given), tell)):
                yield
        finally:
            hooks[0] = lambda original, *_: original()

    @contextlib.contextmanager
    def lent_to(self, value: Any) -> Iterator[None]:
        """Like `replaced_by`, but a patch that someone else has put over ours stays on exit."""
        self.original()
        holder = private(self.owner)
        stored = inspect.getattr_static(holder, self.attribute)
        setattr(holder, self.attribute, value)
        try:
            yield
        finally:
            if inspect.getattr_static(holder, self.attribute) is value:
                setattr(holder, self.attribute, stored)

    def replace_for_good(self, value: Any) -> None:
        """For the rest of the process's life."""
        setattr(private(self.owner), self.attribute, value)

    def hook_for_good(self, hook: Hook) -> None:
        self.replace_for_good(self._calling(hook))

    def _misfit(self, what: str) -> Misfit:
        return misfit(f"{what}. We patch it to {self.purpose}. Without it we lose {self.loss.what}")

    def _calling(self, hook: Hook, tell: Callable[[Exception], None] | None = None) -> Any:
        """Whatever torch passes is passed on, so a parameter that we do not read may change."""
        original = self.original()
        stored = inspect.getattr_static(private(self.owner), self.attribute)
        takes_class = isinstance(stored, classmethod)
        function = original.__func__ if takes_class else original
        signature = inspect.signature(function)
        names = list(signature.parameters)
        # Where each parameter that we read stands now. One whose name is gone keeps its position.
        places = [
            (name, names.index(name) if name in names else position)
            for position, name in enumerate(self.parameters, takes_class)
        ]

        @functools.wraps(function)
        def patched(*args: Any, **kwargs: Any) -> Any:
            with called_back():
                try:
                    given = signature.bind(*args, **kwargs)
                    read = [kwargs[name] if name in kwargs else args[at] for name, at in places]
                except (TypeError, IndexError) as error:
                    problem = self._misfit(f"{self} takes other arguments than we know")
                    if tell is None:
                        raise problem from error
                    tell(problem)
                    return invoke_with(function, args, kwargs)
                return hook(Original(function, given), *read)

        return type(stored)(patched) if isinstance(stored, classmethod | staticmethod) else patched


@dataclass(frozen=True)
class _Remembered(Original):
    """Keeps what its call returned or raised."""

    returned: list[Any] = field(default_factory=list)
    raised: list[Exception] = field(default_factory=list)

    def __call__(self) -> Any:
        try:
            self.returned.append(super().__call__())
        except Exception as error:
            self.raised.append(error)
            raise
        return self.returned[0]


def _harmless(hook: Hook, tell: Callable[[Exception], None]) -> Hook:
    def harmless(original: Original, *read: Any) -> Any:
        call = _Remembered(original.function, original.given)
        try:
            return hook(call, *read)
        except Exception as error:
            if call.raised:
                call.raised.clear()
                raise
            tell(error)
        return call.returned[0] if call.returned else original()

    return harmless


def private(owner: str, attribute: str | None = None) -> Any:
    """Look up a name that torch may have moved, when it is needed and not on import."""
    try:
        found = pkgutil.resolve_name(owner)
        return found if attribute is None else getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        name = ".".join(filter(None, [owner, attribute]))
        raise misfit(f"it has no {name} ({describe_error(error)})") from error


def call_compiler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What it raises is the compiler's, unless it no longer takes the arguments that we give it."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise misfit(f"{function.__name__} takes other arguments than we know") from error
    return invoke_with(function, args, kwargs)


def misfit(what: str) -> Misfit:
    return Misfit(f"{NO_FIT} ({torch.__version__}): {what}")
