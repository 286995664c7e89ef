"""Finds the stage of the compiler that is at fault."""

import re
from collections.abc import Callable

from ..check.narrowing.reruns import try_compiled
from ..check.strict import StrictCheck
from ..compiler import internals
from ..core.result import Result, Status

_STAGES = {
    "eager": "Dynamo",
    "aot_eager": "AOTAutograd",
    "aot_eager_decomp_partition": "AOTAutograd's decompositions or partitioner",
    "aot_eager_decomp_partition_crossref": "fake tensors",
    "inductor": "Inductor",
}
_SUBSYSTEMS = {
    "decomposition": "a decomposition",
    "pre_grad_passes": "a pre-grad pass",
    "joint_graph_passes": "a joint-graph pass",
    "post_grad_passes": "a post-grad pass",
    "lowerings": "a lowering",
    "aot_eager_decomp_partition_cse": "gone without common subexpression elimination",
    "inductor_emulate_precision_casts": "gone with emulate_precision_casts=True",
    "inductor_layout_optimization": "gone with layout_optimization=False",
    "inductor_comprehensive_padding": "gone with comprehensive_padding=False",
}
_WRAPPERS = {"cpp": "Inductor's C++ wrapper", "aoti": "AOTInductor"}
_EXPORT = "torch.export"
_LONGEST_STAGE = 300
_OVERLOAD = re.compile(r"<OpOverload\(op='(.*?)', overload='(.*?)'\)>")

Note = Callable[[str], None]


def find_stage(check: StrictCheck, failure: Result, suspect: Note, found: Note) -> None:
    """Rerun the check with more and more of the compiler, until the failure appears.

    `suspect` is called before each stage is tried, so that a crash can be blamed on that stage.
    `found` is called with each answer, and a later answer replaces an earlier one.
    """
    config = check.subject.config
    if not config.uses_inductor:
        named = _STAGES.get(config.backend, f"the backend {config.backend}")
        behind_dynamo = [("eager", _STAGES["eager"]), (config.backend, named)]
        for backend, name in [(config.backend, _EXPORT)] if config.export else behind_dynamo:
            suspect(name)
            if try_compiled(check, backend=backend).repeats(failure):
                found(name)
                return
        return

    def is_good(backend: str) -> bool:
        name = _STAGES.get(backend, backend)
        suspect(name)
        # The bisector changes only later calls of torch.compile, not a model's compiled parts.
        trial = try_compiled(check, wrapper="default", backend=backend)
        if trial.repeats(failure):
            found(name)
            return False
        # A stage before Inductor counts as good if it fails in another way. Within Inductor only a
        # pass is good, because a setting that merely changes the error has not fixed it.
        return trial.result.status is Status.PASS or backend != "inductor"

    culprit = internals.bisect_compiler(is_good)
    if culprit is not None:
        backend, subsystem, detail = culprit
        detail = _OVERLOAD.sub(r"\1.\2", detail or "")
        parts = [_STAGES.get(backend, backend), _SUBSYSTEMS.get(subsystem or "", subsystem)]
        found(
            ": ".join(filter(None, [*parts, detail if detail != subsystem else None]))[
                :_LONGEST_STAGE
            ]
        )
    elif config.wrapper in _WRAPPERS:
        suspect(_WRAPPERS[config.wrapper])
        if try_compiled(check).repeats(failure):
            found(_WRAPPERS[config.wrapper])
