"""Small models that torch 2.14.1 compiles wrongly on the CPU, each from a public report.

`pytest examples/test_miscompiles.py -rx` shows what the check finds in each. The rows under
expected/examples/ make them xfails.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy import Workload, accuracy_model

case = partial(accuracy_model, shape="static", wrapper="default")


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


# Wrong gradients behind right outputs


@case(mode="training")
def avgpool_ceil_grad():
    """pytorch/pytorch#198119: the backward pass divides by too much at the border."""
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.AvgPool2d(3, 2, ceil_mode=True)
    )
    return Workload(net, (randn(2, 3, 12, 12).requires_grad_(),))


@case(mode="training", shape="dynamic")
def avgpool_ceil_grad_second_shape():
    """pytorch/pytorch#198119: right at 13 x 13, where the windows fit, and wrong at 14 x 14."""
    net = nn.Sequential(nn.Tanh(), nn.AvgPool2d(3, 2, ceil_mode=True))
    first, second = ((randn(2, 3, side, side).requires_grad_(),) for side in (13, 14))
    return Workload(net, first, [second])


@case(mode="training")
def atan2_amin_grad():
    """pytorch/pytorch#186799: a few elements of the input's gradient are wrong."""
    return Workload(
        lambda rise, run: torch.atan2(rise, run).amin(-1),
        (randn(16, 3).requires_grad_(), randn(16, 3, seed=1)),
    )


class PointPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 16)
        self.refine = nn.Linear(16, 16)

    def forward(self, points):
        features = self.embed(points)
        return (features + self.refine(features)).amax(1)


@case(mode="training", dtype="amp_bf16")
def autocast_max_pooling_nan_grad():
    """pytorch/pytorch#186799: the weights' gradients hold NaN."""
    return Workload(PointPooling(), (randn(2, 4, 3) * 2,))


# Right at first, and wrong on a later call


@case(shape="dynamic")
def rounded_length_second_shape():
    """pytorch/pytorch#198064: round(length, -1) gives the length, which is right only at 20."""
    return Workload(
        lambda tokens: tokens.sum(0) / round(tokens.shape[0], -1),
        (randn(20, 8),),
        [(randn(24, 8),)],
    )


@case
def addmm_beta0_batch_one():
    """pytorch/pytorch#196596: at batch 1, NaNs get through from an operand that beta=0 ignores."""
    first, second = ((torch.full((n, 6), torch.nan), randn(n, 5), randn(5, 6)) for n in (3, 1))
    return Workload(
        lambda unused, x, weight: torch.addmm(unused, x, weight, beta=0), first, [second]
    )


class AnnealedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 2.0

    def forward(self, guess, truth):
        delta = self.width + 0.05
        loss = functional.huber_loss(guess * self.width, truth, reduction="none", delta=delta)
        self.width = self.width * 0.5
        return loss


@case
def annealed_float_goes_stale():
    """pytorch/pytorch#197889: from the third call on, a float attribute keeps an old value."""
    first, *later = ((randn(4, 6), randn(4, 6, seed=1)) for _ in range(4))
    return Workload(AnnealedLoss(), first, later)


# Wrong state, inputs or aliasing behind right values


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", randn(5, 8, seed=8))
        self.taps = nn.Parameter(randn(5, 1, seed=9))

    def forward(self, frame):
        mixed = frame + (self.past * self.taps).sum(0)
        self.past[1:] = self.past[:-1].clone()
        return mixed


@case
def delay_line_second_call():
    """pytorch/pytorch#197829: the buffer is shifted wrongly, which the next output shows."""
    return Workload(DelayLine(), (randn(8),), [(randn(8, seed=1),), (randn(8, seed=2),)])


class MirroredKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kernel", randn(6, 16, seed=2))

    def forward(self, x):
        activated = x.tanh()
        torch._foreach_add_([self.kernel], [self.kernel.flip(0)])
        return activated


@case
def foreach_mirror():
    """pytorch/pytorch#198033: half of the buffer is wrong after the call."""
    return Workload(MirroredKernel(), (randn(6, 16),))


@case
def input_shift():
    """pytorch/pytorch#197829: an input that is shifted in place ends up wrong."""

    def slide(window, frame):
        window[1:] = window[:-1].clone()
        return frame.sigmoid()

    return Workload(slide, (randn(6, 8), randn(8, seed=1)))


