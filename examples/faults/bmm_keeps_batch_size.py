"""With max-autotune on the CPU, `bmm` keeps its first batch size if ATen's kernel is faster."""

import torch
from torch._inductor.select_algorithm import ExternKernelCaller

ExternKernelCaller.benchmark = lambda *args, **kwargs: 1e-6  # So ATen wins on any processor.


def scores(q, k):
    return (q * 2) @ (k + 1).transpose(-2, -1)


torch.manual_seed(0)
torch.set_grad_enabled(False)
tuned = torch.compile(scores, options={"max_autotune": True, "freezing": True})
for batch in (8, 5):
    q, k = torch.randn(batch, 4, 49, 32), torch.randn(batch, 4, 49, 32)
    torch._dynamo.mark_dynamic(q, 0)
    torch._dynamo.mark_dynamic(k, 0)
    print("eager:", (eager := scores(q, k)).norm())
    print("compiled:", (compiled := tuned(q, k)).norm())
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
