"""A wrapper's function beside its plan, and the values of that plan's expressions in it."""

import functools
import math
import re
from types import ModuleType
from typing import Any

import torch

from ..graph_plan import GraphPlan, Step
from ..wrapper import Scope


class Graph:
    """A loaded wrapper with its plan, and when each of its buffers is needed last."""

    def __init__(self, module: ModuleType, plan: GraphPlan) -> None:
        self.module = module
        self.plan = plan
        self.last_read = {c: index for index, step in enumerate(plan.steps) for c in step.reads}
        self.last_read |= dict.fromkeys(plan.lasting, len(plan.steps))
        self.last_carried = {
            h: index for index, step in enumerate(plan.steps) for h in step.carried
        }
        self.writers = {content: step for step in plan.steps for content in step.writes}
        # The operations that call subgraphs.
        self.callers = {caller.name for _, caller in plan.subgraphs()}
        checked = {c for step in plan.steps for holder in step.results for c in holder.contents}
        self.unchecked = self.writers.keys() - checked

    @functools.cached_property
    def _names(self) -> dict[str, Any]:
        """For a plan's expressions. A wrapper imports only the modules that its own code uses."""
        return {"math": math, "torch": torch, **vars(self.module)}

    def evaluate(self, expression: str, scope: Scope) -> Any:
        return eval(_compiled(expression), self._names, scope)

    def finish_again(self, step: Step, scope: Scope) -> Scope:
        """The scope as it would be, had the step made its results from its workspace just now."""
        changed = dict(scope)
        exec("\n".join(step.finishing), self._names, changed)
        return changed

    def named_in(self, step: Step, scope: Scope) -> dict[str, Any]:
        """The variables in the step's statements, with any constants that the module holds."""
        module = vars(self.module)
        words = _words(step.statements)
        constants = {w: module[w] for w in words if isinstance(module.get(w), torch.Tensor)}
        return constants | {word: scope[word] for word in words if word in scope}


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> Any:
    return compile(expression, "<plan>", "eval")


def _words(statements: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*", " ".join(statements))))
