"""The table of what is patched in torch so that Inductor compiles for a GPU that is not there."""

from .patching import Loss, Need, Patchable

_EMULATION = Loss(Need.ONE_FEATURE, "the emulation of CUDA")

_CARD = "torch._dynamo.device_interface.CudaInterface"
_FAKES = "torch._subclasses.fake_tensor"
_LOWERING = "torch._inductor.graph.GraphLowering"
_GUARDS = "torch._C._dynamo.guards"
_RUNTIME = "torch._inductor.runtime"
_TUNER = f"{_RUNTIME}.triton_heuristics.CachingAutotuner"


def _row(target: str, purpose: str) -> tuple[str, Loss, str]:
    return target, _EMULATION, purpose


class CardPatch(Patchable):
    """A row has the target with the parameters that we expect, and the purpose."""

    COMPILE = _row(
        "torch._inductor.compile_fx._compile_fx_main(model_)", "move each graph to the GPU"
    )
    COMPILE_BACKWARD = _row(
        "torch._inductor.compile_fx.compile_fx_backward(gm)", "move each graph to the GPU"
    )
    FAKE_LABEL = _row(f"{_FAKES}.FakeTensor.__setattr__", "put fake tensors on the GPU")
    FAKE_KEYS = _row("torch.Tensor._make_subclass", "hide the GPU from C++")
    FAKE_DISPATCH = _row(f"{_FAKES}.FakeTensor.__torch_dispatch__()", "hide the GPU from C++")
    FAKE_ANSWERS = _row(f"{_FAKES}._DISPATCH_META_HANDLERS", "hide the GPU from C++")
    FAKE_CACHE = _row(f"{_FAKES}.FakeTensorMode.cache", "hide the GPU from Dynamo")
    NODE_ARGUMENT = _row(
        "torch.fx.experimental.proxy_tensor.PythonKeyTracer.create_arg(self, a)",
        "name the GPU in a graph's calls of factories",
    )
    ARE_ON_CPU = _row(
        "torch._inductor.fx_passes.pre_grad.is_cpu_device()", "choose CUDA's first passes"
    )
    GET_CONSTANT = _row("torch._inductor.graph.getattr_recursive()", "put constants on the GPU")
    KEEP_CONSTANT = _row(
        f"{_LOWERING}.allocate_non_dup_const_name(self, name, data)", "store plain constants"
    )
    MOVE_CONSTANT = _row(f"{_LOWERING}.constant_name(self, name)", "leave constants where they are")
    CHOOSE_TEMPLATE = _row(
        "torch._inductor.select_algorithm.AlgorithmSelectorCache.__call__(self, name, choices)",
        "choose a template without timing it",
    )
    COMPILE_KERNEL = _row(f"{_TUNER}.precompile(self)", "compile a kernel without loading it")
    LAUNCH_KERNEL = _row(f"{_TUNER}.run(self)", "run a kernel on the CPU")
    SET_DRIVER = _row(f"{_RUNTIME}.triton_helpers.set_driver_to_gpu", "keep our Triton driver")
    TUNE_OWN_KERNEL = _row("triton.runtime.autotuner.Autotuner.run", "keep false timings apart")
    FLEX_DEVICE = _row(
        "torch.nn.attention.flex_attention._validate_device", "allow flex attention's gradients"
    )

    START = _row("torch.cuda._lazy_init", "keep torch from looking for a driver")
    PROPERTIES = _row("torch.cuda.get_device_properties", "describe an H100")
    DYNAMOS_PROPERTIES = _row(f"{_CARD}.get_device_properties", "describe an H100")
    WORKERS_PROPERTIES = _row(f"{_CARD}.Worker.get_device_properties", "describe an H100")
    IS_AVAILABLE = _row(f"{_CARD}.is_available", "say that Triton can be used")
    DYNAMOS_BFLOAT16 = _row(f"{_CARD}.is_bf16_supported", "allow bfloat16")
    BFLOAT16 = _row("torch.cuda.is_bf16_supported", "allow bfloat16")
    CONVOLUTION = _row("torch._C._select_conv_backend", "expect cuDNN's layouts")

    CURRENT_DEVICE = _row("torch.cuda.current_device", "name the GPU")
    SET_DEVICE = _row("torch.cuda.set_device", "let a wrapper choose the GPU")
    DEVICE_GUARD = _row("torch.cuda._DeviceGuard", "let a wrapper choose the GPU")
    STREAM = _row("torch._C._cuda_getCurrentRawStream", "give a wrapper its stream")
    GET_RANDOM_STATE = _row("torch.cuda.get_rng_state", "save the CPU's generator instead")
    SET_RANDOM_STATE = _row("torch.cuda.set_rng_state", "restore the CPU's generator instead")
    GENERATORS = _row("torch.cuda.default_generators", "say that there are none")
    ALLOCATE = _row(f"{_GUARDS}._empty_strided_cuda", "give a wrapper the host's memory")
    ASSERT_LAYOUT = _row(f"{_GUARDS}.assert_size_stride", "lay results out as CUDA's kernels do")
    DEVICE_HINT = _row(
        "torch._meta_registrations.device_hint(tensor)", "expect the CPU's embedding_bag"
    )
    # Older releases assert only the layout.
    ASSERT_DTYPE = _row(
        f"{_RUNTIME}.runtime_utils.assert_tensor_metadata", "tell our errors from the compiler's"
    )
