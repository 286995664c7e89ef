"""Declares the options. Each is `--inductor-NAME`, `--NAME` if that is free, and an ini key."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from ..core.configuration import AXIS_CHOICES, AXIS_DEFAULTS
from ..core.suites import SUITES


@dataclass(frozen=True)
class Option:
    name: str
    # None for a switch.
    metavar: str | None
    help: str

    @property
    def key(self) -> str:
        """The option's name in the ini file and for `config.getoption`."""
        return "inductor_" + self.name.removeprefix("inductor-").replace("-", "_")

    @property
    def long_flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def declare(self, group: pytest.OptionGroup, flag: str, help: str) -> None:
        kind: dict[str, Any] = {"action": "append", "metavar": self.metavar}
        if self.metavar is None:
            kind = {"action": "store_true"}
        group.addoption(flag, dest=self.key, default=None, help=help, **kind)


_AXIS_REMARKS = {
    "dtype": "; fp32, bf16 and fp16 work too. as_given casts nothing, is for your own models, "
    "and is not part of all",
    "wrapper": "; these are Inductor's Python wrapper, its C++ wrapper and AOTInductor",
    "device": "; or any other type that torch knows, such as mps, which is not part of all",
}

OPTIONS = (
    Option(
        "suite",
        "LIST",
        f"{', '.join(SUITES)} (default: all, which leaves out operators); timm_models means timm",
    ),
    Option("model", "LIST", "exact names; with --suite, any timm name or transformers class"),
    *(
        Option(
            axis,
            "LIST",
            f"{', '.join(values)} or all{_AXIS_REMARKS.get(axis, '')} "
            f"(default: {','.join(AXIS_DEFAULTS[axis])})",
        )
        for axis, values in AXIS_CHOICES.items()
    ),
    Option("freezing", None, "let Inductor treat the weights as constants"),
    Option("max-autotune", None, 'compile as with mode="max-autotune-no-cudagraphs"'),
    Option("cudagraphs", None, "run under CUDA graphs"),
    Option("channels-last", None, "make 4-D and 5-D inputs and weights channels last"),
    Option("pretrained", None, "load real weights, from the hub or a folder"),
    Option("threads", "N", "single, a number, or multiple (default): one per core, at least 2"),
    Option("batch-size", "N", "the batch size of a built-in model's first call"),
    Option("backend", "NAME", "a registered backend, or module:function (default: inductor)"),
    Option("scale", "SCALE", "full, or small for few blocks and small inputs (default: full)"),
    Option("protocol", "NAME", "strict, or upstream for benchmarks/dynamo's (default: strict)"),
    Option("fullgraph", None, "make any graph break a fail_to_run"),
    Option("export", None, "check torch.export alone, with no compiler behind it"),
    Option("kv-cache", None, "let built-in language models decode from a static cache"),
    Option("optimizer", "NAME", "sgd or adamw: built-in models take three compiled steps"),
    Option("explore", None, "also try other sizes, layouts, values and orders of calls"),
    Option("bitwise", "LIST", "also compare bit for bit: rerun, warm, batch, eager or all"),
    Option("emulate", "DEVICE", "cuda: run Inductor's Triton kernels for an H100 on the CPU"),
    Option(
        "inductor-config",
        "KEY=VALUE",
        "set torch._inductor.config.KEY to a Python literal or to text; may be repeated",
    ),
    Option(
        "torch-config",
        "PATH.KEY=VALUE",
        "set a key of any config module of torch, as in `_dynamo.config.compiled_autograd=True`, "
        "while the model is built and in every run, backward passes too; may be repeated",
    ),
    Option("watch-compiled", None, "check the kernels that the project's own tests compile"),
    Option("seed", "N", "the seed of weights and inputs (default: 1337)"),
    Option("expected-dir", "DIR", "a folder of expected statuses; if repeated, later ones win"),
    Option("update-expected", None, "record this run's statuses in the last expected folder"),
    Option("graph-breaks", "HOW", "when a row's counts change: strict (default), warn or ignore"),
    Option("results-dir", "DIR", "where results go (default: a new one in accuracy-results/)"),
    Option("resume", None, "continue the newest results, or those in --results-dir"),
    Option("cell-timeout", "SECONDS", "the time limit of one test, from its start (default: 3600)"),
    Option("cold", None, "start with empty caches"),
    Option("stock-build", None, "use Inductor's own, slower C++ build: one kernel at a time"),
    Option("no-kernel-check", None, "compare only end to end, not each kernel and rewrite"),
    Option("shard", "I/N", "run the I-th of N parts of equal cost, counted from 1"),
    Option("baseline", "DIR", "earlier results, or upstream's result CSVs, to compare with"),
    Option("footprints", None, "record which lines of torch's compiler each cell runs"),
    Option("changed", "DIFF", "run the cells that reach this diff of pytorch; needs --baseline"),
    Option("budget", "TIME", "run the cells that cover most within this sum of times, such as 30m"),
    Option("confirm", "N", "rerun each unexpected result N times, and call it steady or flaky"),
    Option("diagnose", None, "cut each unexpected failure down to a script, and find its stage"),
    Option("diagnose-timeout", "SECONDS", "the time limit of one diagnosis (default: 900)"),
    *(
        Option(suite.checkout_option, "DIR", f"a checkout of {suite.checkout.repository}")
        for suite in SUITES.values()
        if suite.checkout
    ),
)

_GROUP = "inductor-accuracy"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup(_GROUP, "accuracy of torch.compile")
    for option in OPTIONS:
        alias = "" if option.long_flag == f"--{option.name}" else f"(or --{option.name}) "
        option.declare(group, option.long_flag, alias + option.help)
        kind: Any = "string" if option.metavar else "bool"
        parser.addini(option.key, option.help, kind, default=None)


def add_typed_aliases(parser: pytest.Parser, args: Sequence[str]) -> list[str]:
    """Declare the short flags that the user typed. Return those that another plugin already owns.

    Declaring `--device` up front would crash every project whose conftest declares it too, because
    pytest cannot resolve conflicting options: https://github.com/pytest-dev/pytest/issues/12915
    """
    typed = {arg.partition("=")[0] for arg in args}
    taken = []
    for option in OPTIONS:
        flag = f"--{option.name}"
        if flag in typed and flag != option.long_flag:
            if _is_free(flag, parser, args):
                option.declare(parser.getgroup(_GROUP), flag, argparse.SUPPRESS)
            else:
                taken.append(flag)
    return taken


def _is_free(flag: str, parser: pytest.Parser, args: Sequence[str]) -> bool:
    """Before pytest 9, declaring a flag twice raises only later, so ask the parser first."""
    try:
        return flag in parser.parse_known_and_unknown_args([flag, *args])[1]
    except pytest.UsageError:  # Another plugin declares the flag, and it requires a value.
        return False
