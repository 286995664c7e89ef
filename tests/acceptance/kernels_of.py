"""`python -m tests.acceptance.kernels_of DEVICE FILE` saves a training step's kernels and results.

DEVICE is cuda, or cpu for its emulation. No size is large enough for the GPU's model to matter.
"""

import contextlib
import re
import sys

import torch
from torch import nn

from pytest_inductor_accuracy.emulation.cuda import emulating_cuda
from tests.emulation.cells import generated_code

BODY = re.compile(r"^def triton_\w+\(.*?(?=^''')", re.MULTILINE | re.DOTALL)


def main(device, file):
    torch.manual_seed(0)
    layers = nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Softmax(-1)
    model, tokens = nn.Sequential(*layers).to(device), torch.randint(50, (4, 8)).to(device)
    with (
        emulating_cuda() if device == "cpu" else contextlib.nullcontext(),
        torch.compiler.config.patch(force_disable_caches=True),
        generated_code() as sources,
    ):
        with torch.autocast(device, torch.bfloat16):
            output = torch.compile(model)(tokens)
        output.square().sum().backward()
    results = [output, *(weight.grad for weight in model.parameters())]
    bodies = [body for source in sources for body in BODY.findall(source)]
    torch.save((bodies, [each.detach().cpu() for each in results]), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
