"""A script that compiles several cases with one build, and saves what they give.

python both_builds.py fast|stock OUTPUT
"""

import sys

import torch
import torch._inductor.config
from torch import nn

from pytest_inductor_accuracy.compiler.fast_build import use_fast_build


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(37, 48), nn.GELU(), nn.Linear(48, 35), nn.LayerNorm(35)),
        *(nn.Linear(35, 19), nn.Softmax(-1)),
    )


def compiled(model, dynamic=False, **options):
    torch.compiler.reset()
    return torch.compile(model, dynamic=dynamic, options=options)


@torch.no_grad()
def inference():
    with torch.autocast("cpu", torch.bfloat16):
        return [compiled(network())(torch.randn(9, 37))]


def training():
    model = network()
    output = compiled(model)(torch.randn(9, 37))
    output.backward(torch.randn_like(output))
    return [output, *(weight.grad for weight in model.parameters())]


@torch.no_grad()
def dynamic():
    model = compiled(network(), dynamic=True)
    return [model(torch.randn(rows, 37)) for rows in (9, 21)]


@torch.no_grad()
def templates():
    options = {"freezing": True, "max_autotune": True, "max_autotune_gemm_backends": "CPP"}
    with torch._inductor.config.patch(options):  # Dynamo too must know of the freezing.
        return [compiled(network()[:4].eval())(torch.randn(9, 37))]


@torch.no_grad()
def cpp_wrapper():
    return [compiled(network(), cpp_wrapper=True)(torch.randn(9, 37))]


@torch.no_grad()
def known_kernels_and_a_new_one():
    model = compiled(network().extend([nn.Linear(19, 5), nn.Tanh()]), dynamic=True)
    return [model(torch.randn(9, 37))]


CASES = (inference, training, dynamic, templates, cpp_wrapper, known_kernels_and_a_new_one)

if __name__ == "__main__":
    uses = []
    notes = use_fast_build(lambda: uses.append(1)) if sys.argv[1] == "fast" else []
    found = {}
    for case in CASES:
        uses.clear()
        found[case.__name__] = {"tensors": case(), "fast": bool(uses), "notes": list(notes)}
    torch.save(found, sys.argv[2])
