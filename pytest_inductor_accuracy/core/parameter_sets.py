"""Has pytest expand a declared function, both in its own process and in a child's."""

import inspect
from typing import Any
from unittest import mock

from .configuration import split_list


def as_tests(collector: Any, name: str, declared: Any) -> list[Any]:
    """The `pytest.Function` of each parameter set, with its marks and fixtures.

    pytest refuses to parametrize an argument that has a default. A builder often has one, so that
    it can also be called by hand. Such defaults are hidden from pytest.
    """
    function = getattr(declared, "__func__", declared)
    marks = [*getattr(function, "pytestmark", ()), *collector.iter_markers()]
    parametrized = {
        argument
        for mark in marks
        if mark.name == "parametrize"
        for argument in split_list(mark.args[0] if mark.args else mark.kwargs["argnames"])
    }
    shown = [
        parameter.replace(
            kind=parameter.KEYWORD_ONLY,
            default=parameter.empty if parameter.name in parametrized else parameter.default,
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    with mock.patch.object(function, "__signature__", inspect.Signature(shown), create=True):
        return list(collector._genfunctions(name, function))
