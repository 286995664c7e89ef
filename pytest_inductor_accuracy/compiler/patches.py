"""The table of all that this package patches in torch, and the self-test that reads it.

torch has no supported way to reach these places. A custom backend misses a model's own calls of
torch.compile, and Inductor's custom passes see a graph but not the kernels that are made from it.
"""

from typing import Any

from .patching import Loss, Need, Patchable

_SAME_DRAWS = Loss(Need.EVERY_CELL, "equal random numbers in all runs")
_EAGER_RUNS = Loss(Need.EVERY_CELL, "the eager run of a model that compiles itself")
_COUNTS = Loss(Need.EVERY_CELL, "the account of what was compiled")
_OWN_CACHES = Loss(Need.EVERY_CELL, "the certainty that the compiler really ran")
_WHOLE_FILES = Loss(Need.EVERY_CELL, "a cache that survives a killed compiler")
_KERNELS = Loss(Need.KERNEL_CHECK, "the kernel check")
_OVERRIDES = Loss(Need.ONE_FEATURE, "--backend, and the kernel check under other wrappers")
_VARIANT = Loss(Need.ONE_FEATURE, "the cells of this variant")
_CODE = Loss(Need.ONE_FEATURE, "the saved code of a failing cell")
_WATCHING = Loss(Need.ONE_FEATURE, "the watching of a job")
_FOOTPRINTS = Loss(Need.ONE_FEATURE, "--footprints")
_SPEED = Loss(Need.ONE_FEATURE, "only time")


_DYNAMO = "torch._dynamo"
_INDUCTOR = "torch._inductor"
_TRACER = f"{_DYNAMO}.symbolic_convert.InstructionTranslatorBase"
_OUTPUT_GRAPH = f"{_DYNAMO}.output_graph.OutputGraph"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache"
_CACHES = f"{_INDUCTOR}.codecache"
_BUILDER = f"{_INDUCTOR}.cpp_builder.CppBuilder"
_PATTERN = f"{_INDUCTOR}.pattern_matcher.LoweringPatternEntry"
_LOWERING = f"{_INDUCTOR}.graph.GraphLowering"
_SCHEDULER = f"{_INDUCTOR}.scheduler.Scheduler"
_NODE = f"{_INDUCTOR}.scheduler.BaseSchedulerNode"
_WRAPPER = f"{_INDUCTOR}.codegen.wrapper.PythonWrapperCodegen"
_COMPILED = f"{_INDUCTOR}.output_code.CompiledFxGraph"
_TREES = f"{_INDUCTOR}.cudagraph_trees.CUDAGraphTreeManager"
_ASYNC = f"{_INDUCTOR}.async_compile.AsyncCompile"


