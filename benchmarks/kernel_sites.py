"""Finds the kernel calls of a generated wrapper, by reading it as text."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

KERNEL_DEFINITION = re.compile(r"\n(?=\w+ = async_compile)")
_TRITON = "triton_"
# In a subgraph, a buffer's name starts with that of the function.
_BUFFER = r"(?:\w+_)?buf\d+"
_RENAMING = re.compile(rf"(\w+) = (?:reinterpret_tensor\()?({_BUFFER})(?:,|$)")
_EXTERNAL = re.compile(r"extern_kernels\.\w+|torch\.ops\.[\w.]+|aten\.[\w.]+")
_NAMESPACE = re.compile(r"torch\.ops\.(\w+)\.")
_OF_TORCH = re.compile(r"aten|prims|higher_order|inductor|mkl|mkldnn|onednn|_?quantized\w*")
_COLLECTIVE = re.compile(r"_?c10d\w*|_dtensor|symm_mem")
_DRAW = re.compile(
    r"\baten\.(rand\w*|bernoulli|binomial|cauchy|exponential|geometric|log_normal|multinomial"
    r"|normal\w*|poisson|uniform)_?\."
)


@dataclass(frozen=True)
class Site:
    """One kernel call of a wrapper, and Python for each of its results that is used later."""

    file: str
    line: int
    kernel: str
    results: tuple[str, ...]
    backward: bool

    @property
    def is_tritons(self) -> bool:
        return self.kernel.startswith(_TRITON)

    @property
    def called(self) -> str:
        return self.kernel + ".run" * self.is_tritons


def find_sites(file: str, source: str, backward: bool) -> Iterator[Site]:
    """Leaves out custom operators, collectives and draws, whose values are not the compiler's."""
    for function in ast.walk(ast.parse(source)):
        if not _is_a_graph(function):
            continue
        assert isinstance(function, ast.FunctionDef)
        body = list(_flattened(function.body))
        texts = [ast.unparse(statement) for statement in body]
        in_place = _updated_in_place(source, texts)
        for index, statement in enumerate(body):
            call = getattr(statement, "value", None)
            if not isinstance(call, ast.Call):
                continue
            kernel = ast.unparse(call.func).removesuffix(".run")
            is_used = functools.partial(
                _is_used, later=texts[index + 1 :], earlier=texts[:index], in_place=in_place
            )
            if kernel.startswith("cpp_"):
                results = list(filter(is_used, _written_by_cpp(call, source)))
            elif kernel.startswith(_TRITON):
                results = list(filter(is_used, _written_by_triton(kernel, call, source)))
            elif _EXTERNAL.fullmatch(kernel) and _is_the_compilers(call):
                results = _external_results(statement, call, texts, is_used)
            else:
                continue
            if results:
                yield Site(file, statement.lineno, kernel, tuple(dict.fromkeys(results)), backward)


def is_custom_operator(kernel: str) -> bool:
    space = _NAMESPACE.match(kernel)
    return bool(space and not _OF_TORCH.fullmatch(space[1]) and not _COLLECTIVE.fullmatch(space[1]))


def count_custom_calls(source: str) -> int:
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return sum(is_custom_operator(ast.unparse(call.func)) for call in calls)


def _is_a_graph(node: ast.AST) -> bool:
    """The function of a subgraph takes one list, as the wrapper's `call` does."""
    if not isinstance(node, ast.FunctionDef):
        return False
    return node.name == "call" or [each.arg for each in node.args.args] == ["args"]


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A GPU's kernels are called inside a `with`."""
    for statement in body:
        yield from _flattened(statement.body) if isinstance(statement, ast.With) else [statement]


def _is_the_compilers(call: ast.Call) -> bool:
    space = _NAMESPACE.match(ast.unparse(call.func))
    # The search covers the arguments, since `run_with_rng_state` is given its operator as one.
    return (not space or bool(_OF_TORCH.fullmatch(space[1]))) and not _DRAW.search(
        ast.unparse(call)
    )


def _written_by_cpp(call: ast.Call, source: str) -> list[str]:
    kernel = ast.unparse(call.func)
    signature = re.search(rf"^{kernel} = async_compile\.\w+\((\[.*?\])", source, re.M)
    types = ast.literal_eval(signature[1]) if signature else []
    arguments = zip(map(ast.unparse, call.args), types, strict=True)
    return [argument for argument, kind in arguments if "*" in kind and "const" not in kind]


def _written_by_triton(kernel: str, call: ast.Call, source: str) -> list[str]:
    signature = re.search(rf"^def {kernel}\((.*)\):", source, re.M)
    arguments = zip(
        map(ast.unparse, call.args), (signature[1] if signature else "").split(", "), strict=False
    )
    return [argument for argument, name in arguments if "out_ptr" in name or name == "ws_ptr"]


def _external_results(
    statement: ast.stmt, call: ast.Call, texts: list[str], is_used: Callable[[str], bool]
) -> list[str]:
    text = ast.unparse(call)
    # With this fusion, oneDNN adds its result to one of its arguments, and returns that.
    if text.startswith("torch.ops.onednn.") and "'sum'" in text:
        return ["returned"]
    if not isinstance(statement, ast.Assign):
        outs = [each.value for each in call.keywords if each.arg == "out"]
        return [ast.unparse((outs or call.args)[0])]
    whole = ast.unparse(statement.targets[0])
    members = re.findall(rf"^(\w+) = {whole}((?:\[\d+\])+)$", "\n".join(texts), re.M)
    drawn = _drawn_members(text)
    return [
        f"returned{pick}"
        for name, pick in members or [(whole, "")]
        if pick not in drawn and is_used(name)
    ]


def _drawn_members(call: str) -> set[str]:
    """Where a call returns the state of the generator, or the mask of a dropout."""
    saves_state = ".run_and_save_rng_state(" in call
    drawn = {"[0]"} if saves_state else set()
    if "aten.native_dropout.default" in call:
        drawn.add("[1][1]" if saves_state else "[1]")
    return drawn


def _is_used(name: str, later: list[str], earlier: list[str], in_place: set[str]) -> bool:
    """Whether it is an input, a slice of a concatenation, or is read by a later statement."""
    made = next((text for text in earlier if text.startswith(f"{name} = ")), "")
    whole = _RENAMING.match(made)
    if not re.fullmatch(_BUFFER, name) or (whole and f"del {whole[2]}" not in earlier):
        return True
    for text in filter(re.compile(rf"\b{name}\b").search, later):
        if _DRAW.search(text) and re.search(rf"_\.\w+\({name}\b", text):
            return False  # A draw fills it before anything reads it.
        renamed = _RENAMING.match(text)
        if renamed[1] in in_place if renamed else not text.startswith(("del ", "assert_")):
            return True
    return False


def _updated_in_place(source: str, texts: list[str]) -> set[str]:
    """The buffers that a generated kernel updates when it first gets them. It takes those first."""
    counts = {
        piece.partition(" ")[0]: len(set(re.findall(r"in_out_ptr\d+", piece)))
        for piece in KERNEL_DEFINITION.split(source)
    }
    calls = (text.removesuffix(")").partition("(") for text in texts)
    return {
        name
        for kernel, _, args in calls
        for name in args.split(", ")[: counts.get(kernel.removesuffix(".run"), 0)]
    }
