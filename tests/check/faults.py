"""Plants faults in Inductor's lowerings and graphs, and runs the kernel check alone."""

from unittest import mock

import torch
from torch._inductor import config, lowering

from pytest_inductor_accuracy.kernels.standalone import check_kernels


def kernel_report(function, *inputs, training=False, own_generator=False, compiled=True):
    with (
        config.patch(fallback_random=not own_generator),
        check_kernels() as check,
        torch.set_grad_enabled(training),
    ):
        output = (torch.compile(function) if compiled else function)(*inputs)
        if training:
            output.sum().backward()
    return check.report


def wrong_lowering(operator, factor=1.02):
    right = lowering.lowerings[operator]

    def wrong(*args, **kwargs):
        return lowering.mul(right(*args, **kwargs), factor)

    return mock.patch.dict(lowering.lowerings, {operator: wrong})


def rewriting(change):
    """`change` gets each final graph, after all of Inductor's own passes."""
    return config.patch(post_grad_custom_post_pass=change)


def scaling_the_first(operator):
    def scale(graph):
        for node in graph.find_nodes(op="call_function", target=operator)[:1]:
            with graph.inserting_after(node):
                scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.01))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return rewriting(scale)