class Patch(Patchable):
    """A row has the target with the parameters that we expect, what we lose, and the purpose."""

    SEED = "torch.seed()", _SAME_DRAWS, "give each run the same new seeds"
    RANDOM_SEED = "torch.random.seed()", _SAME_DRAWS, "give each run the same new seeds"
    SEED_RULE = (
        f"{_DYNAMO}.trace_rules.torch_non_c_binding_in_graph_functions",
        _SAME_DRAWS,
        "keep our seed() out of graphs",
    )
    STANCE = (
        f"{_DYNAMO}.eval_frame._callback_from_stance(callback)",
        _EAGER_RUNS,
        "see compiled calls",
    )
    COMPILE_GRAPH = f"{_OUTPUT_GRAPH}.call_user_compiler(self, gm)", _COUNTS, "see each graph"
    GRAPH_BREAK = (
        f"{_TRACER}.log_graph_break(self, code_options, reason, exc)",
        _COUNTS,
        "learn the source line of each graph break",
    )
    NAMED_BACKEND = "torch._TorchCompileWrapper.__call__(self)", _COUNTS, "see a model's backend"
    TIMINGS_FILE = f"{_CACHES}.CacheBase.get_local_cache_path()", _OWN_CACHES, "autotune afresh"
    GRAPH_CACHE = f"{_CACHES}.FxGraphCache._get_tmp_dir()", _OWN_CACHES, "compile afresh"
    AUTOGRAD_CACHE = f"{_AUTOGRAD_CACHE}._get_tmp_dir()", _OWN_CACHES, "trace autograd afresh"
    BUILD = f"{_BUILDER}.build(self)", _WHOLE_FILES, "build into a temporary file"

    APPLY_PATTERN = f"{_PATTERN}.apply(self, match)", _KERNELS, "keep the nodes that are fused"
    LOWER_GRAPH = f"{_LOWERING}.run(self)", _KERNELS, "start the record of a graph"
    LOWER_NODE = f"{_LOWERING}.run_node(self, n)", _KERNELS, "note what each node becomes"
    GENERATE_CODE = f"{_LOWERING}.codegen(self)", _KERNELS, "read the finished wrapper"
    SCHEDULE_NODE = f"{_NODE}.mark_run(self)", _KERNELS, "learn the nodes of each kernel"
    CALL_EXTERNAL = (
        f"{_SCHEDULER}.codegen_extern_call(self, scheduler_node)",
        _KERNELS,
        "mark the start of an external kernel's call",
    )
    FREE_BUFFERS = f"{_SCHEDULER}.free_buffers()", _KERNELS, "mark the end of an external call"
    CALL_GENERATED = (
        f"{_WRAPPER}.generate_kernel_call(self, kernel_name, call_args)",
        _KERNELS,
        "mark the call of a generated kernel",
    )
    CREATE_GRAPH = (
        f"{_COMPILED}.__init__(self, current_callable, graph)",
        _KERNELS,
        "store a plan with its graph",
    )
    RESTORE_GRAPH = f"{_COMPILED}.after_deserialization(self)", _KERNELS, "watch a cached graph"

    CALL_GRAPH = f"{_COMPILED}.__call__(self, inputs)", _WATCHING, "choose the calls to check"
    DEFINE_PARTITION = (
        f"{_WRAPPER}.define_subgraph_launcher_fn(self, name, subgraph_code)",
        _WATCHING,
        "read the parts of a wrapper that become CUDA graphs",
    )
    REMOTE_GRAPHS = f"{_CACHES}.FxGraphCache.get_remote_cache()", _WATCHING, "compile afresh"
    REMOTE_AUTOGRAD = f"{_AUTOGRAD_CACHE}.get_remote_cache()", _WATCHING, "trace autograd afresh"

    INDUCTOR_BACKEND = (
        "torch._TorchCompileInductorWrapper.__call__(self, model_, inputs_)",
        _OVERRIDES,
        "override the backend and the options that a model chooses",
    )
    GRAPH_NUMBERS = "torch._functorch.aot_autograd.AOT_COUNTER", _SPEED, "reuse a wrapper's file"
    FREEZE = f"{_INDUCTOR}.freezing.freeze()", _VARIANT, "count the frozen constants"
    REPLAY = f"{_TREES}.execute_node()", _VARIANT, "count the replays of CUDA graphs"
    GUARD_TEXT = "torch.fx.experimental.validator.z3str(e)", _VARIANT, "shorten the text of guards"
    SAVE_CODE = f"{_LOWERING}.save_output_code()", _CODE, "save each graph's code"
    BUILD_PACKAGE = (
        f"{_CACHES}.AotCodeCompiler.compile(graph, wrapper_code, kernel_code)",
        _VARIANT,
        "save the code of an AOTInductor package",
    )
    READ_BYTECODE = (
        f"{_DYNAMO}.bytecode_transformation._cached_cleaned_instructions(code)",
        _FOOTPRINTS,
        "see which of torch's own functions are traced",
    )
    FIND_HEADER = (
        f"{_CACHES}._precompile_header(header, hashable_cmd_line)",
        _SPEED,
        "look up each precompiled header once in a run",
    )
    BUILD_KERNEL = f"{_ASYNC}.cpp_pybinding(self, argtypes, source_code)", _SPEED, "delay a build"
    AWAIT_KERNELS = f"{_ASYNC}.wait(self, scope)", _SPEED, "build a graph's kernels together"
    BUILD_WRAPPER = f"{_CACHES}.CppWrapperCodeCache.load_async()", _SPEED, "build a wrapper at -O1"
    CALL_PACKAGE = (
        "torch.export.pt2_archive._package.AOTICompiledModel.__call__(self)",
        Loss(Need.ONE_FEATURE, "the check of an AOTInductor package that was built beforehand"),
        "see that a package runs",
    )


def self_test(checks_kernels: bool) -> list[tuple[Any, ...]]:
    """Raises Misfit if a needed target is gone. Returns where each was defined.

    Only a run shows that torch still calls them as we expect. See `kernels/planted_faults.py`.
    """
    needs = [Need.EVERY_CELL, *[Need.KERNEL_CHECK] * checks_kernels]
    return [patch.identity() for patch in Patch if patch.loss.need in needs]
