"""Reading, judging by and updating the files of expectations."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.expectations.judge import judge
from pytest_inductor_accuracy.expectations.lookup import ExpectedFolder, find_expectation
from pytest_inductor_accuracy.expectations.update import update_expectations

HERE = {"torch": "2.14.1"}
HEADER = "name,accuracy,graph_breaks"
NEW_HEADER = f"{HEADER},fallbacks_to_eager,calls_captured"
OWN_FILE = "timm/inference-float32-static-default-cpu.csv"
CLEAN = f"{HEADER},reason\nalpha,pass,0,\nbeta,fail_accuracy,2,café\n"


def cell(model, suite="timm", **config):
    return Cell(suite, model, Configuration(**config))


def result(status="pass", **counters):
    counted = {"graph_breaks": 0, "fallbacks_to_eager": 0, "calls_captured": 100} | counters
    return Result(Status(status), counters=counted if status in ("pass", "fail_accuracy") else {})


def record(cell, status="pass", **counters):
    return Record(cell, result(status, **counters), "passed", platform=HERE)


def write(folder, content, name=OWN_FILE):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def find(folder, cell, platform=HERE):
    return ExpectedFolder(folder).find(cell, platform)


SAVED_AS = {
    "clean": CLEAN.encode(),
    "bom and crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252 with semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode("cp1252"),
    "bom and a stray byte": codecs.BOM_UTF8 + CLEAN.encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title and blank rows": ("Nightly,,,\n\n" + CLEAN.replace("\n", "\n,,,\n")).encode(),
    "letter case": CLEAN.upper().replace("CAFÉ", "café").encode(),
    "spaces": CLEAN.replace(",", " , ").replace("graph_b", "Graph B").encode(),
    "decimals, no last newline": CLEAN.replace(",2,", ",2.0,").rstrip().encode(),
    "comments": CLEAN.replace("beta", '# see "the, report\nbeta').encode(),
    "quoted, reordered": '"reason","accuracy",name,graph_breaks\n,pass,alpha,0\n'
    '"café","fail_accuracy","beta","2"\n'.encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_reads_the_same_and_keeps_its_form_however_it_was_saved(tmp_path, content):
    path = write(tmp_path, content)
    beta = find(tmp_path, cell("beta"))
    assert (beta.statuses, beta.counters, beta.reason) == (
        {Status.FAIL_ACCURACY},
        {"graph_breaks": 2},
        "café",
    )
    update_expectations([tmp_path], [record(cell("beta"), "fail_accuracy", graph_breaks=2)])
    assert path.read_bytes() == content
    update_expectations([tmp_path], [record(cell("beta")), record(cell("gamma"), "crash")])
    beta = find(tmp_path, cell("beta"))
    assert (beta.text, beta.counters, beta.reason) == ("pass", {"graph_breaks": 0}, "café")
    assert find(tmp_path, cell("gamma")).text == "crash"
    assert path.read_bytes()[:20] == content[:20]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"{HEADER}\n\n\na,pas,0\n",
            ":4: 'pas' is not a status that can be expected. Did you mean pass",
        ),
        (f"{HEADER}\na,skipped,0\n", ":2: 'skipped' is not a status"),
        (f"{HEADER}\na,0\n", ":2: the row lacks a status"),
        (f"{HEADER}\na,0,\n", ":2: the row lacks a status"),
        ("name,accuracy\na,0\n", ":2: the row lacks a status"),
        (f"{HEADER},failure_cause\na,crash,,a bug\n", ":2: failure_cause must start with a status"),
        (f"{HEADER}\nmodèle,crash,\n".encode() + b"# caf\xe9\n", ":2: this name is in UTF-8"),
        (HEADER.encode() + b"\n# \x81\n", ": not text in UTF-8, UTF-16 or Windows-1252"),
        (f"{HEADER}\na,pass,-1\n", ":2: graph_breaks must be a whole number"),
        (f"{HEADER}\na,pass,0\na,crash,0\n", ":3: a has another row, on line 2"),
        (f"{HEADER}\n,pass,0\n", ":2: the row has no model name"),
        (f"{HEADER}\na,pass,0,1\n", ":2: 4 values under 3 column names"),
        (f'{HEADER}\na,"pass,0\nb,pass,0\n', ":2: badly quoted"),
        (f"{HEADER}\n<<<<<<< HEAD\n", ":2: "),
        (f"a,crash,0\n{HEADER}\n", ":1: this row is above the header"),
        ("name,accuracy,graph_break\n", ":1: unknown column 'graph_break'"),
        ("a,pass,0\n", ":1: no header line"),
        ("", ":1: no header line"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, text, message):
    path = write(tmp_path, text)
    with pytest.raises(InputError) as raised:
        find(tmp_path, cell("other"))
    assert str(raised.value).startswith(f"{path}{message}")


@pytest.mark.parametrize(
    ("row", "status", "breaks", "outcome"),
    [
        (None, "pass", 7, "passed"),
        (None, "crash", 0, "failed"),
        ("pass,0", "pass", 0, "passed"),
        ("pass,0", "fail_accuracy", 0, "failed"),
        ("fail_accuracy,0", "fail_accuracy", 0, "xfailed"),
        ("fail_accuracy,0", "fail_to_run", 0, "failed"),
        ("fail_accuracy,0", "pass", 0, "failed"),
        ("pass|fail_accuracy,0", "pass", 0, "passed"),
        ("pass|fail_accuracy,0", "fail_accuracy", 0, "xfailed"),
        ("pass|fail_accuracy,0", "timeout", 0, "failed"),
        ("pass,2", "pass", 3, "failed"),
        ("pass,2", "pass", 1, "failed"),
        ("pass,", "pass", 1, "passed"),
        ("fail_to_run,4", "fail_to_run", 0, "xfailed"),
        ("pass_due_to_skip,0", "pass", 5, "passed"),
        ("pass_due_to_skip,0", "crash", 0, "xfailed"),
        ("pass_due_to_skip,0", "infra_error", 0, "failed"),
        ("0.0000,0", "crash", 0, "xfailed"),
        ("0,0", "crash", 0, "xfailed"),
        ("eager_fail_to_run,0", "model_fail_to_load", 0, "xfailed"),
        ("eager_1st_run_OOM,0", "OOM", 0, "xfailed"),
        ("crash,0", "skipped", 0, "skipped"),
    ],
)
def test_the_outcome_table(tmp_path, row, status, breaks, outcome):
    write(tmp_path, f"{HEADER}\na,{row}\n" if row else HEADER)
    expected = find(tmp_path, cell("a"))
    assert judge(result(status, graph_breaks=breaks), expected, "strict").outcome == outcome


def test_graph_breaks_may_warn_or_be_ignored(tmp_path):
    write(tmp_path, f"{HEADER}\na,pass,2\n")
    warned, ignored = (
        judge(result(), find(tmp_path, cell("a")), how) for how in ("warn", "ignore")
    )
    assert (warned.outcome, ignored.outcome, ignored.surprise) == ("passed", "passed", "")
    assert "graph_breaks went from 2 to 0" in warned.surprise


@pytest.mark.parametrize(
    ("counters", "outcome"),
    [
        ({"calls_captured": 95}, "passed"),
        ({"calls_captured": 200}, "passed"),
        ({"calls_captured": 94}, "failed"),
        ({"fallbacks_to_eager": 1}, "failed"),
    ],
)
def test_captured_calls_and_fallbacks(tmp_path, counters, outcome):
    write(tmp_path, f"{HEADER},calls_captured,fallbacks_to_eager\na,pass,0,100,0\n")
    assert judge(result(**counters), find(tmp_path, cell("a")), "strict").outcome == outcome


def test_advisory_rows_bind_only_on_their_own_platform(tmp_path):
    update_expectations([tmp_path], [record(cell("a"), "crash"), record(cell("b"))])
    newer = {"torch": "2.15.0"}
    assert judge(result(), find(tmp_path, cell("a"), newer), "strict").outcome == "failed"
    write(tmp_path, "", "ADVISORY")
    assert judge(result(), find(tmp_path, cell("a")), "strict").outcome == "failed"
    improved = judge(result(), find(tmp_path, cell("a"), newer), "strict")
    assert improved.outcome == "passed"
    assert "recorded with torch 2.14.1" in improved.surprise
    assert judge(result("crash"), find(tmp_path, cell("b"), newer), "strict").outcome == "failed"


def test_an_update_touches_only_what_ran_and_could_be_recorded(tmp_path):
    before = (
        f"{HEADER},reason\n\n\n\nb,pass,0,\n\n\n\n# why\nd,crash,,a bug\n\n\n\ne,pass|crash,0,\n"
    )
    path = write(tmp_path, before)
    observed = {"c": "pass", "d": "fail_accuracy", "e": "crash", "b": "infra_error", "x": "skipped"}
    update = update_expectations([tmp_path], [record(cell(m), s) for m, s in observed.items()])
    assert path.read_text() == before.replace(
        "# why\nd,crash,,", "c,pass,0,\n\n\n\n# why\nd,fail_accuracy,0,"
    )
    assert len(update.changes) == 2
    assert "d: accuracy crash -> fail_accuracy" in update.changes[1]


def test_a_new_file_has_upstreams_form_and_no_formulas(tmp_path):
    update_expectations([tmp_path], [record(cell("b")), record(cell("=a"), "timeout")])
    assert (
        tmp_path / OWN_FILE
    ).read_text() == f"{NEW_HEADER}\n\n\n\n'=a,timeout,,,\n\n\n\nb,pass,0,0,100\n"
    assert find(tmp_path, cell("=a")).text == "timeout"


def test_a_later_folder_wins_and_keeps_only_its_differences(tmp_path):
    base, platform = tmp_path / "base", tmp_path / "platform"
    write(base, f"{HEADER}\na,pass,0\nb,pass,0\nc,pass,0\n")
    records = [record(cell("a")), record(cell("b"), "crash"), record(cell("c"), graph_breaks=1)]
    update_expectations([base, platform], records)
    assert (platform / OWN_FILE).read_text().split() == [NEW_HEADER, "b,crash,,,", "c,pass,1,0,100"]
    folders = [ExpectedFolder(base), ExpectedFolder(platform)]
    assert [find_expectation(folders, cell(m), HERE).text for m in "ab"] == ["pass", "crash"]


def test_simultaneous_updates_lose_nothing(tmp_path):
    models = [f"model{index}" for index in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda model: update_expectations([tmp_path], [record(cell(model))]), models))
    assert all(find(tmp_path, cell(model)) for model in models)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cpu_inductor_timm_inference", "inference-float32-static-cpp-cpu"),
        ("dynamic_cpu_inductor_timm_inference", "inference-float32-dynamic-default-cpu"),
        ("cpu_inductor_amp_freezing_timm_inference", "inference-amp_bf16-static-cpp-cpu-freezing"),
        ("cpu_inductor_timm_amp_freezing_inference", "inference-amp_bf16-static-cpp-cpu-freezing"),
        ("cpu_aot_inductor_freezing_timm_inference", "inference-float32-static-aoti-cpu-freezing"),
        (
            "dynamic_cpu_max_autotune_inductor_amp_freezing_timm_inference",
            "inference-amp_bf16-dynamic-default-cpu-freezing-max_autotune",
        ),
        ("inductor_timm_inference", "inference-bfloat16-static-default-cuda"),
        ("inductor_timm_training", "training-amp_fp16-static-default-cuda"),
        ("dynamo_eager_timm_training", "training-amp_fp16-static-default-cuda-backend_eager"),
    ],
)
def test_pytorchs_file_names(tmp_path, name, config):
    for decoy in ("cpu_inductor_freezing_timm_inference", "inductor_timm_tp_decode"):
        write(tmp_path, f"{HEADER}\na,pass,0\n", f"{decoy}.csv")
    write(tmp_path, f"{HEADER}\na,crash,0\n", f"{name}.csv")
    assert find(tmp_path, Cell("timm", "a", Configuration.parse(config))).text == "crash"
    assert find(tmp_path, cell("a", dtype="float16")) is None


def test_rocm_has_its_own_subfolder(tmp_path):
    write(tmp_path, f"{HEADER}\na,pass,0\n", "inductor_timm_inference.csv")
    write(tmp_path, f"{HEADER}\na,crash,0\n", "rocm/inductor_timm_inference.csv")
    on_gpu = cell("a", device="cuda", dtype="bfloat16")
    assert [find(tmp_path, on_gpu, p).text for p in (HERE, {"rocm": "7"})] == ["pass", "crash"]


def test_cells_that_share_a_value_must_agree_to_change_it(tmp_path):
    path = write(tmp_path, f"{HEADER}\na,pass,0\nb,pass,0\n", "cpu_inductor_timm_inference.csv")
    records = [
        record(cell(model, wrapper=wrapper, protocol="upstream"), status)
        for model, statuses in {"a": ("pass", "crash"), "b": ("crash", "crash")}.items()
        for wrapper, status in zip(("default", "cpp"), statuses, strict=True)
    ]
    update = update_expectations([tmp_path], records)
    assert path.read_text() == f"{HEADER}\na,pass,0\nb,crash,0\n"
    assert "a was not updated" in update.refusals[0]
    assert list(tmp_path.iterdir()) == [path]


def test_xpu_files_have_a_column_for_each_dtype(tmp_path):
    before = "name,float32,bfloat16,float16,amp_bf16,amp_fp16\n# why\na,pass,OOM,pass,pass,pass\n"
    path = write(tmp_path, before, "rolling/inductor_timm_models_training.csv")

    def on_xpu(model, dtype):
        return cell(model, mode="training", device="xpu", dtype=dtype)

    assert find(tmp_path, on_xpu("a", "bfloat16")).text == "OOM"
    records = [record(on_xpu("a", "amp_bf16"), "crash"), record(on_xpu("b", "float32"))]
    update_expectations([tmp_path], [*records, record(on_xpu("b", "float16"), "timeout")])
    assert path.read_text() == before.replace("pass,pass,pass", "pass,crash,pass") + (
        "b,pass,,timeout,,\n"
    )


XPU_FILE = (
    "name,float32,bfloat16,float16,amp_bf16,amp_fp16\nalpha,fail_to_run,pass,pass,pass,pass\n"
)


def test_older_files_of_torch_xpu_ops_call_the_suite_timm(tmp_path):
    path = write(tmp_path, XPU_FILE, "inductor_timm_inference.csv")
    on_xpu = cell("alpha", device="xpu")
    assert find(tmp_path, on_xpu).text == "fail_to_run"
    update_expectations([tmp_path], [record(on_xpu)])
    assert list(tmp_path.iterdir()) == [path] and "alpha,pass,pass" in path.read_text()


@pytest.mark.parametrize(
    "name",
    [
        "expected_accuracy_rolling.csv",
        "inductor_everything.csv",
        "lts/inductor_timm_models_inference.csv",
        "inference-float32-static-default-cpu.csv",
        "timm/results.CSV",
        "expected/timm/inference-float32-static-default-cpu.csv",
        "timm_models/inference-float32-static-default-cpu.csv",
    ],
)
def test_a_folder_whose_files_are_in_no_known_layout_is_refused(project, name):
    write(project.folder / "rows", XPU_FILE, name)
    run = project.collect("--suite=timm", "--expected-dir=rows")
    assert run.code == pytest.ExitCode.USAGE_ERROR and f"no known layout: {name}." in run.output


def test_a_stray_file_beside_known_ones_is_only_named(tmp_path):
    write(tmp_path, CLEAN)
    stray = write(tmp_path, XPU_FILE, "notes.csv")
    ExpectedFolder(tmp_path).require_known_layout()
    assert ExpectedFolder(tmp_path).unread_files() == [stray]


def test_operators_that_differ_only_in_letter_case_have_rows_of_their_own(tmp_path):
    write(tmp_path, f"{HEADER}\nT,fail_accuracy,0\n", OWN_FILE.replace("timm", "operators"))
    assert find(tmp_path, cell("T", "operators")) and not find(tmp_path, cell("t", "operators"))
