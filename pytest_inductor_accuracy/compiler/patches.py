"""The table of all that this package patches in torch, and the self-test that reads it.

torch has no supported way to reach these places. A custom backend misses a model's own calls of
torch.compile, and Inductor's custom passes see a graph but not the kernels that are made from it.
"""

from typing import Any

from pytest_inductor_accuracy.compiler.patching import Loss, Need, Patchable, PatchPoint

_SAME_DRAWS = Loss(Need.EVERY_CELL, "equal random numbers in all runs")
_EAGER_RUNS = Loss(Need.EVERY_CELL, "the eager run of a model that compiles itself")
_COUNTS = Loss(Need.EVERY_CELL, "the account of what was compiled")
_OWN_CACHES = Loss(Need.EVERY_CELL, "the certainty that the compiler really ran")
_WHOLE_FILES = Loss(Need.EVERY_CELL, "a cache that survives a killed compiler")
_KERNELS = Loss(Need.KERNEL_CHECK, "the kernel check")
_OVERRIDES = Loss(Need.ONE_FEATURE, "--backend, and the kernel check under other wrappers")
_VARIANT = Loss(Need.ONE_FEATURE, "the cells of this variant")
_CODE = Loss(Need.ONE_FEATURE, "the saved code of a failing cell")
_SPEED = Loss(Need.ONE_FEATURE, "only time")

_INDUCTOR = "torch:_TorchCompileInductorWrapper"
_OUTPUT_GRAPH = "torch._dynamo.output_graph:OutputGraph"
_TRACER = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache"
_CODE_CACHE = "torch._inductor.codecache"
_AOT_COMPILER = f"{_CODE_CACHE}:AotCodeCompiler"
_BUILDER = "torch._inductor.cpp_builder:CppBuilder"
_PATTERN = "torch._inductor.pattern_matcher:LoweringPatternEntry"
_LOWERING = "torch._inductor.graph:GraphLowering"
_SCHEDULER = "torch._inductor.scheduler:Scheduler"
_NODE = "torch._inductor.scheduler:BaseSchedulerNode"
_WRAPPER = "torch._inductor.codegen.wrapper:PythonWrapperCodegen"
_COMPILED = "torch._inductor.output_code:CompiledFxGraph"
_TREES = "torch._inductor.cudagraph_trees:CUDAGraphTreeManager"
_ASYNC = "torch._inductor.async_compile:AsyncCompile"


