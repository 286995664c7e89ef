"""Reads from a node of the final graph where in the model it came from."""

import re

from torch import fx

from ..graph_plan import Origin

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in [^\n]*(?:\n +(?!File ")(\S[^\n]*))?')
_TORCHS_OWN_LAYERS = re.compile(r"[/\\]torch[/\\]")


def origin_of(node: fx.Node) -> Origin:
    modules = list(
        (node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values()
    )
    path = re.sub(r"^(getattr\()*L\[('args'\]\[\d+|'\w+')\]", "", modules[-1][0]) if modules else ""
    words = [word for word in re.findall(r"\w+", path) if word != "_modules"]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    # The model's own line says more than the line within nn.Linear that it led to.
    frames = [frame for frame in frames if not _TORCHS_OWN_LAYERS.search(frame[0])] or frames
    line = "{}:{}: {}".format(*frames[-1]).removesuffix(": ") if frames else ""
    source = node.meta.get("original_aten") or node.target
    name = str(getattr(source, "overloadpacket", ""))
    return Origin(name, ".".join(words), line)
