"""An AOTInductor package drops the update of a 0-dimensional buffer."""

import torch


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0.0))

    def forward(self, x):
        return x * self.count.add_(1)


def three_calls(model, x):
    return torch.cat([model(x) for _ in range(3)]).float()


x = torch.ones(2)
exact = three_calls(Counter().double(), x.double())
torch.testing.assert_close(three_calls(Counter(), x), exact)
print("fp64, and eager agrees:", exact)
package = torch._inductor.aoti_compile_and_package(torch.export.export(Counter(), (x,)))
print("compiled:", compiled := three_calls(torch._inductor.aoti_load_package(package), x))
torch.testing.assert_close(compiled, exact)
