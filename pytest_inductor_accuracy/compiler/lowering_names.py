"""The private names through which the kernel check reads a graph while Inductor lowers it."""

# ruff: noqa: F401
from torch._inductor import codecache, config, dependencies, ir
from torch._inductor.codegen.wrapper import LineContext, pexpr  # type: ignore[attr-defined]
from torch._inductor.graph import GraphLowering, SubgraphLowering
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.pattern_matcher import Match
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
