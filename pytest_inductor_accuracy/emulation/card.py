"""Answers what torch asks of a GPU. Its memory and its generator are the host's."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ..compiler import compiler_state
from ..compiler.card_patches import CardPatch
from ..compiler.patching import private
from ..core.errors import CannotEmulate
from ..tensors.eager_internals import replaced_kernels

aten = torch.ops.aten
CARD = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 (emulated)",
    gcnArchName="NVIDIA H100 (emulated)",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
# Their cached functions remember what they have learnt about the GPU.
_REMEMBERING = (
    "torch.utils._triton",
    "torch._inductor.utils",
    "torch._inductor.codecache.CacheBase",
    "torch._inductor.runtime.hints.DeviceProperties",
)


@contextlib.contextmanager
def triton_available() -> Iterator[None]:
    """Dynamo then knows a Triton kernel when it meets one. torch.cuda.is_available() stays."""
    answers = {
        CardPatch.IS_AVAILABLE: True,
        CardPatch.DYNAMOS_PROPERTIES: H100,
        CardPatch.WORKERS_PROPERTIES: H100,
        CardPatch.PROPERTIES: H100,
    }
    _forget_the_card()
    try:
        with _answering(answers):
            yield
    finally:
        _forget_the_card()


def flex_attention_with_gradients() -> contextlib.AbstractContextManager[Any]:
    """torch refuses them on the CPU only because it has no C++ template for them."""
    return CardPatch.FLEX_DEVICE.replaced_by(_accept_devices)


def _accept_devices(query: Any, key: Any, value: Any) -> None:
    pass


@contextlib.contextmanager
def card_present() -> Iterator[None]:
    answers = {
        CardPatch.START: None,
        CardPatch.SET_DRIVER: None,
        CardPatch.DYNAMOS_BFLOAT16: True,
        CardPatch.BFLOAT16: True,
        CardPatch.CONVOLUTION: private("torch._C._ConvBackend", "Cudnn"),
        CardPatch.CURRENT_DEVICE: CARD.index,
        CardPatch.SET_DEVICE: None,
        CardPatch.DEVICE_GUARD: contextlib.nullcontext(),
        CardPatch.STREAM: 0,
    }
    with (
        _answering(answers),
        CardPatch.ALLOCATE.replaced_by(private(CardPatch.ALLOCATE.owner, "_empty_strided_cpu")),
        CardPatch.GET_RANDOM_STATE.replaced_by(lambda device=None: torch.get_rng_state()),
        CardPatch.SET_RANDOM_STATE.replaced_by(lambda state, _=None: torch.set_rng_state(state)),
        CardPatch.GENERATORS.replaced_by(_NoGenerators()),
        # Every other factory, and every copy to the GPU, gets its memory from these.
        _on_the_host("CUDA", aten.empty.memory_format, aten.empty_strided.default),
        _on_the_host("SparseCUDA", aten._sparse_coo_tensor_with_dims_and_tensors.default),
    ):
        yield


@contextlib.contextmanager
def _answering(answers: Mapping[CardPatch, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for patch, answer in answers.items():
            patches.enter_context(patch.replaced_by(lambda *_, answer=answer, **__: answer))
        yield


def _on_the_host(key: str, *factories: Any) -> contextlib.AbstractContextManager[None]:
    def make(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        return factory(*args, **kwargs | {"device": "cpu"})

    return replaced_kernels(key, {each.name(): functools.partial(make, each) for each in factories})


class _NoGenerators(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        raise CannotEmulate("the compiled code uses the state of a GPU's own generator")


def _forget_the_card() -> None:
    for owner in map(private, _REMEMBERING):
        for member in vars(owner).values():
            cached = getattr(member, "__func__", member)
            if hasattr(type(cached), "cache_clear"):
                cached.cache_clear()
    if torch.cuda.is_available():  # A loaded wrapper keeps the allocator that it found.
        compiler_state.forget_loaded_code()
