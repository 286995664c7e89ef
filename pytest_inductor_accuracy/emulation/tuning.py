"""Stands in for what Inductor decides by timing: launch configurations and templates."""

import contextlib
import functools
import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources, PTXASError

from ..compiler import claims, internals
from ..compiler.card_patches import CardPatch
from ..compiler.patching import Original, private
from ..core.boundary import hands_over
from ..core.errors import FaultyLaunch
from ..kernels import rivals
from ..tensors.calls import invoke
from ..tensors.eager_internals import plain_eager
from .triton_kernel import TritonKernel

# Of a kernel's launch configurations.
MOST_CONFIGURATIONS = 8
# They are all tried on a kernel's first launch at each of this many sizes.
_MOST_SIZES = 3
# For these errors, Inductor passes on to the next configuration.
_DOES_NOT_FIT = (OutOfResources, PTXASError)
_CANDIDATES = "accuracy_candidates"


@dataclass(frozen=True)
class _Candidate:
    config: Any
    kernel: TritonKernel

    def __str__(self) -> str:
        settings = {**self.config.kwargs, "num_warps": self.config.num_warps}
        return ", ".join(f"{name}={value}" for name, value in settings.items())


@contextlib.contextmanager
def tuning_without_timing() -> Iterator[None]:
    settings = {
        # Other processes would compile without our patches.
        "_inductor.config.compile_threads": 1,
        # A real GPU may have left its choices there.
        "_inductor.config.autotune_local_cache": False,
        "_inductor.config.autotune_remote_cache": False,
        # Whether to pad a matrix product is a matter of timing too.
        "_inductor.config.shape_padding": internals.inductor_setting("force_shape_pad"),
        # `external.py` needs these.
        "_inductor.config.size_asserts": True,
        # Its caches see a graph before it is on the GPU.
        "compiler.config.cache_key_tag": f"{torch.compiler.config.cache_key_tag} emulated",
        # It needs the GPU's own generators.
        "_functorch.config.graphsafe_rng_functionalization": False,
    }
    sizes_tried: Any = weakref.WeakKeyDictionary()
    with (
        internals.patched_settings(settings),
        CardPatch.COMPILE_KERNEL.hooked_by(lambda original, tuner: _candidates(tuner)),
        CardPatch.LAUNCH_KERNEL.hooked_by(functools.partial(_launch, sizes_tried)),
        CardPatch.CHOOSE_TEMPLATE.hooked_by(_choose_template),
    ):
        yield


def _candidates(tuner: Any) -> list[_Candidate]:
    """The first is compiled to machine code, and is the one whose results are used."""
    if not hasattr(tuner, _CANDIDATES):
        candidates = [_candidate(tuner, config) for config in tuner.configs]
        setattr(tuner, _CANDIDATES, _from_the_first_that_fits(candidates)[:MOST_CONFIGURATIONS])
    return getattr(tuner, _CANDIDATES)  # type: ignore[no-any-return]


def _candidate(tuner: Any, config: Any) -> _Candidate:
    meta = tuner._create_compile_meta(config)
    source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    options = tuner._create_compile_options(config, meta)
    return _Candidate(config, TritonKernel(source, options, tuner.inductor_meta.get("kernel_name")))


@hands_over
def _from_the_first_that_fits(candidates: list[_Candidate]) -> list[_Candidate]:
    while True:
        try:
            candidates[0].kernel.assemble()
        except _DOES_NOT_FIT:
            if not (candidates := candidates[1:]):
                raise
        else:
            return candidates


def _launch(sizes_tried: Any, original: Original, tuner: Any) -> None:
    claims.count_triton_launch()
    given = original.given.args[1:]
    first, *others = _candidates(tuner)
    sizes = tuple(each for each in given if isinstance(each, int))
    tried = sizes_tried.setdefault(tuner, set())
    if others and sizes not in tried and len(tried) < _MOST_SIZES:
        tried.add(sizes)
        _launch_each(tuner, given, first, others)
    else:
        first.kernel.launch(*_arguments_and_grid(tuner, given, first))


def _arguments_and_grid(tuner: Any, given: Sequence[Any], candidate: _Candidate) -> Any:
    """A wrapper passes no argument for a constexpr."""
    passed, grid = tuner._interpret_args_grid(tuple(given), candidate.config)
    rest = iter(passed)
    return [None if each.is_constexpr else next(rest) for each in tuner.fn.params], grid


def _launch_each(
    tuner: Any, given: Sequence[Any], first: _Candidate, others: Sequence[_Candidate]
) -> None:
    """Each starts from the same memory. The kernel check gets the results that differ."""
    arguments, grid = _arguments_and_grid(tuner, given, first)
    with plain_eager():
        memory = _Memory(first.kernel.written(arguments))
        before = memory.copy()
        first.kernel.launch(arguments, grid)
        results = {first.kernel: memory.copy()}
        for candidate in others:
            memory.fill(before)
            with _naming(candidate):
                candidate.kernel.launch(*_arguments_and_grid(tuner, given, candidate))
            if not any(map(memory.equals, results.values())):
                results[candidate.kernel] = memory.copy()
        memory.fill(usual := results.pop(first.kernel))
    rivals.offer(
        [
            rivals.Rival(str(each), functools.partial(memory.holding, results[each.kernel], usual))
            for each in others
            if each.kernel in results
        ]
    )


@contextlib.contextmanager
def _naming(candidate: _Candidate) -> Iterator[None]:
    try:
        yield
    except FaultyLaunch as fault:
        fault.summary += f", with {candidate}"
        raise


class _Memory:
    """The bytes of the storages behind some tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        self._bytes = [torch.empty(0, dtype=torch.uint8).set_(s) for s in storages.values()]

    def copy(self) -> list[torch.Tensor]:
        return [each.clone() for each in self._bytes]

    def equals(self, copies: Sequence[torch.Tensor]) -> bool:
        return all(map(torch.equal, self._bytes, copies))

    def fill(self, copies: Sequence[torch.Tensor]) -> None:
        for each, copy in zip(self._bytes, copies, strict=True):
            each.copy_(copy)

    @contextlib.contextmanager
    def holding(self, now: Sequence[torch.Tensor], later: Sequence[torch.Tensor]) -> Iterator[None]:
        self.fill(now)
        try:
            yield
        finally:
            self.fill(later)


def _choose_template(original: Original, selector: Any, name: str, choices: list[Any]) -> Any:
    """Takes a Triton template if one fits, since the other choices call the CPU's kernels here.

    The seed and the shapes decide among the template's configurations.
    """
    template = private("torch._inductor.select_algorithm", "TritonTemplateCaller")
    if len(choices) > 1:
        templates = [each for each in choices if isinstance(each, template)]
        layout = templates[0].layout if templates else None
        random.Random(f"{torch.initial_seed()} {name} {layout}").shuffle(templates)
        chosen = next(filter(_fits, templates), None)
        if chosen:
            claims.count_choice_of_template()
        others = [each for each in choices if not isinstance(each, template)]
        original.replace(2, [chosen or (others or templates)[0]])
    return original()


def _fits(template: Any) -> bool:
    request = template.bmreq
    load = private("torch._inductor.codecache.PyCodeCache", "load_by_key_path")
    module = invoke(load, (request.module_cache_key, request.module_path))
    try:
        _candidates(getattr(module, request.kernel_name))
    except _DOES_NOT_FIT:
        return False
    return True
