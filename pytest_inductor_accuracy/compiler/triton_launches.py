"""Reads the operator through which a graph launches a user's own Triton kernel."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from .patching import private

_WRAP = "torch._higher_order_ops.triton_kernel_wrap"


def is_launch(operator: Any) -> bool:
    return getattr(operator, "__name__", None) == "triton_kernel_wrapper_mutation"


def function_of(launch: Mapping[str, Any]) -> Any:
    """What `triton.jit` made. `launch` has the operator's keywords."""
    kernel = private(_WRAP, "kernel_side_table").get_kernel(launch["kernel_idx"])
    while not hasattr(kernel, "params"):  # As under `triton.autotune`.
        kernel = kernel.fn
    return kernel


def arguments_of(launch: Mapping[str, Any]) -> dict[str, Any]:
    constants = private(_WRAP, "kernel_side_table").get_constant_args(launch["constant_args_idx"])
    return {**launch["kwargs"], **constants}


def written_by(launch: Mapping[str, Any], values: Mapping[str, Any]) -> list[str]:
    """The arguments that torch finds a store to, when it compiles the kernel for these values."""
    indices = launch["kernel_idx"], launch["constant_args_idx"]
    find = private(_WRAP, "get_mutated_tensors")
    return list(find(*indices, dict(values), launch["tma_descriptor_metadata"]))


def body_of(operator: Any) -> Callable[..., Any] | None:
    """For a `torch.library.triton_op`, its function as AOTAutograd runs it.

    That takes a context to run in, the operator's arguments, and its keywords.
    """
    name = operator.name()
    if name not in private("torch._library.triton", "triton_ops_to_kernels"):
        return None
    rules = private("torch._library.simple_registry", "singleton").find(name).torch_dispatch_rules
    rule = rules.find(private("torch._subclasses.functional_tensor", "FunctionalTensorMode"))
    return functools.partial(_run_body, rule, operator)


def _run_body(rule: Any, operator: Any, context: Any, args: Any, kwargs: Any) -> Any:
    return rule(context, operator, (), args, kwargs)
