"""Follows docs/quickstart.md, with the files, commands and output that the page itself has."""

import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs/quickstart.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"`([\w/-]+\.(?:py|csv))`")
# What may differ from the page: an omission, a generated name, or a figure that is no plain count.
VARYING = re.compile(r"\.\.\.|cpp_fused\w+|\bbuf\d+|\[[\d, ]+\]|\d+\.\d+(?:e[+-]\d+)?|(?<=,)\d+")


def assert_shows(text, excerpt):
    """Each line of the excerpt must be in the text, in the same order."""
    position = 0
    for line in excerpt.splitlines():
        if line.strip() not in ("", "..."):
            pattern = re.compile(".+?".join(map(re.escape, VARYING.split(line.strip()))))
            found = pattern.search(text, position)
            assert found, f"the manual promises {line!r}"
            position = found.end()


def follow_the_page(project):
    """Yields the run of each pytest command. A block is a file if the text before it names one."""
    end, run = 0, None
    for block in BLOCK.finditer(PAGE):
        language, content = block.groups()
        files, end = FILE_NAME.findall(PAGE[end : block.start()]), block.end()
        if language == "python":
            project.write(files[-1], content)
        elif language == "text":
            assert_shows((project.folder / files[-1]).read_text() if files else run.output, content)
        elif not content.startswith("pip install "):  # test_distribution.py tries installing.
            command, *arguments = shlex.split(content)
            assert command == "pytest"
            yield (run := project.run(*arguments))


def test_the_quickstart_does_what_it_says(project):
    outcomes = []
    for run in follow_the_page(project):
        [record] = run.records
        outcomes.append((run.code, record["status"], record["outcome"]))
        if record["status"] == "fail_accuracy":
            assert record["kernel"]
    assert outcomes == [
        (0, "pass", "passed"),
        (1, "fail_accuracy", "failed"),
        (0, "fail_accuracy", "xfailed"),  # While it is recorded.
        (0, "fail_accuracy", "xfailed"),
        (1, "pass", "failed"),  # The row is out of date.
    ]
    results = project.folder / "accuracy-results"
    assert any(results.glob("*/code/**/*.py"))
    assert any("fail_accuracy" in report.read_text() for report in results.glob("*/report.md"))