@case
def unit_scale_aliases_input():
    """pytorch/pytorch#197893: the second output is the input itself, not a new tensor."""
    return Workload(lambda features: (features.tanh(), features * 1.0), (randn(5, 16),))


class Flush(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pending", randn(5, 8, seed=2))

    def forward(self, row):
        flushed = self.pending.select_scatter(row, 0, 4)
        self.pending.fill_(0.0)
        return flushed


@case
def scatter_then_reset():
    """pytorch/pytorch#198094: the output is the buffer, and is zeroed with it."""
    return Workload(Flush(), (randn(8),))


@case
def copysign_stride():
    """pytorch/pytorch#198364: only the output's strides differ, so it passes with a note."""
    return Workload(
        lambda size, direction: size.t().copysign(direction), (randn(12, 7), randn(7, 12, seed=1))
    )


# Wrong outputs


@case
def remainder_few_elements():
    """pytorch/pytorch#198057: one infinite divisor gives one NaN among 4096 outputs."""
    period = torch.full((64, 64), 2.5)
    period[17, 5] = torch.inf
    return Workload(lambda position, period: position % period, (randn(64, 64).abs(), period))


@case
def attention_softmax_axis():
    """pytorch/pytorch#196468: a softmax over the queries is taken for ordinary attention."""

    def attend(slots, keys, values):
        return ((slots @ keys.transpose(-2, -1)) / 4.0).softmax(dim=-2) @ values

    keys, values = randn(2, 3, 7, 16, seed=1), randn(2, 3, 7, 16, seed=2)
    return Workload(attend, (randn(2, 3, 5, 16), keys, values))


@case
def std_large_values():
    """pytorch/pytorch#197089: the result overflows, where eager's does not."""
    return Workload(lambda readings: readings.std(-1).log(), (randn(4, 40) * 1e25,))


@case(dtype="bfloat16")
def bf16_tie_count():
    """pytorch/pytorch#195214: no row counts its own maximum."""

    def count_maxima(scores):
        scaled = scores / 5.3
        return (scaled == scaled.amax(-1, keepdim=True)).sum(-1)

    return Workload(count_maxima, (randn(6, 48),))


@case
def as_strided_of_repeat():
    """pytorch/pytorch#197431: the kernel reads outside its buffer."""
    return Workload(lambda x: x.repeat(4, 2)[:, ::2].as_strided((4, 2), (2, 1)) + 1, (randn(1, 1),))


# The compiler raises, or its kernel corrupts memory


@case
def mask_softmax_crash():
    """pytorch/pytorch#196570: a KeyError in Inductor."""

    def masked_softmax(scores):
        positions = torch.arange(scores.shape[-1])
        bias = torch.full(scores.shape, -50.0)
        bias[positions[None, :], positions[:, None]] = 0
        return (scores + bias).softmax(-1)

    return Workload(masked_softmax, (randn(16, 16),))


@case
def layernorm_neg_inf_crash():
    """pytorch/pytorch#190417: Inductor builds a NaN sympy expression."""

    def add_prior(x):
        return x + functional.layer_norm(x.new_zeros(3, 1).log2(), (1,)).nan_to_num(0.0)

    return Workload(add_prior, (randn(3, 4),))


def padded_product(maps):
    activated = functional.gelu(maps)
    extra = maps.shape[-1] - maps.shape[1]
    left = functional.pad(activated, (0, 0, 0, 0, 0, extra), value=0.25)
    right = functional.pad(activated.permute(3, 2, 1, 0), (0, 0, 0, extra), value=0.25)
    return left @ right


def padded_product_at(*sides):
    # The kernel also overwrites the start of each next row. A second thread may happen to write
    # those values last, and the output is then right.
    torch.set_num_threads(1)
    first, *later = (
        (randn(1, 8, side, side).contiguous(memory_format=torch.channels_last),) for side in sides
    )
    return Workload(padded_product, first, later)


@case
def tiled_reduction_tail():
    """pytorch/pytorch#196681: the kernel writes past the end of its output."""
    return padded_product_at(34)


@case
def tiled_reduction_tail_second_shape():
    """pytorch/pytorch#196681: right at 32, a multiple of the vector width, but not at 34."""
    return padded_product_at(32, 34)
