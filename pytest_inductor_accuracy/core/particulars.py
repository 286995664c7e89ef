"""Removes from a failure's text what differs between two failures of one cause."""

import functools
import re

_PARTICULARS = [
    (re.compile(r"(?<![\w/:.])(?:[A-Za-z]:)?(?:[/\\][\w.@+-]+){2,}"), "<path>"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b|\b(?=[a-z]*\d)[a-z0-9]{24,}\b"), "<id>"),
    (re.compile(r"\b(?:cpp|triton)_(?:\w{3}_)?fused\w*"), "<kernel>"),
    (re.compile(r"\b(buf|op|tmp|arg|primals_|in_ptr|out_ptr|[suix])\d+(?:_\d+)?\b"), r"\1N"),
    (re.compile(r"(?<=[a-z])_\d+\b"), ""),  # As in convolution_12.
    (re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)|\binf\b|\bnan\b"), "N"),
    (re.compile(r"([(\[])(?:[su]?N(?:\*[su]?N)*,? ?)+([)\]])"), r"\1N\2"),
]
_TENSOR = re.compile(r"^(output|inputs|model)\S*")
_TENSOR_KINDS = {"output": "an output", "inputs": "an input", "model": "the model's state"}


@functools.lru_cache(maxsize=4096)
def without_particulars(text: str) -> str:
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    return text


def with_kind_of_tensor(text: str) -> str:
    """Replaces the path of a tensor, at the start of the text, by what kind of tensor it is."""

    def kind(name: re.Match[str]) -> str:
        gradient = name[0].endswith(".grad") or "gradients" in name[0]
        return "a gradient" if gradient else _TENSOR_KINDS[name[1]]

    return _TENSOR.sub(kind, text)
