"""Says how much of a model was compiled, and what kept the rest in eager."""

import dataclasses
from collections.abc import Iterator, Mapping

from ..compiler import dynamo
from ..core.configuration import Configuration
from ..core.failure import Failure, FailureKind
from ..core.notes import Caution, CautionKind
from ..core.result import PREBUILT, Result, Status
from .ranks.agreement import on_every_rank
from .runs.compilation import Compiler
from .runs.eager import count_operators
from .runs.prebuilt import notes_on_package
from .subject import Subject

# With a smaller share of its operators in graphs, a model ran mostly in eager.
_LEAST_SHARE = 0.5
# With `--kv-cache`, the prefill and the first decoding step each need a graph of their own.
_FIRST_DECODING_YIELD = 2


def what_was_compiled(compiler: Compiler, subject: Subject) -> Result:
    """After the compiled run. It is a pass if that run is worth comparing."""
    config, breaks = subject.config, compiler.census.graph_breaks
    result = Result(Status.PASS, counters=compiler.counters(), graph_break_reasons=breaks)
    listed = dataclasses.replace(result, detail="\n".join(map(str, breaks)))
    if config.fullgraph and breaks:  # The model's own calls of torch.compile have allowed them.
        reason = f"fullgraph allows no graph break: {breaks[0].reason}"
        failure = Failure(FailureKind.GRAPH_BREAK, facts={"error": breaks[0].reason})
        return listed.failing(Status.FAIL_TO_RUN, failure, reason)
    if not (result.counters["unique_graphs"] or compiler.prebuilt.ran):
        reason = "torch.compile captured no graph, so the compiler was not tested"
        return listed.failing(Status.NOT_COMPILED, Failure(FailureKind.NO_GRAPH), reason)
    if compiler.prebuilt.ran:  # What is inside it cannot be counted.
        result.notes += notes_on_package(subject)
        result.counters[PREBUILT] = 1
        return result
    result.symbolic = compiler.symbolic() if config.shape == "dynamic" else None
    if result.symbolic is False:
        result.notes.append("no size stayed symbolic, so this cell ran static code")
    if config.cudagraphs and result.counters["cudagraph_skips"]:
        result.notes.append("Inductor ran some graphs without cudagraphs")
    result.notes += [
        Caution(CautionKind.UNPROVEN, text) for text in _unproven(config, result.counters)
    ]
    named = compiler.census.named_backends - {config.backend}
    if named and _compiles_itself(subject):
        result.notes.append(f"the model chose its own backend: {', '.join(sorted(named))}")
    function, graphs = dynamo.most_compiled_function()
    if graphs > dynamo.DEFAULT_RECOMPILE_LIMIT:
        text = (
            f"{function} was compiled {graphs} times. By default Dynamo gives up "
            f"after {dynamo.DEFAULT_RECOMPILE_LIMIT}, and runs it in eager; "
            "TORCH_LOGS=recompiles says why"
        )
        result.notes.append(Caution(CautionKind.RECOMPILED, text))
    late = [step for step in compiler.census.steps_that_compiled if step > _FIRST_DECODING_YIELD]
    if config.kv_cache and late:
        text = f"yield {late[0]} needed a new graph, after the first decoding step"
        result.notes.append(
            Caution(CautionKind.RECOMPILED, f"{text}; TORCH_LOGS=recompiles says why")
        )
    share = result.compiled_share = _compiled_share(compiler, subject, result)
    if share is not None and share < _LEAST_SHARE:
        why = "only parts of it were given to torch.compile, or a program bypasses its forward"
        if breaks:
            more = f" (and {len(breaks) - 1} more)" if len(breaks) > 1 else ""
            why = f"{breaks[0]}{more}"
        text = f"{share:.0%} of its operators ran compiled; {why}"
        result.notes.append(Caution(CautionKind.MOSTLY_EAGER, text))
    return result


def _unproven(config: Configuration, counters: Mapping[str, int]) -> Iterator[str]:
    if config.max_autotune and not counters["autotunings"]:
        needs_constants = not (config.compiles_for_accelerator or config.freezing)
        hint = "; on the CPU, linear layers are tuned only with --freezing" * needs_constants
        yield f"max-autotune tuned nothing{hint}"
    if config.freezing and not counters["frozen_constants"]:
        yield "freezing folded no weight into a constant"
    if config.emulate and not counters["triton_launches"]:
        yield "Inductor generated no Triton kernel to emulate"
    if config.cudagraphs and not counters["graph_replays"]:
        hint = "; the upstream protocol makes too few calls" * (config.protocol == "upstream")
        yield f"no CUDA graph was replayed{hint}"


def _compiles_itself(subject: Subject) -> bool:
    return subject.workload.compile is not None or subject.arrives_compiled


def _compiled_share(compiler: Compiler, subject: Subject, result: Result) -> float | None:
    """None if it is unknown. Counting costs an eager run, which a single whole graph is spared."""
    # A program may use submodules without calling the model.
    in_parts = _compiles_itself(subject) or subject.workload.program is not None
    is_whole = not (in_parts or result.graph_break_reasons or result.counters["fallbacks_to_eager"])
    if on_every_rank("one whole graph", is_whole):
        return 1.0
    in_eager = count_operators(subject) if subject.config.protocol == "strict" else 0
    if is_whole:
        return 1.0
    return min(1.0, compiler.census.operators_run / in_eager) if in_eager else None
