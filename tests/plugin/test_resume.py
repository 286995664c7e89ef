"""--resume keeps a verdict only while it still holds, and forgets no cell."""

import json
import os
import sys

from tests.conftest import CHECKOUT, QUICK

COUNTED_MODEL = """
    @accuracy_model
    def net():
        import helper, installed_library
        open("built", "a").write("x")
        open("weights.txt").read()
        return simple()
"""


def test_an_edit_to_anything_that_the_model_read_makes_it_run_again(project):
    file = project.models(COUNTED_MODEL)
    sources = [
        project.folder / file,
        project.write("helper.py", ""),
        project.write("weights.txt", ""),
        project.write("vendor.py", "def backend(graph, inputs): return graph\n"),
    ]
    site = f"user/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    project.write(f"{site}/installed_library.py", "")
    metadata = project.write(f"{site}/installed_library-1.dist-info/METADATA", "Version: 1")
    search_path = os.pathsep.join([site, str(CHECKOUT)])
    user_site = {"PYTHONUSERBASE": str(project.folder / "user"), "PYTHONPATH": search_path}

    def builds_after_resuming():
        run = project.run(file, "--backend=vendor:backend", QUICK[1], "--resume", **user_site)
        assert run.code == 0
        return len((project.folder / "built").read_text()), run.output

    assert builds_after_resuming()[0] == 1
    sources[0].touch()
    count, output = builds_after_resuming()
    assert count == 1
    assert "1 verdict reused from an earlier run" in output
    assert "1 reused" in next(project.folder.glob("*/*/report.md")).read_text()

    for source in sources:
        source.write_text(source.read_text() + "# edited\n")
        before, (count, output) = count, builds_after_resuming()
        assert count == before + 1, source
        assert "1 earlier verdict not reused" in output
    metadata.write_text("Version: 2")
    assert builds_after_resuming()[0] == count + 1


def test_a_crash_is_kept_too_but_no_result_that_names_no_sources(project):
    file = project.models("""
        @accuracy_model
        def net():
            open("built", "a").write("x")
            return Workload(os.abort, ())
    """)
    arguments = (file, *QUICK, "--resume", "--results-dir=out")
    project.run(*arguments)
    assert "This verdict was reused" in project.run(*arguments, "-n1").output
    assert (project.folder / "built").read_text() == "x"

    results = project.folder / "out/results.jsonl"
    line = json.loads(results.read_text())
    del line["sources"], line["resumed"]
    results.write_text(json.dumps(line) + "\n")
    assert project.run(*arguments).records[-1]["status"] == "crash"
    assert (project.folder / "built").read_text() == "xx"


def test_a_narrower_run_keeps_the_plan_of_the_whole(project):
    file = project.models("""
        @accuracy_model
        def first(): raise ValueError
        @accuracy_model
        def second(): return simple()
        @accuracy_model
        def third(): return simple()
    """)
    arguments = (file, *QUICK, "--results-dir=out")
    project.run(*arguments, "-x")
    narrow = project.run(*arguments, "--resume", "-k", "second")
    assert "still without a result: 1 cell" in narrow.output
    report = project.report("out")
    assert report.code == 1
    assert f"without a result:\n  {file}::third::" in report.output


def test_shards_may_be_resumed_into_one_folder(project):
    file = project.models("@accuracy_model\ndef net(): return simple()")
    for shard, code in (("1/2", 1), ("2/2", 0)):
        project.run(file, *QUICK, "--results-dir=out", "--resume", f"--shard={shard}")
        assert project.report("out").code == code


def test_what_the_compiler_generated_is_no_source_of_a_verdict(project):
    file = project.models("""
        @accuracy_model
        def net():
            import torch
            open("built", "a").write("x")
            return Workload(torch.cos, (torch.randn(64),))
    """)
    # The first run's kernels are removed with its cold cache.
    arguments = (file, "--shape=static", "--wrapper=default", "--resume")
    assert project.run(*arguments, "--cold").code == 0
    builds = (project.folder / "built").read_text()
    assert "1 verdict reused from an earlier run" in project.run(*arguments).output
    assert (project.folder / "built").read_text() == builds


def test_a_large_package_is_watched_as_its_own_folder_and_no_wider(project):
    for number in range(30):
        project.write(f"large/part{number}.py", "")
    project.write("large/__init__.py", "__path__.append(__path__[0] + '_build')")
    built_elsewhere = project.write("large_build/extension.py", "")
    file = project.models("""
        @accuracy_model
        def net():
            for part in ("extension", *(f"part{number}" for number in range(30))):
                __import__(f"large.{part}")
            return simple()
    """)
    (record,) = project.run(file, *QUICK).records
    watched = {source for source in record["sources"] if source.startswith(str(project.folder))}
    assert watched == set(
        map(str, (project.folder / file, project.folder / "large", built_elsewhere))
    )
