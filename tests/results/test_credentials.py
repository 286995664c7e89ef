"""No credential is written or printed, and report.md gives away no home folder."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.core.errors import describe_error
from pytest_inductor_accuracy.core.plumbing.credentials import (
    credentials_in,
    hide,
    hide_in_options,
    hide_in_settings,
)
from pytest_inductor_accuracy.core.plumbing.shells import shell_command
from pytest_inductor_accuracy.core.plumbing.text import clip
from pytest_inductor_accuracy.expectations.judge import judge
from pytest_inductor_accuracy.reports.markdown import without_home
from tests.conftest import QUICK
from tests.records import PLATFORM, record, save
from tests.results.test_expected_files import find, write
from tests.seeded import given, st

# Each made-up credential has this in it.
MARK = "Hunter2"
VARIABLES = {
    "TORCHINDUCTOR_REDIS_URL": f"redis://ci:{MARK}-a@cache.example:6379/0",
    "TRITON_REDIS_PASSWORD": f"it's {MARK}-b",
    "TORCHINDUCTOR_STORE": f"https://store.example/cache?sig={MARK}-c&part=1",
    "TORCHINDUCTOR_S3_KEY": f"{MARK}-d",
}


def all_text(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return "\n".join(path.read_text(errors="replace") for path in files)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("redis://ci:pw@host:6379/0", "redis://ci:REDACTED@host:6379/0"),
        ("rediss://:p@ss/w0rd@host", "rediss://:REDACTED@host"),
        ("redis://ci@corp.example:pw@host", "redis://REDACTED@corp.example:REDACTED@host"),
        ("redis://ci:2024/pw@host", "redis://ci:REDACTED@host"),
        ("no folder https:/ci:pw@host/r", "no folder https:/ci:REDACTED@host/r"),
        ("redis://ci:1234@host", "redis://ci:REDACTED@host"),
        ("https://ghp_abc@github.com/a/b", "https://REDACTED@github.com/a/b"),
        ("redis://host/0?password=pw&db=1", "redis://host/0?password=REDACTED&db=1"),
        ("a://u:p@one,a://u:q@two", "a://u:REDACTED@one,a://u:REDACTED@two"),
        ("'Authorization': 'Bearer abc.def'", "'Authorization': 'Bearer REDACTED'"),
    ],
)
def test_a_credential_is_known_by_its_place(text, hidden):
    assert hide(text, frozenset()) == hide(hidden, frozenset()) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "git+https://host:8443/path.git@v1",
        "ssh://git@host/path",
        "https://host/a?page=2 and me@host",
        "x @ y; token=ids[0]",
    ],
)
def test_other_text_stays(text):
    assert hide(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TRITON_CACHE", f"ci:{MARK}@host:6379"),
        ("TRITON_CACHE", f"host=db user=ci password={MARK}"),
        ("TRITON_CACHE", f"Password={MARK};Server=db"),
        ("TRITON_CACHE", f"options: password='two {MARK}'"),
        ("TRITON_CACHE", f'{{"password": "{MARK}"}}'),
        ("TRITON_CACHE", f"redis://host?pass={MARK}"),
        ("TRITON_HEADERS", f"X-Api-Key: {MARK}"),
        *((name, MARK) for name in ("GH_PAT", "REDIS_PW", "API_KEYS", "SECRETS", "--wandb-key")),
    ],
)
def test_a_credential_in_a_setting_is_hidden_there_and_elsewhere(name, value):
    assert MARK not in hide_in_settings(value, name)
    assert MARK not in hide(f"refused: {value}", frozenset(credentials_in(value, name)))


def test_a_users_name_or_a_plain_word_is_not_cut_out_of_paths_and_code(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "tcp://ubuntu@builder")
    monkeypatch.setenv("DATABASE_PASSWORD", "default")
    text = "ubuntu: /home/ubuntu/a.py::net::static-default-cpu np.random.default_rng f.__defaults__"
    assert hide(text) == text
    assert hide("refused: default.") == "refused: REDACTED."


def test_harmless_settings_stay():
    settings = {
        "TORCH_COMPILE_CACHE_KEY_TAG": "nightly",
        "HF_TOKEN_PATH": "/run/hub",
        "TOKENIZERS_PARALLELISM": "false",
        "post_grad_custom_pre_pass": "mine",
        "pad_token": "<padding>",
        "IMAGE": "torch:2.14.1@sha256:c0ffee",
        "PATH": "/bin:/usr/bin:/opt/python@3.12/bin",
    }
    options = ["--max-tokens=100000", "--token-count", "100000", "--tokenizer=gpt2-large"]
    options += ["--token-mixer=attention", "--stop-token=<|end|>"]
    assert (hide_in_settings(settings), hide_in_options(options)) == (settings, options)


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=12), st.integers(0, 60))
def test_no_part_of_a_password_survives_quoting_or_cutting(more, padding):
    url = f"redis://ci:Q{more.replace('://', '')}{MARK}Q@host"
    long = f"{'.' * (350 + padding)} {url}"
    for text in (hide(shlex.quote(url)), hide(repr(url)), describe_error(OSError(long))):
        assert "ci:Q" not in text and MARK not in text
    assert "ci:Q" not in clip(f"{'.' * padding} {url} {'.' * 200}", 100)


def test_a_run_writes_and_prints_no_credential(project):
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            parser.addoption("--hub-token")
        """,
    )
    file = project.models(
        """
    def leaking(graph, inputs):
        names = "TORCHINDUCTOR_REDIS_URL", "TRITON_REDIS_PASSWORD", "HF_TOKEN"
        print(*map(os.getenv, names))
        raise ValueError("cannot reach " + " or ".join(map(os.getenv, names)))

    @accuracy_model
    def plain(): return simple()

    @accuracy_model
    def with_an_option(request):
        raise ValueError("refused: " + request.config.getoption("hub_token"))
    """
    )
    arguments = (
        *(file, "--shape=static", "--backend=test_models:leaking", "--results-dir=out/run"),
        *("--hub-token", f"{MARK}-e", "--junitxml=out/junit.xml", "--expected-dir=out/expected"),
        f"--inductor-config=aot_inductor.metadata={{'url': 'https://u:{MARK}-f@host'}}",
    )
    (project.folder / "out/expected").mkdir(parents=True)
    variables = VARIABLES | {"HF_TOKEN": f"hf_{MARK}-g"}
    first = project.run(*arguments, "-s", "--diagnose", **variables)
    assert [each["status"] for each in first.records] == ["fail_to_run", "model_fail_to_load"]
    assert "redis://ci:REDACTED@cache.example" in first.records[0]["reason"]
    assert "TORCHINDUCTOR_REDIS_URL" not in first.records[0]["repro"]
    assert first.records[0]["diagnosis"]["script"]
    second = project.run(*arguments, "--resume", "--update-expected", **variables)
    assert "reused from an earlier run" in second.output
    history = project.command("history", "out/run", "--output=out")
    assert MARK not in first.output + second.output + history.output
    assert MARK not in all_text(project.folder / "out")


