import sys
import textwrap

import pytest
import timm
import torch
import transformers

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.catalog.estimates import SIZES_FILE
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.suites import MODEL_SUITES
from pytest_inductor_accuracy.suites import huggingface
from pytest_inductor_accuracy.suites.loaders import load
from pytest_inductor_accuracy.suites.preparation.images import varied_images
from pytest_inductor_accuracy.suites.preparation.pruning import prune_repeats
from pytest_inductor_accuracy.suites.preparation.weights import give_signal
from pytest_inductor_accuracy.tensors.calls import invoke


def job(suite, model, folder=None, **config):
    return Job(Cell(suite, model, Configuration(backend="eager", **config)), checkout=folder)


def build(suite, model, **config):
    torch.manual_seed(0)
    return load(job(suite, model, **config)).workload


def test_every_listed_name_is_known_to_its_library_and_has_a_size():
    sized = SIZES_FILE.read_text()
    gone = []
    for suite in MODEL_SUITES:
        for model in catalog.model_names(suite):
            recipe = catalog.recipe(suite, model)
            if recipe.library == "transformers" and recipe.architecture not in transformers.__all__:
                gone.append(model)
            elif recipe.library:
                assert recipe.library != "timm" or timm.is_model(recipe.architecture)
                assert f"\n{suite},{model}," in sized
    assert gone == ["Speech2Text2ForCausalLM"]


@pytest.mark.parametrize(
    ("suite", "model", "millions"),
    [
        ("huggingface", "BertForMaskedLM", 110),
        ("huggingface", "DistillGPT2", 82),
        ("huggingface", "Qwen/Qwen3-0.6B", 596),
        ("huggingface", "meta-llama/Llama-3.2-1B", 1236),
        ("huggingface", "google/gemma-3-4b-it", 4300),
        ("huggingface", "mistralai/Mistral-7B-Instruct-v0.3", 7248),
        ("huggingface", "openai/gpt-oss-20b", 20915),
        ("torchbench", "hf_Bart", 139),
    ],
)
def test_full_size_is_the_published_size(suite, model, millions):
    with torch.device("meta"):
        weights = build(suite, model, protocol="upstream").model.parameters()
    assert round(sum(weight.numel() for weight in weights) / 1e6) == millions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "model", "mode"),
    [
        ("huggingface", "ElectraForQuestionAnswering", "training"),
        ("huggingface", "T5Small", "inference"),
        ("huggingface", "openai/whisper-tiny", "inference"),
        ("huggingface", "MobileNetV2ForImageClassification", "inference"),
        ("timm", "deit_tiny_patch16_224.fb_in1k", "inference"),
        ("torchbench", "resnet18", "training"),
    ],
)
def test_a_dynamic_cell_is_symbolic_and_sharp(suite, model, mode):
    result = check_cell(job(suite, model, mode=mode, shape="dynamic", scale="small"))
    assert (result.status, result.reference, result.symbolic) == (Status.PASS, "fp64", True)
    assert result.resolution < 1e-3


@pytest.mark.parametrize(
    ("suite", "model", "layer"),
    [
        ("timm", "resnet10t", "layer2.0.conv1"),  # Its last gains start at zero.
        ("timm", "convnext_atto", "stages.2.blocks.0.mlp.fc1"),  # Layer scales of 1e-6.
        ("timm", "tf_efficientnet_b0", "blocks.1.0.conv_dw"),  # Statistics that fit no data.
        ("timm", "beit_base_patch16_224", "blocks.0.mlp.fc2"),  # A head scaled by 1e-3.
        ("timm", "gmlp_ti16_224", "blocks.0.mlp_channels.gate.norm"),  # Gates of 1e-6.
        ("huggingface", "ElectraForCausalLM", "electra.encoder.layer.11.attention.self.key"),
    ],
)
@torch.no_grad()
def test_a_fault_in_a_hidden_layer_reaches_the_output(suite, model, layer):
    workload = build(suite, model, batch_size=1, scale="small" if "beit" in model else "full")
    module = workload.model.eval()
    right = invoke(module, workload.inputs)
    module.get_submodule(layer).register_forward_hook(lambda module, args, output: output * 1.01)
    wrong = invoke(module, workload.inputs)
    right, wrong = (getattr(output, "logits", output) for output in (right, wrong))
    assert (wrong - right).norm() / right.norm() > 1e-4


