"""Inductor's lowerings and its printers of C++ operations, and a way to make each one wrong."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import decomposition, ir, lowering
from torch._inductor.codegen import common, cpp
from torch._inductor.virtualized import V, ops
from torch.utils._pytree import tree_map_only

_ERROR = 0.02
_PRINTERS = (cpp.CppOverrides, cpp.CppVecOverrides)

# Gets a site's own function, and gives what takes its place.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def all_sites() -> list[str]:
    return sorted([*_lowerings(), *_printers()])


def is_lowering(site: str) -> bool:
    return site in _lowerings()


@functools.cache
def _lowerings() -> dict[str, list[Any]]:
    """By operator, the overloads that Inductor neither decomposes nor leaves to ATen."""
    decomposed, found = decomposition.select_decomp_table(), defaultdict(list)
    overloads: list[Any] = list(lowering.lowerings)
    for overload in overloads:
        if getattr(overload, "namespace", None) not in ("aten", "prims"):
            continue
        if not torch._C._dispatch_has_kernel(overload.name()):  # Only TorchScript has it.
            continue
        is_composite = overload.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        if not (is_composite or overload in decomposed or overload in lowering.fallbacks):
            found[str(overload.overloadpacket)].append(overload)
    return found


@functools.cache
def _printers() -> dict[str, tuple[type, str]]:
    return {
        f"{owner.__name__}.{name}": (owner, name)
        for owner in _PRINTERS
        for name, member in vars(owner).items()
        if isinstance(member, staticmethod)
        and not name.startswith("_")
        and not owner._is_unimplemented(name)
    }


@contextlib.contextmanager
def _wrapped(site: str, wrap: Wrap) -> Iterator[None]:
    if site in _lowerings():
        wrapped = {each: wrap(lowering.lowerings[each]) for each in _lowerings()[site]}
        with mock.patch.dict(lowering.lowerings, wrapped):
            yield
        return
    owner, name = _printers()[site]
    own = inspect.getattr_static(owner, name).__func__
    with mock.patch.object(owner, name, staticmethod(functools.wraps(own)(wrap(own)))):
        yield


@contextlib.contextmanager
def noting_sites(reached: Callable[[str], object]) -> Iterator[None]:
    def noting(site: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            reached(site)
            return function(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as patches:
        for site in all_sites():
            patches.enter_context(_wrapped(site, functools.partial(noting, site)))
        yield


def planted(site: str) -> contextlib.AbstractContextManager[None]:
    """A float is off by 2% and a little, an integer by one, and a boolean is inverted."""
    return _wrapped(site, _wrong_lowering) if site in _lowerings() else _wrong_printer(site)


def _spoiled(value: Any, dtype: Any) -> Any:
    if dtype == torch.bool:
        return ops.logical_not(value)
    if not dtype.is_floating_point:
        return ops.bitwise_xor(value, ops.constant(1, dtype))
    scaled = ops.mul(value, ops.constant(1 + _ERROR, dtype))
    return ops.add(scaled, ops.constant(_ERROR**2, dtype))


def _wrong_lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrong(*args: Any, **kwargs: Any) -> Any:
        def spoil(result: Any) -> Any:
            dtype = result.get_dtype()
            if dtype.is_complex:
                return result
            spoiled = lowering.make_pointwise(functools.partial(_spoiled, dtype=dtype))(result)
            operator: Any = V.graph.current_node.target
            is_in_place = operator._schema.is_mutable
            return lowering.mutate_to(result, spoiled) if is_in_place else spoiled

        return tree_map_only(ir.TensorBox, spoil, function(*args, **kwargs))

    return wrong


@contextlib.contextmanager
def _wrong_printer(site: str) -> Iterator[None]:
    """A printer gives text of no known type, so the fault goes into the variable that holds it."""
    emit, has_printed, is_spoiling = common.CSEProxy._default, False, False

    def noting(printer: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_printed
            text = printer(*args, **kwargs)
            has_printed = not is_spoiling
            return text

        return noted

    def emit_wrongly(*args: Any) -> Any:
        nonlocal has_printed, is_spoiling
        variable = emit(*args)
        if not has_printed:
            return variable
        has_printed, is_spoiling = False, True
        try:
            return tree_map_only(
                common.CSEVariable, lambda each: _spoiled(each, each.dtype).value, variable
            )
        finally:
            is_spoiling = False

    with _wrapped(site, noting), mock.patch.object(common.CSEProxy, "_default", emit_wrongly):
        yield
