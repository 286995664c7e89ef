import json
import re

import pytest

from pytest_inductor_accuracy import catalog

BERT = "huggingface::BertForMaskedLM"


def test_each_model_gets_four_cells(project):
    ids = project.collect("--suite", "huggingface", "--dtype", "amp_bf16").ids
    assert ids == [
        f"huggingface::{model}::inference-amp_bf16-{shape}-{wrapper}-cpu"
        for model in catalog.model_names("huggingface")
        for shape in ("static", "dynamic")
        for wrapper in ("default", "cpp")
    ]


def test_the_whole_matrix_is_collected_quickly_and_without_torch(project):
    project.write(
        "conftest.py",
        """
        import sys, time
        def pytest_sessionstart():
            global started
            started = time.process_time()
        def pytest_collection_finish(session):
            heavy = {"torch", "timm", "transformers", "numpy"} & set(sys.modules)
            print(f"heavy={sorted(heavy)} seconds={time.process_time() - started}")
        """,
    )
    axes = ("suite", "mode", "dtype", "shape", "wrapper", "device")
    matrix = [f"--{axis}=all" for axis in axes]
    run = project.collect("-q", *matrix)
    assert f"torchbench: {106 * 150}" in run.output
    assert "heavy=[]" in run.output

    # Machines differ in speed, so the yardstick is pytest collecting as many empty tests.
    count = sum(map(int, re.findall(r"^\w+: (\d+)$", run.output, re.MULTILINE)))
    project.write(
        "test_plain.py",
        f"""
        import pytest
        @pytest.mark.parametrize("number", range({count}))
        def test_nothing(number): pass
        """,
    )

    def seconds(arguments, collected):
        output = project.collect("-q", *arguments).output
        assert collected in output
        return float(re.search(r"seconds=([\d.]+)", output)[1])

    # Other work on the machine slows a run even in CPU time, so each side's best run counts.
    rounds = [
        (seconds(matrix, "torchbench: "), seconds(["test_plain.py"], f"test_plain.py: {count}"))
        for _ in range(3)
    ]
    ours, pytests = map(min, zip(*rounds, strict=True))
    assert ours < 2 * pytests


def test_any_option_switches_the_suites_on_and_the_projects_tests_off(project):
    project.write("test_other.py", "def test_other(): pass")
    run = project.collect("-k", "DebertaV2 or other", "--device", "xpu")
    assert len(run.ids) == 8
    assert all("DebertaV2" in id and id.endswith("-xpu") for id in run.ids)
    assert "test_other" not in run.output


def test_paths_keep_the_suites_off_unless_one_is_named(project):
    file = project.models("@accuracy_model\ndef mine(): ...")
    assert len(project.collect(file, "--dtype=bf16").ids) == 4
    assert len(project.collect(file, "--suite=timm_models", "-k", "mine or dla102").ids) == 8


def test_a_pasted_id_wins_over_options_and_ini(project):
    project.write("pytest.ini", "[pytest]\ninductor_freezing = true")
    cell = "timm::deit_tiny_patch16_224.fb_in1k::training-amp_fp16-dynamic-cpp-cuda-batch3-small"
    assert project.collect(cell, "--dtype=float32").ids == [cell]


def test_the_start_of_an_id_selects_a_models_cells(project):
    assert project.collect(BERT, "--shape=static").ids == [
        f"{BERT}::inference-float32-static-{wrapper}-cpu" for wrapper in ("default", "cpp")
    ]


def test_an_editors_spelling_of_an_id(project):
    rest = "::dla102::inference-float32-static-default-cpu"
    assert project.collect(f"{catalog.list_path('timm')}{rest}").ids == [f"timm{rest}"]


def test_an_id_as_pytest_prints_it_from_a_subfolder(project):
    cell = "timm::dla102::inference-float32-static-default-cpu"
    assert project.collect(f"../{cell}").ids == [cell]


@pytest.mark.parametrize("options", [(), ("--seed=3", "--update-expected")])
def test_last_failed_finds_cells_that_the_defaults_would_not_make(project, options):
    file = project.models("@accuracy_model\ndef mine(): ...")
    config = "training-bfloat16-static-default-cpu"
    for failed in ([f"{BERT}::{config}"], [f"{file}::mine::{config}", f"{BERT}::{config}"]):
        project.write(".pytest_cache/v/cache/lastfailed", json.dumps(dict.fromkeys(failed, True)))
        assert project.collect("--lf", *options).ids == failed