@torch.no_grad()
def test_a_block_that_is_applied_many_times_does_not_drown_in_rounding():
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    recipe = catalog.Recipe(architecture="AlbertForQuestionAnswering", config=shape)
    torch.manual_seed(0)
    workload = huggingface.build(recipe, Configuration())
    precise = invoke(workload.model.eval(), workload.inputs).start_logits
    with torch.autocast("cpu", torch.bfloat16):
        rounded = invoke(workload.model, workload.inputs).start_logits
    assert (rounded - precise).norm() / precise.norm() < 0.05


@torch.no_grad()
def test_a_deep_model_that_normalises_after_its_activations_does_not_drown_in_rounding():
    torch.manual_seed(0)
    model = timm.models.ConvMixer(96, 32, 7, 7, act_layer=torch.nn.ReLU).eval()
    give_signal(model, (varied_images(4, (3, 112, 112)),))
    images = varied_images(2, (3, 112, 112))
    rounded, precise = model(images), model.double()(images.double())
    assert (rounded - precise).norm() / precise.norm() < 1e-5


@pytest.mark.slow
@torch.no_grad()
def test_padding_leaves_each_chunk_of_local_attention_a_real_token():
    workload = build("torchbench", "hf_Reformer", shape="dynamic", scale="small")
    model, last_row = workload.model.eval(), {k: v[-1:] for k, v in workload.inputs.items()}
    del model.reformer.encoder.layers[1:]  # The hashing layer draws other numbers in fp64.
    rounded, precise = model(**last_row).logits, model.double()(**last_row).logits
    assert not last_row["attention_mask"].all()
    assert (rounded - precise).norm() / precise.norm() < 1e-5


def test_small_keeps_one_block_of_each_kind():
    swin = build("timm", "swin_tiny_patch4_window7_224", scale="small", protocol="upstream").model
    assert [block.shift_size for block in swin.layers[2].blocks] == [(0, 0), (3, 3)]
    gemma = build("huggingface", "google/gemma-3-4b-it", scale="small", protocol="upstream").model
    assert gemma.config.text_config.layer_types == ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        ({}, [(1, 64), (1, 64)]),
        ({"shape": "dynamic"}, [(2, 32), (3, 21)]),
        ({"shape": "dynamic", "batch_size": 16}, [(16, 64), (9, 43)]),
        ({"shape": "dynamic", "protocol": "upstream"}, [(1, 64)]),
    ],
)
def test_the_sizes_of_the_calls(config, shapes):
    workload = build("huggingface", "ElectraForCausalLM", scale="small", **config)
    assert [call["input_ids"].shape for call in (workload.inputs, *workload.more_inputs)] == shapes