class Patch(Patchable):
    """Each row: the owner, its attribute, the parameters that we expect, the loss, the purpose."""

    SEED = PatchPoint("torch", "seed", "", _SAME_DRAWS, "give each run the same new seeds")
    RANDOM_SEED = PatchPoint(
        "torch.random", "seed", "", _SAME_DRAWS, "give each run the same new seeds"
    )
    SEED_RULE = PatchPoint(
        "torch._dynamo.trace_rules",
        "torch_non_c_binding_in_graph_functions",
        "",
        _SAME_DRAWS,
        "keep seed() out of graphs",
    )
    STANCE = PatchPoint(
        "torch._dynamo.eval_frame",
        "_callback_from_stance",
        "callback",
        _EAGER_RUNS,
        "see compiled calls",
    )
    COMPILE_GRAPH = PatchPoint(
        _OUTPUT_GRAPH, "call_user_compiler", "self gm", _COUNTS, "see each captured graph"
    )
    GRAPH_BREAK = PatchPoint(
        _TRACER, "log_graph_break", "self code_options reason exc", _COUNTS, "place each break"
    )
    NAMED_BACKEND = PatchPoint(
        "torch:_TorchCompileWrapper", "__call__", "self", _COUNTS, "see the model's own backend"
    )
    TIMINGS_FILE = PatchPoint(
        f"{_CODE_CACHE}:CacheBase", "get_local_cache_path", "", _OWN_CACHES, "autotune afresh"
    )
    GRAPH_CACHE = PatchPoint(
        f"{_CODE_CACHE}:FxGraphCache", "_get_tmp_dir", "", _OWN_CACHES, "compile afresh"
    )
    AUTOGRAD_CACHE = PatchPoint(
        _AUTOGRAD_CACHE, "_get_tmp_dir", "", _OWN_CACHES, "trace autograd afresh"
    )
    BUILD = PatchPoint(_BUILDER, "build", "self", _WHOLE_FILES, "build into a temporary file")

    APPLY_PATTERN = PatchPoint(
        _PATTERN, "apply", "self match", _KERNELS, "keep the nodes that are fused"
    )
    LOWER_GRAPH = PatchPoint(_LOWERING, "run", "self", _KERNELS, "start the record of a graph")
    LOWER_NODE = PatchPoint(
        _LOWERING, "run_node", "self n", _KERNELS, "note what each node becomes"
    )
    GENERATE_CODE = PatchPoint(_LOWERING, "codegen", "self", _KERNELS, "read the finished wrapper")
    SCHEDULE_NODE = PatchPoint(
        _NODE, "mark_run", "self", _KERNELS, "learn the nodes of each kernel"
    )
    CALL_EXTERNAL = PatchPoint(
        _SCHEDULER, "codegen_extern_call", "self scheduler_node", _KERNELS, "mark an external call"
    )
    FREE_BUFFERS = PatchPoint(
        _SCHEDULER, "free_buffers", "", _KERNELS, "mark an external call's end"
    )
    CALL_GENERATED = PatchPoint(
        _WRAPPER, "generate_kernel_call", "self kernel_name call_args", _KERNELS, "mark a call"
    )
    CREATE_GRAPH = PatchPoint(
        _COMPILED,
        "__init__",
        "self current_callable graph",
        _KERNELS,
        "store a plan with its graph",
    )
    RESTORE_GRAPH = PatchPoint(
        _COMPILED, "after_deserialization", "self", _KERNELS, "watch a graph from the cache"
    )

    INDUCTOR_BACKEND = PatchPoint(
        _INDUCTOR, "__call__", "self model_ inputs_", _OVERRIDES, "override the model's choices"
    )
    GRAPH_NUMBERS = PatchPoint(
        "torch._functorch.aot_autograd", "AOT_COUNTER", "", _SPEED, "reuse a wrapper's file"
    )
    FREEZE = PatchPoint("torch._inductor.freezing", "freeze", "", _VARIANT, "count the constants")
    REPLAY = PatchPoint(_TREES, "execute_node", "", _VARIANT, "count the replays of CUDA graphs")
    GUARD_TEXT = PatchPoint(
        "torch.fx.experimental.validator", "z3str", "e", _VARIANT, "shorten the text of guards"
    )
    SAVE_CODE = PatchPoint(_LOWERING, "save_output_code", "", _CODE, "save each graph's code")
    BUILD_PACKAGE = PatchPoint(
        _AOT_COMPILER,
        "compile",
        "graph wrapper_code kernel_code",
        _VARIANT,
        "save a package's code",
    )
    FIND_HEADER = PatchPoint(
        _CODE_CACHE,
        "_precompile_header",
        "header hashable_cmd_line",
        _SPEED,
        "look up a header once",
    )
    BUILD_KERNEL = PatchPoint(
        _ASYNC, "cpp_pybinding", "self argtypes source_code", _SPEED, "hold a kernel's build back"
    )
    AWAIT_KERNELS = PatchPoint(_ASYNC, "wait", "self scope", _SPEED, "build kernels together")
    BUILD_WRAPPER = PatchPoint(
        f"{_CODE_CACHE}:CppWrapperCodeCache", "load_async", "", _SPEED, "build at -O1"
    )


def self_test(checks_kernels: bool) -> list[tuple[Any, ...]]:
    """Raises Misfit if a needed target is gone. Returns where each was defined.

    Only a run shows that torch still calls them as we expect. See `kernels/planted_faults.py`.
    """
    needs = [Need.EVERY_CELL, *[Need.KERNEL_CHECK] * checks_kernels]
    return [patch.identity() for patch in Patch if patch.value.loss.need in needs]
