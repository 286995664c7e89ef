"""Finds which value of the graph each of Inductor's buffers holds."""

import contextlib
import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from ...compiler.lowering_names import ir
from ..graph_plan import WITHOUT_BIAS, Fold, Holder
from .formulas import Formulas
from .partials import folds_among


@dataclass(frozen=True)
class _Lowered:
    """What a value was when its node had just been lowered. Inductor later refills its boxes."""

    tensor: ir.IRNode
    # How many of Inductor's operations there were by then.
    moment: int


class Holders:
    """Call `note` as each node is lowered, `settle` before scheduling, and `find` afterwards."""

    def __init__(
        self, graph: Any, biased: Container[str], print_size: Callable[[Any], str]
    ) -> None:
        """`biased` has the values whose bias Inductor may add in a later kernel."""
        self._graph = graph
        self._biased = biased
        self._print_size = print_size
        self._formulas = Formulas()
        self._lowered: dict[str, _Lowered] = {}
        # For each buffer, the value during whose lowering it was made, and that one's inputs.
        self._makers: dict[str, list[str]] = {}
        self._buffers_seen = 0
        # The values whose lowerings sort whole rows. They may be only a part of those, as in topk.
        self._sorted: set[str] = set()
        # By the first of some partial results: their folds, each with the buffer of its value.
        self._folds: dict[str, list[tuple[Fold, str]]] = defaultdict(list)
        # The values that are picked out of each tuple, such as the two results of var_mean.
        self._members: dict[str, list[str]] = defaultdict(list)
        self._stored: dict[int, ir.ComputedBuffer] = {}
        self._found: dict[str, Holder | None] = {}
        # For each buffer that is changed in place: when, and the name of its new content.
        self._changes: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self.buffer_of: dict[str, str] = {}
        # For a content, the values after its holder's that were lowered to it too.
        self.later_names: dict[str, list[str]] = defaultdict(list)

    def operators_called(self) -> list[Any]:
        """By the buffers that have been made since the last `note`."""
        fresh = self._graph.buffers[self._buffers_seen :]
        return [buffer.op_overload for buffer in fresh if isinstance(buffer, ir.ExternKernel)]

    def note(self, node: fx.Node, inputs: Iterable[str], values: dict[str, Any]) -> None:
        if node.target is operator.getitem:
            self._members[whole := node.all_input_nodes[0].name] += values
            self._sorted.update(values if whole in self._sorted else ())
        for buffer in self._graph.buffers[self._buffers_seen :]:
            self._makers[buffer.name] = [node.name, *inputs]
            if isinstance(getattr(buffer, "data", None), ir.Sort):
                self._sorted.add(node.name)
        for fold, whole in folds_among(self._graph.buffers[self._buffers_seen :]):
            self._folds[fold.parts[0]].append((fold, whole))
        self._buffers_seen = len(self._graph.buffers)
        for name, tensor in values.items():
            while isinstance(tensor, ir.MutableBox):
                tensor = tensor.data
            if isinstance(tensor, ir.Buffer | ir.Loops | ir.BaseView):
                self._lowered[name] = _Lowered(tensor, len(self._graph.operations))

    def settle(self) -> None:
        for moment, operation in enumerate(self._graph.operations):
            for output in operation.get_outputs():
                for changed in output.get_mutation_names():
                    buffer = self.buffer_of.get(changed, changed)
                    self.buffer_of[output.get_name()] = buffer
                    self._changes[buffer].append((moment, output.get_name()))
        computed = [each for each in self._graph.buffers if isinstance(each, ir.ComputedBuffer)]
        self._stored = {id(buffer.data): buffer for buffer in computed}
        # An input that is also an output may have been lowered to a copy in another layout.
        self._found = {n: Holder(n, n) for n in self._graph.graph_inputs if n in self._lowered}
        for name, lowered in self._lowered.items():
            buffer = self._stored.get(id(lowered.tensor), lowered.tensor)
            if isinstance(buffer, ir.Buffer) and buffer.name and buffer.name not in self.buffer_of:
                content = self._content_at(buffer.name, lowered.moment)
                # Later nodes with the same buffer did nothing. If that is wrong, it should show.
                if self._found.setdefault(content, Holder(name, content)) != Holder(name, content):
                    self.later_names[content].append(name)

    def maker_of(self, buffer: str) -> str | None:
        """The value during whose lowering the buffer was made."""
        return self._makers[buffer][0] if buffer in self._makers else None

    def find(self, content: str) -> Holder | None:
        if content not in self._found:
            self._found[content] = None  # Two buffers may each look like a copy of the other.
            self._found[content] = self._search(content)
        return self._found[content]

    def find_folded(self, content: str) -> list[Holder]:
        """The values of which it has the first partial results."""
        wholes = ((fold, self.find(whole)) for fold, whole in self._folds.get(content, ()))
        return [Holder(h.value, content, None, h.divisor, fold=fold) for fold, h in wholes if h]

    def slices(self) -> dict[str, tuple[str, str]]:
        """For each buffer that is a slice of a concatenation: that one, and the slice's layout."""
        slices = {}
        for whole in (each for each in self._graph.buffers if isinstance(each, ir.ConcatKernel)):
            for name in map(whole.input_name, range(len(whole.inputs))):
                if isinstance(own := self._graph.get_buffer(name).layout, ir.NonOwningLayout):
                    place = own.view.get_layout()
                    layout = self._print_layout(place.size, place.stride, place.offset)
                    slices[name] = whole.get_name(), layout
        return slices

    def _search(self, content: str) -> Holder | None:
        if content not in self._makers:
            return None
        maker = self._makers[content][0]
        # Not every tensor has a formula. An external kernel's tuple of results has none.
        with contextlib.suppress(NotImplementedError):
            if content in self.buffer_of:  # A kernel may add its result to one of its inputs.
                return self._as_multiple(content, [maker])
            return (
                self._as_copy(content, self._makers[content])
                or self._as_multiple(content, [maker, *self._members[maker]])
                or self._as_multiple(
                    content, (x for x in self._makers[content] if x in self._sorted)
                )
                or (self._as_multiple(content, [maker], True) if maker in self._biased else None)
            )
        return None

    def _content_at(self, buffer: str, moment: int) -> str:
        return [buffer, *(name for when, name in self._changes.get(buffer, ()) if when < moment)][
            -1
        ]

    def _is_first(self, buffer: str, name: str) -> bool:
        """Whether the value was made while the buffer still had its first content."""
        return self._content_at(buffer, self._lowered[name].moment) == buffer

    def _forms(self, names: Iterable[str]) -> Iterator[tuple[str, ir.IRNode]]:
        """Each way in which a kernel may get these values: by a load, or by computing them."""
        for name in filter(self._lowered.__contains__, names):
            tensor = self._lowered[name].tensor
            stored = self._stored.get(id(tensor), tensor)
            base = _base_of(stored)
            is_changed = isinstance(base, ir.Buffer) and not self._is_first(base.get_name(), name)
            if is_changed and stored is base:
                continue
            if not isinstance(stored, ir.Loops):
                yield name, stored
            # A buffer's formula gives its first content, also through a view.
            if not is_changed and (formula := _formula_of(stored)) is not None:
                yield name, formula

    def _as_copy(self, content: str, candidates: Iterable[str]) -> Holder | None:
        """A copy in another layout, a slice of a concatenation, or the start of a scatter."""
        buffer = self._graph.name_to_buffer[content]
        copy = getattr(buffer, "data", None)
        if not isinstance(copy, ir.Pointwise):
            return None
        wanted = self._formulas.number_of(copy)
        narrower = self._formulas.before_widening(wanted)

        def is_copy_of(form: ir.IRNode) -> bool:
            same_size = list(form.get_size()) == list(copy.get_size())
            # The lowering of cumsum widens integers first, which changes no value.
            others = [] if form.get_dtype().is_floating_point else [narrower]
            return same_size and self._formulas.number_of(form) in (wanted, *others)

        for name, form in self._forms(candidates):
            if is_copy_of(form):
                return Holder(name, content)
        # A linear layer's lowering flattens its input, which may take a copy.
        may_be_flat = buffer.get_layout().is_contiguous() and copy.get_numel() != 0
        for name, form in self._forms(candidates) if may_be_flat else ():
            sizes, flat = form.get_size(), copy.get_size()
            if self._graph.sizevars.statically_known_equals(form.get_numel(), copy.get_numel()):
                reindex = ir.View.dynamic_reshape_indexer(sizes, flat)
                if is_copy_of(ir.View(data=form, size=flat, reindex=reindex)):
                    strides = ir.FlexibleLayout.contiguous_strides(sizes)
                    return Holder(name, content, self._print_layout(sizes, strides, 0))
        # One lowering may copy a copy.
        multiple = self._formulas.as_multiple(copy)
        source = self._graph.name_to_buffer.get(multiple.buffer) if multiple else None
        if source is not None and source.get_name() not in self._changes and is_copy_of(source):
            held = self.find(source.get_name())
            return Holder(held.value, content) if held and held.layout is None else None
        return None

    def _as_multiple(
        self, content: str, candidates: Iterable[str], but_for_bias: bool = False
    ) -> Holder | None:
        """A value that is a view or a copy of the buffer, or a mean of which it is the sum."""
        buffer = self.buffer_of.get(content, content)
        stored, equal = self._graph.get_buffer(buffer), self._graph.sizevars.statically_known_equals
        for name, form in self._forms(candidates):
            if not (name in self._sorted or equal(form.get_numel(), stored.get_numel())):
                continue
            multiple = self._formulas.as_multiple(form, but_for_bias)
            is_then = self._content_at(buffer, self._lowered[name].moment) == content
            if multiple and multiple.buffer == buffer and is_then:
                layout = self._print_layout(*multiple.layout)
                divisor = None if multiple.divisor == 1 else self._print_size(multiple.divisor)
                value = name + WITHOUT_BIAS * but_for_bias
                return Holder(value, content, layout, divisor, multiple.is_widened)
        return None

    def _print_layout(self, sizes: Iterable[Any], strides: Iterable[Any], offset: Any) -> str:
        listed = (f"[{', '.join(map(self._print_size, part))}]" for part in (sizes, strides))
        return ", ".join([*listed, self._print_size(offset)])


def _base_of(tensor: Any) -> Any:
    return _base_of(tensor.data) if isinstance(tensor, ir.MutableBox | ir.BaseView) else tensor


def _formula_of(tensor: Any) -> ir.IRNode | None:
    """The tensor as it was computed element by element, before Inductor chose to store it."""
    if isinstance(tensor, ir.MutableBox | ir.ComputedBuffer):
        return _formula_of(tensor.data)
    if isinstance(tensor, ir.BaseView) and not isinstance(tensor, ir.ReinterpretView):
        inner = _formula_of(tensor.data)
        return None if inner is None else dataclasses.replace(tensor, data=inner)
    return (
        tensor if isinstance(tensor, ir.Pointwise) and not isinstance(tensor, ir.Scatter) else None
    )