def test_pretrained_weights_from_a_folder_are_used_as_they_are(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    bert.save_pretrained(tmp_path / "bert")
    resnet = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(resnet, tmp_path / "resnet", safe_serialization=True)
    for suite, name, saved in (("huggingface", "bert", bert), ("timm", "resnet", resnet)):
        loaded = build(suite, str(tmp_path / name), pretrained=True).model
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.fixture
def torchbench(tmp_path, monkeypatch):
    """A folder with TorchBench's interface. Returns a function that adds a model to it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for package in ("", "models", "canary_models"):
        (tmp_path / "torchbenchmark" / package).mkdir()
        (tmp_path / "torchbenchmark" / package / "__init__.py").touch()

    def check_model(name, setup, **config):
        source = f"""
            import torch, torchvision
            class Model:
                def __init__(self, test, device, batch_size, extra_args):
                    self.inputs = (torch.randn(batch_size, 3, 64, 64),)
                    {setup}
                def get_module(self):
                    return self.model, self.inputs
        """
        (tmp_path / f"torchbenchmark/models/{name}.py").write_text(textwrap.dedent(source))
        return check_cell(job("torchbench", name, str(tmp_path), **config))

    yield check_model
    for module in [name for name in sys.modules if name.startswith("torchbenchmark")]:
        del sys.modules[module]


def test_real_torchbench_serves_first_and_downloads_no_weights(torchbench):
    setup = "self.model = torchvision.models.squeezenet1_1(weights='DEFAULT')"
    result = torchbench("squeezenet1_1", setup)
    assert (result.status, result.source, result.batch_size) == (Status.PASS, "torchbenchmark", 4)


def test_a_small_config_still_fits_torchbenchs_own_inputs(torchbench):
    setup = (
        "import transformers; config = transformers.AutoConfig.from_pretrained('any'); "
        "raise ValueError((config.encoder_layers, config.max_source_positions))"
    )
    assert "(2, 1500)" in torchbench("hf_distil_whisper", setup, scale="small").reason


@pytest.mark.parametrize(
    ("setup", "status", "named"),
    [
        ("import dalle2_pytorch", Status.INFRA_ERROR, "dalle2_pytorch"),
        ("open('.data/coco.zip')", Status.INFRA_ERROR, "coco.zip"),
        ("raise NotImplementedError('CUDA only')", Status.SKIPPED, "CUDA only"),
        ("raise ValueError('bad shape')", Status.MODEL_FAIL_TO_LOAD, "bad shape"),
    ],
)
def test_torchbench_says_what_is_missing(torchbench, setup, status, named):
    result = torchbench("moco", setup)
    assert result.status is status
    assert named in result.reason


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_an_encoder_decoder_keeps_no_cache_between_runs(protocol):
    result = check_cell(job("huggingface", "T5Small", scale="small", protocol=protocol))
    assert result.status is Status.PASS


@pytest.mark.parametrize(
    ("config", "drops"),
    [
        ({}, torch.__version__ >= "2.14"),
        ({"device": "cuda"}, False),
        ({"protocol": "upstream"}, False),
    ],
)
@torch.no_grad()
def test_a_language_model_drops_elements_in_strict_training_on_the_cpu(config, drops):
    shape = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 32, "num_attention_heads": 2}
    recipe = catalog.Recipe(architecture="OPTForCausalLM", config=shape | {"layerdrop": 0.5})
    workload = huggingface.build(recipe, Configuration(mode="training", scale="small", **config))
    model = workload.model.train()
    assert (model.config.dropout, model.config.layerdrop) == (0.1 if drops else 1e-30, 0)
    if "protocol" not in config:  # The upstream protocol lowers the rates too late for the layers.
        first, second = (invoke(model, workload.inputs).logits for _ in range(2))
        assert first.equal(second) != drops


def test_numbered_layers_are_repeats_too():
    config = transformers.BertConfig(hidden_size=24, intermediate_size=8, num_hidden_layers=4)
    model = transformers.BertModel(config)
    prune_repeats(model, (torch.ones(1, 5, dtype=torch.long),))
    assert len(model.encoder.layer) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "model"),
    [
        ("huggingface", "LayoutLMForSequenceClassification"),
        ("huggingface", "GPT2ForSequenceClassification"),
        ("torchbench", "hf_Whisper"),
    ],
)
@torch.no_grad()
def test_one_row_of_a_classifier_measures_noise_steadily(suite, model):
    workload = build(suite, model, scale="small", batch_size=16)
    precise = invoke(workload.model.eval(), workload.inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        rounded = invoke(workload.model, workload.inputs).logits
    noise = (rounded - precise).norm(dim=1) / precise.norm(dim=1)
    assert noise.max() < 2.5 * noise.min()
    assert build(suite, model, scale="small", protocol="upstream").model.config.num_labels == 2