def test_a_usage_error_quotes_no_credential(project):
    run = project.run(*QUICK, f"--inductor-config=redis://ci:{MARK}@host")
    assert run.code == pytest.ExitCode.USAGE_ERROR and MARK not in run.output


def test_reports_of_older_results_have_no_credential(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"hf_{MARK}-g")
    for night, status in enumerate(["pass", "fail_to_run"]):
        each = record("net", status, platform=PLATFORM | {"torch_commit": f"c0ffee{night}"})
        variables = VARIABLES | {"TRITON_TOKEN": "Zq9"}
        options = ["--hub-token", f"{MARK}-e"]
        text = f"OSError: {' '.join(VARIABLES.values())} hf_{MARK}-g {MARK}-e"
        line = each.to_dict() | {
            "reason": text,
            "detail": text,
            "notes": [text],
            "environment": variables,
            "own_options": options,
            "inductor_config": {"cache": {"api_key": f"{MARK}-f"}},
            "repro": shell_command(["pytest", each.cell.id, *options], variables.items()),
        }
        del line["failure"]
        (save(tmp_path / f"nights/{night}") / "results.jsonl").write_text(json.dumps(line))
    nights, out = tmp_path / "nights", tmp_path / "out"
    main(["report", f"{nights}/1", f"--baseline={nights}/0", f"--output={out}"])
    main(["history", str(nights), f"--output={out}"])
    main(["update", f"{nights}/1", f"--expected-dir={tmp_path / 'expected'}"])
    shown = capsys.readouterr().out + all_text(out) + all_text(tmp_path / "expected")
    assert "git bisect run" in shown and "cache.example" in shown
    assert MARK not in shown and "Zq9" not in shown


def test_a_cause_that_was_stored_with_a_credential_still_matches(tmp_path):
    error = "OSError: cannot reach redis://ci:password@host"
    write(tmp_path, f"name,accuracy,failure_cause\nnet,fail_to_run,fail_to_run: {error}\n")
    now = record("net", "fail_to_run", error)
    assert judge(now.result, find(tmp_path, now.cell), "strict").outcome == "xfailed"


def test_report_md_gives_away_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/jo")
    homes = [str(Path.home()), "/home/jo", "/Users/jo", "/data/home/jo", r"C:\Users\jo doe"]
    frames = "\n".join(f'  File "{home}/net.py", line 1, in f' for home in homes[-3:])
    each = record("net", "fail_to_run", f"OSError: {homes[0]}/a, {homes[1]}/b", detail=frames)
    main(["report", str(save(tmp_path / "run", each))])
    text = (tmp_path / "run/report.md").read_text()
    assert "OSError: ~/a, ~/b" in text and text.count('File "~/net.py"') == 3
    assert "jo" not in text
    assert (
        without_home("pytest -c/home/jo/a.ini /srv/people/joan")
        == "pytest -c~/a.ini /srv/people/joan"
    )
