"""A plain training loop under DDP, FSDP2 or tensor parallel. It knows nothing of us.

inductor-accuracy watch -- torchrun --nproc-per-node 2 examples/jobs/train_on_ranks.py fsdp [--bf16]
"""

import hashlib
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(32), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.dropout(self.down(nn.functional.gelu(self.up(self.norm(x)))))


def parallel(model, scheme, mesh):
    if scheme == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model))
    if scheme == "fsdp":
        for block in model:
            block.compile()
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model)


def train(scheme, in_bf16):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    model = parallel(nn.Sequential(Block(), Block()), scheme, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # Tensor parallel gives all ranks the same batch, and the others give each its own.
    data = torch.Generator().manual_seed(0 if scheme == "tp" else distributed.get_rank())
    for _ in range(5):
        batch = torch.randn(16, 32, generator=data)
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            loss = (model(batch) - batch.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    digest = hashlib.sha256()
    for weight in model.parameters():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        digest.update(whole.detach().numpy().tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    digest = train(sys.argv[1], "--bf16" in sys.argv)
    if distributed.get_rank() == 0:
        print("digest:", digest)
    distributed.destroy_process_group()
