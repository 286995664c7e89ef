"""Six models that the kernel check is not developed against. Their score is given apart."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._higher_order_ops.scan import scan
from torch.distributed import _functional_collectives as collectives
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from benchmarks.constructs import construct, layers
from benchmarks.constructs.construct import INFERENCE, OWN_GENERATOR, SCALAR_OUTPUTS, Construct
from benchmarks.constructs.layers import HEADS, VOCABULARY, WIDTH, FeedForward, block, head
from pytest_inductor_accuracy.core.workload import Workload


class AlternatingRefiner(nn.Module):
    """A loop whose length is an input, and whose steps alternate between two layers."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = FeedForward(), head()
        self.even, self.odd = layers.Attention(), FeedForward()

    def forward(self, x: Tensor, steps: Tensor) -> Any:
        def refine(count: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            return count + 1, 0.9 * torch.cond(count % 2 == 0, self.even, self.odd, (state,))

        start = torch.zeros_like(steps), self.stem(x)
        return self.head(torch.while_loop(lambda count, state: count < steps, refine, start)[1])


def alternating_refiner() -> Workload:
    first, later = ((layers.features(), torch.tensor(steps)) for steps in (3, 2))
    return Workload(AlternatingRefiner(), first, [later])


class MixerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spatial, self.feed = nn.Linear(16, 16), FeedForward()

    @torch.compiler.nested_compile_region
    def forward(self, x: Tensor) -> Any:
        return self.feed(x + self.spatial(x.mT).mT)


class PatchMixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.SiLU(), nn.Dropout2d(0.1))
        self.blocks = nn.ModuleList(MixerBlock() for _ in range(2))
        self.pool, self.head = layers.Attention(0.1), head()

    def forward(self, images: Tensor) -> Any:
        x = self.patches(images).flatten(2).mT.contiguous()
        for layer in self.blocks:
            # With a residual around the region, torch 2.14.1 gets the gradients wrong.
            x = layer(x)
        return self.head(checkpoint(self.pool, x, use_reentrant=False).mean(1))


def patch_mixer() -> Workload:
    return Workload(PatchMixer(), (torch.randn(8, 3, 16, 16),))