@pytest.mark.skipif(pytest.version_tuple < (8, 3), reason="-m takes keywords from pytest 8.3")
def test_markers_select_exactly(project):
    expression = "inductor_accuracy(dtype='float16', model='BertForMaskedLM', wrapper='cpp')"
    assert project.collect("--dtype=all", "--shape=static", "-m", expression).ids == [
        f"{BERT}::inference-float16-static-cpp-cpu"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\ninductor_dtype = bf16, fp16\ninductor_threads = 3"),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\ninductor_dtype = ["bf16", "fp16"]\ninductor_threads = 3',
        ),
    ],
)
def test_the_ini_file_changes_defaults_but_switches_nothing_on(project, name, text):
    project.write(name, text)
    assert project.collect().code == pytest.ExitCode.NO_TESTS_COLLECTED
    assert project.collect(BERT, "--shape=static", "--wrapper=cpp").ids == [
        f"{BERT}::inference-{dtype}-static-cpp-cpu-threads3" for dtype in ("bfloat16", "float16")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dtype amp_bf61", "--dtype: unknown dtype 'amp_bf61'. Did you mean amp_bf16"),
        ("--suite hugginface", "Did you mean huggingface"),
        ("--model BertForMaskLM", "Did you mean BertForMaskedLM"),
        ("--suite torchbench --model dla102", "It is in --suite timm"),
        ("--suite timm --model mobilenetv2_10", "Did you mean mobilenetv2_100"),
        ("torchbench::resnet19", "Did you mean resnet18"),
        (f"{BERT}::inference-float32-static-default-cpu-smal", "Did you mean small"),
        ("--mode training --wrapper aoti", "for inference only"),
        ("--cudagraphs", "need the cuda device"),
        ("--batch-size 0", "--batch-size: '0' is not a whole number"),
        ("--cell-timeout soon", "--cell-timeout: 'soon'"),
        ("--inductor-config freezing=True", "use --freezing"),
        ("--inductor-config oops", "KEY=VALUE"),
        ("--expected-dir=nowhere", "--expected-dir: there is no folder"),
        ("--torchbench-dir=.", "has no torchbenchmark/models"),
        ("--update-expected --expected-dir=site-packages/x", "installed package"),
        ("--suite timm -o inductor_scale=tiny", "inductor_scale: unknown value 'tiny'"),
    ],
)
def test_mistakes_are_usage_errors(project, arguments, message):
    run = project.collect(*arguments.split())
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output


@pytest.mark.skipif(bool(catalog.why_too_old("transformers")), reason="needs a newer transformers")
def test_unlisted_names_go_to_the_suite_whose_library_has_them(project):
    names = "--model=resnet10t,ViTForImageClassification"
    ids = project.collect("--suite=timm,huggingface", names, "--shape=static", "--wrapper=cpp").ids
    assert [id.rpartition("::")[0] for id in ids] == [
        "timm::resnet10t",
        "huggingface::ViTForImageClassification",
    ]


def test_own_models_take_their_keywords_where_the_command_line_is_silent(project):
    file = project.models(
        """
        @pytest.mark.filterwarnings("ignore")
        @accuracy_model(mode="training", shape="dynamic", wrapper=["default"], dtype="bf16")
        def pooled(): ...
        """
    )
    start = f"{file}::pooled::"
    assert project.collect("-m", "filterwarnings").ids == [
        f"{start}training-bfloat16-dynamic-default-cpu"
    ]
    assert project.collect(file, "--dtype=fp32", "--scale=small").ids == [
        f"{start}training-float32-dynamic-default-cpu"
    ]
    pasted = f"{start}inference-float16-static-aoti-cpu"
    assert project.collect(pasted).ids == [pasted]
    assert "for inference only" in project.collect(file, "--freezing").output
    misspelt = project.collect(file, "--model=poled")
    assert misspelt.code == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean pooled" in misspelt.output


def test_built_in_programs_choose_their_models_and_mode(project):
    cell = ("--shape=static", "--wrapper=default")
    ids = project.collect("--kv-cache", *cell).ids
    assert {each.rpartition("::")[2] for each in ids} == {
        "inference-float32-static-default-cpu-kv_cache"
    }
    models = {each.split("::")[1] for each in ids}
    assert {"DistillGPT2", "T5Small", "openai/whisper-tiny", "hf_GPT2"} <= models
    assert not {"BertForMaskedLM", "resnet50", "hf_Whisper"} & models
    assert project.collect("--optimizer=AdamW", "--model=alexnet", *cell).ids == [
        "torchbench::alexnet::training-float32-static-default-cpu-adamw"
    ]
    for options, words in (
        (("--kv-cache", "--model=alexnet"), "alexnet is not one"),
        (("--optimizer=sgd", "--mode=inference"), "for training only"),
    ):
        refused = project.collect(*options)
        assert refused.code == 4 and words in refused.output
