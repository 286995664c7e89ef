"""A broken toolchain or download is the environment's fault, and a full card is OOM."""

import http.server
import importlib.util
import subprocess
import threading

import pytest
import transformers

from pytest_inductor_accuracy.check.blame import result_of_exception
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status


def status_of(error):
    return result_of_exception(error, Status.FAIL_TO_RUN).status


@pytest.mark.parametrize(
    "error",
    [
        OSError("CUDA_HOME environment variable is not set. Please set it to your CUDA root."),
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        subprocess.CalledProcessError(1, ["/usr/bin/gcc", "/tmp/x/cuda_utils.c", "-O3", "-lcuda"]),
        AssertionError("libcuda.so cannot found!\n"),
        RuntimeError("Intel GPU driver is not properly installed, please follow the instruction"),
        type("GPUTooOldForTriton", (RuntimeError,), {"__module__": "torch._inductor.exc"})(),
        RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
        RuntimeError('invalid hash value (expected "b8a52dc0", got "e3b0c442")'),
    ],
    ids=lambda error: str(error)[:20],
)
def test_a_broken_toolchain_can_never_be_recorded(error):
    assert status_of(error) is Status.INFRA_ERROR


@pytest.mark.parametrize(
    "message",
    [
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "CUDA driver error: out of memory",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 17.45 GB)",
        "NPU out of memory. Tried to allocate 2.00 GiB",
        "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_a_full_card_is_oom_whoever_notices(message):
    assert status_of(RuntimeError(message)) is Status.OOM


def test_a_kernel_that_wants_too_much_shared_memory_is_the_compilers_fault():
    error = RuntimeError("out of resource: shared memory, Required: 294912")
    assert status_of(error) is Status.FAIL_TO_RUN


def test_timm_without_torchvision_is_skipped_as_torchbench_is(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name == "torchvision" else find(name, *a),
    )
    for suite, model in (("timm", "dla102"), ("torchbench", "resnet18")):
        result = check_cell(Job(Cell(suite, model, Configuration())))
        assert (result.status, result.reason[:28]) == (
            Status.SKIPPED,
            "torchvision is not installed",
        )


@pytest.fixture
def hub():
    """A hub on this machine that serves a config, and answers all else with `hub.status`."""
    config = transformers.BertConfig(architectures=["BertModel"]).to_json_string().encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_config = self.path.endswith("/config.json")
            self.send_response(200 if is_config else server.status)
            self.send_header("Content-Length", str(len(config) * is_config))
            for name, value in {
                "ETag": '"1"',
                "X-Repo-Commit": "a" * 40,
                "Retry-After": "0",
            }.items():
                self.send_header(name, value)
            self.end_headers()
            return is_config

        def do_GET(self):
            self.wfile.write(config * self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [429, pytest.param(503, marks=pytest.mark.slow)])
def test_weights_that_the_hub_withholds_are_no_verdict(project, hub, status):
    hub.status = status
    cell = "huggingface::org/bert::inference-float32-static-default-cpu-pretrained-backend_eager"
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(project.folder / "hf"),
        "HF_HUB_CACHE": str(project.folder / "hf/hub"),
    }
    for offline in ("0", "1"):
        (record,) = project.run(cell, **variables, HF_HUB_OFFLINE=offline).records
        assert record["status"] == "infra_error", record["reason"]
    assert list(project.folder.glob("hf/**/config.json"))