@torch.library.custom_op("constructs::add_and_norm_", mutates_args=("x", "residual"))
def add_and_norm_(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    residual.add_(x)
    x.copy_(nn.functional.rms_norm(residual, weight.shape, weight, epsilon))


class PackedEncoder(nn.Module):
    """Windowed attention within the documents of a packed sequence, with capped scores."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), head()
        self.stem, self.feed = FeedForward(), FeedForward()
        self.qkv, self.out = nn.Linear(WIDTH, WIDTH + 2 * WIDTH // HEADS), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, 32))
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, ids: Tensor, documents: Tensor) -> Any:
        def near(batch: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (documents[i] == documents[j]) & ((i - j).abs() < 48)

        def capped(score: Tensor, batch: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return 5 * (score / 5).tanh() + self.bias[h, (i - j).abs().clamp(max=31)]

        x, length = self.stem(self.embed(ids)), ids.shape[1]
        q, k, v = layers.split_heads(self.qkv(x)).split([HEADS, 1, 1], 1)
        mask = create_block_mask(near, None, None, length, length, "cpu")
        mixed: Any = flex_attention(q, k, v, capped, mask, enable_gqa=True)
        update = self.out(layers.join_heads(mixed))
        add_and_norm_(update, x, self.gain, 1e-5)
        return self.head(x + self.feed(update))


def packed_encoder() -> Workload:
    return Workload(PackedEncoder(), (layers.tokens(2, 200), torch.arange(200) // 70))


def dynamic_int8_encoder() -> Workload:
    x = layers.features()
    # If the input itself is a residual, torch 2.14.1 overwrites it under freezing.
    model = nn.Sequential(nn.LayerNorm(WIDTH), block(), FeedForward(), head())
    return Workload(layers.quantised_by_pt2e(model, x, is_dynamic=True), (x,))


@torch.library.custom_op("constructs::tempered_softmax", mutates_args=())
def tempered_softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    scaled = logits / temperature
    return scaled.softmax(-1), scaled.logsumexp(-1)


@tempered_softmax.register_fake
def _(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape), logits.new_empty(logits.shape[:-1])


def _save(ctx: Any, inputs: tuple[Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[0])
    ctx.temperature = inputs[1]


def _backward(ctx: Any, of_weights: Tensor, of_total: Tensor) -> tuple[Tensor, None]:
    (weights,) = ctx.saved_tensors
    centred = of_weights - (of_weights * weights).sum(-1, keepdim=True)
    return weights * (centred + of_total[..., None]) / ctx.temperature, None


tempered_softmax.register_autograd(_backward, setup_context=_save)


class SoftExperts(nn.Module):
    """Gathers the tokens of all ranks, and mixes experts by a router with jitter."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.router, self.head = FeedForward(0.1), nn.Linear(WIDTH, 8), head()
        self.up = nn.Parameter(torch.randn(8, WIDTH, 32) / 8)
        self.down = nn.Parameter(torch.randn(8, 32, WIDTH) / 6)

    def forward(self, x: Tensor) -> Any:
        group: Any = distributed.group.WORLD
        local = self.stem(x).flatten(0, 1)
        rows = collectives.all_gather_tensor(local, 0, group)
        logits = self.router(rows * (0.9 + 0.2 * torch.rand_like(rows)))
        weights, total = tempered_softmax(logits.float(), 0.7)
        mixed = (nn.functional.silu(rows @ self.up) @ self.down * weights.T[..., None]).sum(0)
        return self.head(local + collectives.reduce_scatter_tensor(mixed, "sum", 0, group)), total


def soft_experts() -> Workload:
    layers.join_group_of_one()
    return Workload(SoftExperts(), (layers.features(),))


class RecurrentMemory(nn.Module):
    """A decaying average as a recurrence with two carries, which it keeps for the next call."""

    memory: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0, sparse=True)
        self.qkv, self.feed, self.head = nn.Linear(WIDTH, 3 * WIDTH), FeedForward(), head()
        self.register_buffer("memory", 0.1 * torch.randn(4, WIDTH))
        self.register_buffer("total", torch.rand(4, WIDTH) + 0.5)

    def forward(self, ids: Tensor) -> Any:
        def step(carry: list[Tensor], now: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            q, k, v = now[0].sigmoid(), now[1].sigmoid(), now[2].tanh()
            memory, total = carry[0] + k * v, carry[1] + k
            # torch refuses a scan whose backward pass needs a value that is also a new carry.
            return [0.9 * memory, 0.9 * total], q * memory / total

        x, state = self.embed(ids), [self.memory, self.total]
        steps = [each.contiguous() for each in self.qkv(x).transpose(0, 1).chunk(3, -1)]
        last, read = scan(step, [each.clone() for each in state], steps)
        with torch.no_grad():
            torch._foreach_lerp_(state, last, 0.5)
        return self.head(self.feed(x + read.transpose(0, 1)) + self.total.log()[:, None])


def recurrent_memory() -> Workload:
    return Workload(RecurrentMemory(), (layers.tokens(length=6),))


CONSTRUCTS = (
    Construct(
        alternating_refiner,
        ("while_loop", "cond"),
        torch_config=SCALAR_OUTPUTS,
        why=construct.LOOP_COUNTS,
    ),
    Construct(patch_mixer, ("nested_compile_region", "checkpoint", "dropout")),
    Construct(
        packed_encoder,
        ("flex attention", "mutating operator"),
        INFERENCE,
        "bfloat16",
        why=construct.FLEX_ON_CPU,
    ),
    Construct(
        dynamic_int8_encoder,
        ("PT2E int8",),
        INFERENCE,
        freezing=(False, True),
        why=construct.NO_GRADIENTS,
    ),
    Construct(
        soft_experts,
        ("custom operator", "collective", "Inductor's generator"),
        inductor_config=OWN_GENERATOR,
        why=construct.USERS_DRAWS,
    ),
    Construct(
        recurrent_memory,
        ("scan", "sparse gradients", "in-place foreach"),
        torch_config=SCALAR_OUTPUTS,
        why=construct.LOOP_COUNTS,
    ),
)
