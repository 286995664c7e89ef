"""The twelve models that the kernel check is developed against."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.distributed import _functional_collectives as collectives
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from benchmarks.constructs import construct, layers, operators
from benchmarks.constructs.construct import INFERENCE, OWN_GENERATOR, SCALAR_OUTPUTS, Construct
from benchmarks.constructs.layers import HEADS, VOCABULARY, WIDTH, FeedForward, block, head
from benchmarks.constructs.quantised import pt2e_convnet, torchao_encoder
from pytest_inductor_accuracy.core.configuration import AS_GIVEN
from pytest_inductor_accuracy.core.workload import Workload


class EarlyExit(nn.Module):
    """Inputs of low energy take a cheap branch."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.deep, self.cheap, self.head = FeedForward(), block(), FeedForward(), head()

    def forward(self, x: Tensor) -> Any:
        is_hard = x.square().mean() > 0.5
        return self.head(torch.cond(is_hard, self.deep, self.cheap, (self.stem(x),)))


def early_exit() -> Workload:
    return Workload(EarlyExit(), (layers.features(),), [(0.5 * layers.features(),)])


class Equilibrium(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.cell, self.head = block(), FeedForward(), head()

    def forward(self, x: Tensor) -> Any:
        drive = self.stem(x)

        def step(count: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            return count + 1, 0.5 * (state + self.cell(state + drive).tanh())

        start = torch.zeros((), dtype=torch.int64), drive.tanh()
        return self.head(torch.while_loop(lambda count, state: count < 3, step, start)[1])


def equilibrium() -> Workload:
    return Workload(Equilibrium(), (layers.features(),))


class RecurrentTagger(nn.Module):
    """A gated recurrence over time, and then a head that takes one sequence at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.mix, self.head = FeedForward(), FeedForward(), head()
        self.from_input, self.from_state = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Any:
        def step(state: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
            gate, candidate = (drive + self.from_state(state)).chunk(2, -1)
            state = state + gate.sigmoid() * (candidate.tanh() - state)
            return state, state.clone()

        def tag(sequence: Tensor, *extra: Any) -> Any:
            return self.head(self.mix(sequence))

        drives = self.from_input(self.stem(x)).transpose(0, 1)
        _, states = scan(step, x.new_zeros(len(x), WIDTH), drives)
        return map_rows(tag, states.transpose(0, 1))


def recurrent_tagger() -> Workload:
    return Workload(RecurrentTagger(), (layers.features(length=6),))


@torch.compiler.nested_compile_region
def _in_region(layer: nn.Module, x: Tensor) -> Any:
    return layer(x)


class RegionalEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), head()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, ids: Tensor) -> Any:
        x = self.embed(ids)
        for layer in self.blocks:
            x = _in_region(layer, x)
        return self.head(x)


def regional_encoder() -> Workload:
    return Workload(RegionalEncoder(), (layers.tokens(),))


class CheckpointedEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block, self.branch, self.head = block(0.1), FeedForward(0.2), head()

    def forward(self, x: Tensor) -> Any:
        x = checkpoint(self.block, x + 0.1 * torch.randn_like(x), use_reentrant=False)
        return self.head(x + layers.drop_path(self.branch(x), 0.25, self.training))


def checkpointed_encoder() -> Workload:
    return Workload(CheckpointedEncoder(), (layers.features(batch=8),))


class FlexLayer(nn.Module):
    """Grouped-query attention with a linear bias for each head."""

    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.feed = nn.RMSNorm(WIDTH), FeedForward()
        # On the CPU, Inductor cannot lower a query that is a view of a projection of its own.
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("slopes", 0.5 ** torch.arange(2.0, HEADS + 2))

    def forward(self, x: Tensor, mask: BlockMask) -> Any:
        def biased(score: Tensor, batch: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + self.slopes[h] * (j - i)

        heads = layers.split_heads(self.qkv(self.norm(x)))
        q, k, v = heads.split([HEADS, HEADS // 2, HEADS // 2], 1)
        mixed: Any = flex_attention(q, k, v, biased, mask, enable_gqa=True)
        return self.feed(x + self.out(layers.join_heads(mixed)))


class FlexDecoder(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), head()
        self.blocks = nn.ModuleList(FlexLayer() for _ in range(2))
        self.mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, "cpu")

    def forward(self, ids: Tensor) -> Any:
        x = self.embed(ids)
        for layer in self.blocks:
            x = layer(x, self.mask)
        return self.head(x)


def flex_decoder() -> Workload:
    return Workload(FlexDecoder(256), (layers.tokens(2, 256),))


class NoisyAutoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = block(0.1), FeedForward(0.1)
        self.moments = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Any:
        visible = torch.rand(*x.shape[:2], 1) > 0.15
        mean, log_variance = self.moments(self.encode(x * visible)).chunk(2, -1)
        latent = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
        return self.decode(latent), (mean.square() + log_variance.exp() - log_variance).mean(-1)


def noisy_autoencoder() -> Workload:
    return Workload(NoisyAutoencoder(), (layers.features(),))


class ParallelFeedForward(nn.Module):
    """One rank's shard of a tensor-parallel layer, whose activation is a custom operator."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.down = nn.LayerNorm(WIDTH), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Any:
        normed = self.norm(x)
        partial = self.down(operators.swiglu(self.gate(normed), self.up(normed), 1.702))
        group: Any = distributed.group.WORLD
        return x + collectives.all_reduce(partial, "sum", group)


def tensor_parallel() -> Workload:
    layers.join_group_of_one()
    stack = layers.Attention(), ParallelFeedForward(), ParallelFeedForward(), head()
    return Workload(nn.Sequential(*stack), (layers.features(),))


class CachedLayer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.feed = nn.LayerNorm(WIDTH), FeedForward()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        for name in ("keys", "values"):
            self.register_buffer(name, layers.split_heads(layers.features(length=16)).contiguous())

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        q, k, v = map(layers.split_heads, self.qkv(self.norm(x)).chunk(3, -1))
        operators.store_in_cache(self.keys, self.values, k, v, positions)
        seen = torch.arange(self.keys.shape[2]) <= positions[:, None]
        mixed = nn.functional.scaled_dot_product_attention(q, self.keys, self.values, seen)
        return self.feed(x + self.out(layers.join_heads(mixed)))


class CachedDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), head()
        self.blocks = nn.ModuleList(CachedLayer() for _ in range(2))

    def forward(self, ids: Tensor, positions: Tensor) -> Any:
        x = self.embed(ids)
        for layer in self.blocks:
            x = layer(x, positions)
        return self.head(x)


def cached_decoder() -> Workload:
    first, later = ((layers.tokens(length=4), torch.arange(at, at + 4)) for at in (6, 10))
    return Workload(CachedDecoder(), first, [later])


class Recommender(nn.Module):
    """It centres the output of each tower by a running mean, and updates those all at once."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(VOCABULARY, WIDTH, sparse=True) for _ in range(2))
        self.towers = nn.ModuleList(FeedForward() for _ in range(2))
        self.top, self.head = FeedForward(), head()
        for name in ("user_mean", "item_mean"):
            self.register_buffer(name, 0.1 * torch.randn(WIDTH))

    def forward(self, users: Tensor, items: Tensor) -> Any:
        user = self.towers[0](self.tables[0](users).mean(1))
        item = self.towers[1](self.tables[1](items).mean(1))
        means = list(self.buffers())
        with torch.no_grad():
            torch._foreach_mul_(means, 0.9)
            torch._foreach_add_(means, [user.mean(0), item.mean(0)], alpha=0.1)
        return self.head(self.top((user - means[0]) * (item - means[1])))


def recommender() -> Workload:
    return Workload(Recommender(), (layers.tokens(32, 3), layers.tokens(32, 5)))


CONSTRUCTS = (
    Construct(early_exit, ("cond",)),
    Construct(equilibrium, ("while_loop",), torch_config=SCALAR_OUTPUTS, why=construct.LOOP_COUNTS),
    Construct(
        recurrent_tagger, ("scan", "map"), torch_config=SCALAR_OUTPUTS, why=construct.LOOP_COUNTS
    ),
    Construct(regional_encoder, ("nested_compile_region",)),
    Construct(checkpointed_encoder, ("checkpoint", "dropout", "drop path", "noise")),
    Construct(flex_decoder, ("flex attention",), INFERENCE, "bfloat16", why=construct.FLEX_ON_CPU),
    Construct(
        noisy_autoencoder,
        ("Inductor's generator",),
        inductor_config=OWN_GENERATOR,
        why=construct.USERS_DRAWS,
    ),
    Construct(tensor_parallel, ("custom operator", "collective")),
    Construct(
        cached_decoder,
        ("mutating operator",),
        INFERENCE,
        "bfloat16",
        why="an operator that mutates cannot have a gradient, and this one needs a single dtype",
    ),
    Construct(
        pt2e_convnet, ("PT2E int8",), INFERENCE, freezing=(False, True), why=construct.NO_GRADIENTS
    ),
    Construct(
        torchao_encoder,
        ("torchao int8", "torchao float8"),
        INFERENCE,
        AS_GIVEN,
        why=f"{construct.NO_GRADIENTS}, and it is cast to bfloat16 before it is quantised",
    ),
    Construct(recommender, ("sparse gradients", "in-place foreach")),
)
