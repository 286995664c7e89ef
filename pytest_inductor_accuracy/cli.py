"""The `inductor-accuracy` command, for watching a job, saved results and `git bisect`.

It imports no torch.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from .core.configuration import Configuration
from .core.errors import InputError
from .core.plumbing.text import for_terminal
from .core.record import Record
from .core.result import Status
from .core.sampling import DEFAULT_EVERY, DEFAULT_FIRST, Sampling
from .expectations.update import check_folders, update_expectations
from .reports.history_text import history_lines
from .reports.terminal import status_line, summary
from .reports.writing import write_history, write_reports
from .results.baseline import read_baseline
from .results.findings import LOST, Findings, absent_devices
from .results.folder import HTML_REPORT, require_folders
from .results.history.entries import find_entries
from .results.history.nights import read_nights
from .results.saved import read_records, read_saved
from .results.upstream_csv import write_upstream_csvs

_USAGE_ERROR = 2
# The exit codes that `git bisect run` understands. It would take 2 for "bad", so the bisect command
# exits with _ABORT on a usage error.
_GOOD, _BAD, _SKIP, _ABORT = 0, 1, 125, 128


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    failure = _ABORT if given[:1] == ["bisect"] else _USAGE_ERROR
    try:
        options = _parser().parse_args(given)
        return int(options.command(options))
    except SystemExit as ended:
        return failure if ended.code else 0
    except (InputError, OSError) as error:
        print(for_terminal(f"inductor-accuracy: {error}"), file=sys.stderr)
        return failure


def _watch(options: argparse.Namespace) -> int:
    from .watch.command import watch_command  # It needs psutil, which the reports do without.

    command = options.job[1:] if options.job[:1] == ["--"] else options.job
    if not command:
        raise InputError("watch needs a command, as in: inductor-accuracy watch -- python train.py")
    sampling = Sampling(options.first, options.every)
    return watch_command(command, sampling, options.results_dir, options.diagnose, _tell)


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _report(options: argparse.Namespace) -> int:
    baseline = read_baseline(options.baseline) if options.baseline else None
    saved = read_saved(_results_folders(options.folders))
    findings = Findings(
        saved.records,
        saved.lost,
        baseline,
        conflicts=saved.conflicts,
        folders=saved.folders,
        choices=saved.choices,
    )
    output = options.output or (options.folders[0] if len(options.folders) == 1 else Path())
    output.mkdir(parents=True, exist_ok=True)
    write_reports(output, findings)
    if options.output:
        write_upstream_csvs(output, saved.records)
    unchecked = _unchecked(saved.records)
    _show(*summary(findings), *unchecked, f"report: {output / HTML_REPORT}")
    badly_chosen = any(choice.problem for choice in saved.choices)
    return 1 if saved.lost or findings.environment_faults or unchecked or badly_chosen else 0


def _history(options: argparse.Namespace) -> int:
    nights = read_nights(options.folders)
    entries = find_entries(nights)
    _show(*history_lines(nights, entries))
    if options.output:
        _show(f"\npage: {write_history(options.output, nights, entries)}")
    return 0


def _update(options: argparse.Namespace) -> int:
    layers = options.expected_dir or [Path("expected")]
    check_folders(options.expected_dir or (), layers[-1])
    saved = read_saved(_results_folders(options.folders))
    update = update_expectations(layers, saved.all_records)
    refusals = [
        *update.refusals,
        *(
            f"{r.cell.id}: {status_line(r)}"
            for r in saved.records
            if r.result.status is Status.INFRA_ERROR
        ),
        *(f"{lost}: {LOST}" for lost in saved.lost),
        *_unchecked(saved.records),
    ]
    _show(*update.lines(), *(f"not recorded: {refusal}" for refusal in refusals))
    return 1 if refusals else 0


def _unchecked(records: Sequence[Record]) -> list[str]:
    if absent := absent_devices(records):
        return absent
    if any(record.result.status.recordable for record in records):
        return []
    return ["nothing was checked: no cell has a verdict"]


def _bisect(options: argparse.Namespace) -> int:
    parts = options.cell.partition("[")[0].split("::")
    if len(parts) < 3:
        raise InputError(f"{options.cell!r} is not of the form <suite>::<model>::<configuration>")
    Configuration.parse(parts[-1])
    with tempfile.TemporaryDirectory() as folder:
        # Run with empty caches. A cached kernel is found by its source, so it could be reused even
        # though this commit changes torch's C++ headers.
        ours = ["--inductor-cold", f"--inductor-results-dir={folder}", "-p", "no:cacheprovider"]
        ours.append("--inductor-stock-build")  # The commit to find may be in the build step.
        command = [sys.executable, "-B", "-m", "pytest", "-q", options.cell]
        subprocess.run([*command, *options.pytest_options, *ours], check=False)
        records = list(read_records(Path(folder)).values())
    seen = records[0].result.statuses_seen if len(records) == 1 else []
    is_bad = any(status.blames_compiler for status in seen)
    if options.any_failure and seen:
        is_bad = records[0].fails_by_counts or not {Status.PASS, Status.UNCHECKED}.issuperset(seen)
    if is_bad:
        code, word = _BAD, "bad"
    else:
        code, word = (_GOOD, "good") if seen == [Status.PASS] else (_SKIP, "cannot be judged")
    _show(f"{word}: {'|'.join(seen) or 'the cell gave no verdict'}")
    return code


def _results_folders(given: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(folder for path in given for folder in require_folders(path)))


def _show(*lines: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = for_terminal("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream)


def _tell(*lines: str) -> None:
    """Standard output is the watched job's alone. Its terminal may be gone by now."""
    with contextlib.suppress(OSError):
        _show(*lines, stream=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="inductor-accuracy")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    watch = commands.add_parser(
        "watch", help="run a job once, as it is, and check the kernels of its compiled graphs"
    )
    watch.add_argument(
        "--first",
        type=_count,
        default=DEFAULT_FIRST,
        metavar="N",
        help=f"check each graph on its first N calls at each new shape (default: {DEFAULT_FIRST})",
    )
    watch.add_argument(
        "--every",
        type=_count,
        default=DEFAULT_EVERY,
        metavar="N",
        help=f"and then on every N-th call (default: {DEFAULT_EVERY})",
    )
    watch.add_argument(
        "--results-dir",
        type=Path,
        metavar="DIR",
        help="where results go (default: a new one in accuracy-results/)",
    )
    watch.add_argument(
        "--diagnose",
        action="store_true",
        help="when a process with a finding ends, cut that down to a few lines of plain torch",
    )
    watch.add_argument(
        "job", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the job, with its own options"
    )
    watch.set_defaults(command=_watch)
    report = commands.add_parser(
        "report",
        help="merge results into report.md and report.html; exit 1 if a verdict is missing",
    )
    update = commands.add_parser("update", help="record saved results as expectations")
    for command in (report, update):
        command.add_argument(
            "folders", nargs="+", type=Path, metavar="DIR", help="results, or a folder of them"
        )
    report.add_argument(
        "--baseline", type=Path, metavar="DIR", help="earlier results, or upstream's result CSVs"
    )
    report.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="write the reports there, and the results as upstream's CSVs too. Without it, the "
        "reports go into the one DIR given, or with several into the current folder",
    )
    update.add_argument(
        "--expected-dir",
        action="append",
        type=Path,
        metavar="DIR",
        help="expected statuses; if repeated, the last folder is written (default: expected)",
    )
    history = commands.add_parser(
        "history", help="over many runs: when each failure began, and which cells are flaky"
    )
    history.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="for each run, its results or its folder of shards; or one folder that holds the runs",
    )
    history.add_argument(
        "--output", type=Path, metavar="PATH", help="also write a page: a .html file, or a folder"
    )
    bisect = commands.add_parser(
        "bisect", help="for `git bisect run`: exit 0 for good, 1 for bad, 125 for neither"
    )
    bisect.add_argument(
        "--any-failure",
        action="store_true",
        help="also treat a failure in eager, or a changed count, as bad; give it before CELL_ID",
    )
    bisect.add_argument("cell", metavar="CELL_ID", help="the id of the test to run")
    bisect.add_argument("pytest_options", nargs=argparse.REMAINDER, help="passed on to pytest")
    report.set_defaults(command=_report)
    history.set_defaults(command=_history)
    update.set_defaults(command=_update)
    bisect.set_defaults(command=_bisect)
    return parser


if __name__ == "__main__":
    sys.exit(main())
