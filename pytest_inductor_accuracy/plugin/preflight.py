"""Raises one error before the run for a problem that would otherwise fail every cell in turn."""

import dataclasses
from collections.abc import Sequence

from .. import catalog
from ..core.cell import Cell
from ..core.claim import Claim
from ..core.configuration import Configuration
from ..core.device_types import DEVICE_TYPES, HOST, device_type
from ..core.errors import InputError
from ..core.suites import SUITES
from .runner import Runner


def check_device_names(runner: Runner, cells: Sequence[Cell]) -> None:
    """It starts torch only for a name that is not well known."""
    for kind in sorted({cell.config.device for cell in cells} - DEVICE_TYPES.keys()):
        if (described := runner.machine.describe(kind)).get("unknown"):
            raise InputError(f"--device: {described['absent']}")


def check_machine(runner: Runner, cells: Sequence[Cell]) -> None:
    outdated = [_why_library_is_too_old(cell) for cell in cells]
    if all(outdated):
        raise InputError(outdated[0])
    compiled = {cell.config for cell in cells if cell.config.uses_inductor}
    in_cpp = (config for config in compiled if not config.compiles_for_accelerator)
    if wrappers := sorted({config.wrapper for config in in_cpp}):
        runner.machine.start_precompiling(wrappers)
    devices = {kind: runner.machine.describe(kind) for kind in {c.config.device for c in cells}}
    runnable = [cell for cell in cells if "absent" not in devices[cell.config.device]]
    _check_options(runner, sorted({cell.config.backend for cell in runnable} - {"inductor"}))
    for cell in runnable:
        runner.expectation(cell, devices[cell.config.device]["platform"])
    compiled = {config for config in compiled if "absent" not in devices[config.device]}
    for config in compiled:
        builds_cpp = config.device == HOST.name or config.wrapper != "default"
        if builds_cpp and (problem := devices[config.device]["compiler_problem"]):
            raise InputError(problem)
    _check_toolchains(runner, [c for c in compiled if device_type(c.device).is_accelerator])
    _prove_the_check(runner, runnable)


def _prove_the_check(runner: Runner, cells: Sequence[Cell]) -> None:
    for claim in sorted({Claim.of(cell.config, runner.settings.kernel_check) for cell in cells}):
        if problem := runner.machine.why_check_does_not_work(claim):
            without = dataclasses.replace(claim, checks_kernels=False)
            if claim.checks_kernels and not runner.machine.why_check_does_not_work(without):
                problem += ". With --no-kernel-check, cells are compared end to end only"
            raise InputError(problem)


def _check_options(runner: Runner, backends: list[str]) -> None:
    keys, by_path = list(runner.settings.inductor_config), runner.settings.torch_config
    if (keys or by_path or backends) and (
        problem := runner.machine.ask(
            "find_option_problem", config_keys=keys, torch_config=by_path, backends=backends
        )
    ):
        raise InputError(problem)


def _check_toolchains(runner: Runner, configs: Sequence[Configuration]) -> None:
    settings = runner.settings.inductor_config
    # In reverse order, the default wrapper goes first. The others need all that it needs.
    for kind, wrapper in sorted({(c.device, c.wrapper) for c in configs}, reverse=True):
        probe = {"kind": kind, "wrapper": wrapper, "inductor_config": settings}
        if problem := runner.machine.ask("why_nothing_compiles", kind, **probe):
            raise InputError(problem)


def _why_library_is_too_old(cell: Cell) -> str | None:
    # A checkout's own code may run with a library that is too old for our recipes.
    if not cell.built_in or SUITES[cell.suite].checkout:
        return None
    return catalog.why_too_old(catalog.recipe(cell.suite, cell.model).library)
