"""einsum: an equation, turned into views around one batched product."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilefuse.fusion.index.expr import ONE, Expr
from tilefuse.fusion.ir.nodes import View
from tilefuse.fusion.ir.tensor import TensorView
from tilefuse.fusion.ops import build, products, reductions, views
from tilefuse.fusion.ops.context import error, op

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Labelled:
    """A tensor with a different label on each axis."""

    tensor: TensorView
    labels: Sequence[str]

    def ordered(self, labels: Sequence[str]) -> TensorView:
        return views.permute(self.tensor, [self.labels.index(label) for label in labels])

    def summed_to(self, wanted: Collection[str]) -> _Labelled:
        dims = [d for d, label in enumerate(self.labels) if label not in wanted]
        if not dims:
            return self
        total = reductions.sum(self.tensor, dims, dtype=self.tensor.dtype)
        return _Labelled(total, [label for label in self.labels if label in wanted])


def _parse(term: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise error(f"the term {term!r} may hold only letters and one '...'.")
    return match[1], match[2] is not None, match[3]


def _ellipsis(rank: int) -> list[str]:
    """Labels for the axes under '...', counted from the right, as they broadcast."""
    return [f"...[{d}]" for d in range(-rank, 0)]


def _input_labels(term: str, x: TensorView) -> list[str]:
    before, has_ellipsis, after = _parse(term)
    rest = build.tensor(x).ndim - len(before + after)
    if rest < 0 or (rest > 0 and not has_ellipsis):
        raise error(
            f"the term {term!r} names {len(before + after)} axes, but its operand is {build.show(x.extents)}."
        )
    return [*before, *_ellipsis(rest), *after]


def _output_labels(term: str | None, inputs: Sequence[Sequence[str]]) -> list[str]:
    counts = Counter(label for labels in inputs for label in labels)
    ellipsis = _ellipsis(sum(not label.isalpha() for label in counts))
    if term is None:
        return [
            *ellipsis,
            *sorted(label for label, count in counts.items() if count == 1 and label.isalpha()),
        ]
    before, has_ellipsis, after = _parse(term)
    for label, count in Counter(before + after).items():
        if count > 1 or label not in counts:
            raise error(f"the output label {label!r} must occur once in the output, and in some operand.")
    return [*before, *(ellipsis if has_ellipsis else []), *after]


def _label_sizes(operands: Sequence[TensorView], inputs: Sequence[Sequence[str]]) -> dict[str, Expr]:
    sizes = build.sizes()
    found: dict[str, Expr] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, extent in zip(labels, x.extents, strict=True):
            diagonal, other = x.extents[labels.index(label)], found.get(label, ONE)
            for size in [diagonal] if other == 1 or extent == 1 else [diagonal, other]:
                if not sizes.unify(size, extent):
                    raise error(
                        f"the label {label!r} has size {sizes.show(size)} and also {sizes.show(extent)}."
                    )
            if other == 1:
                found[label] = extent
    return found


def _simplified(x: TensorView, labels: Sequence[str], size: dict[str, Expr]) -> _Labelled:
    """The diagonal of a repeated label, without the axes that only broadcast."""
    pairs = zip(labels, x.extents, strict=True)
    kept = list(dict.fromkeys(label for label, extent in pairs if extent != 1 or size[label] == 1))
    shape = tuple(build.sizes().resolve(size[label]) for label in kept)
    if shape != build.extents(x):
        x = build.arrange(View, x, shape, [kept.index(label) if label in kept else None for label in labels])
    return _Labelled(x, kept)


def _contract(a: _Labelled, b: _Labelled, wanted: Sequence[str], size: dict[str, Expr]) -> _Labelled:
    dtype = products.product_type(a.tensor, b.tensor)
    alone = set(a.labels).symmetric_difference(b.labels).difference(wanted)
    inner = [label for label in a.labels if label in b.labels and label not in wanted]
    if alone or not inner:  # these steps are no MmaOp, and would wrap in a narrow integer
        a, b = (_Labelled(build.convert(x.tensor, dtype), x.labels) for x in (a, b))
    a, b = a.summed_to({*wanted, *b.labels}), b.summed_to({*wanted, *a.labels})
    batch = [label for label in wanted if label in a.labels and label in b.labels]
    # Each operand keeps its own order, so that its merged axes are likely to be contiguous.
    rows, columns = ([label for label in x.labels if label not in batch + inner] for x in (a, b))
    labels = batch + rows + columns
    if not inner:
        left = views.broadcast(a.ordered(batch + rows), [label in columns for label in labels])
        right = views.broadcast(b.ordered(batch + columns), [label in rows for label in labels])
        return _Labelled(left * right, labels)
    left, right = (
        views.merge_axes(x.ordered(batch + own + inner), [*[1] * len(batch), len(own), len(inner)])
        for x, own in ((a, rows), (b, columns))
    )
    product = build.convert(products.batched_product(left, right, b_is_transposed=True), dtype)
    groups = [*([label] for label in batch), rows, columns]
    return _Labelled(
        views.split_axes(product, [[size[label] for label in group] for group in groups]), labels
    )


@op
def einsum(equation: str, *operands: TensorView | Sequence[TensorView]) -> TensorView:
    """Einstein summation. Operands are multiplied from left to right."""
    if not isinstance(equation, str):
        raise error(f'the first argument must be an equation such as "mk,nk->mn", but it is {equation!r}.')
    tensors = [build.tensor(x) for x in (build.as_tuple(operands[0]) if len(operands) == 1 else operands)]
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise error(
            f"the equation {equation!r} has {len(terms)} terms, but there are {len(tensors)} operands."
        )
    inputs = [_input_labels(term, x) for term, x in zip(terms, tensors, strict=True)]
    output = _output_labels(right if arrow else None, inputs)
    size = _label_sizes(tensors, inputs)
    for x in tensors:
        products.product_type(tensors[0], x)  # refuses mixed dtypes
    result, *rest = (_simplified(x, labels, size) for x, labels in zip(tensors, inputs, strict=True))
    for i, factor in enumerate(rest):
        wanted = list(dict.fromkeys([*output, *(label for later in rest[i + 1 :] for label in later.labels)]))
        if i > 0:  # the product so far may be wider than the operands
            factor = _Labelled(build.convert(factor.tensor, result.tensor.dtype), factor.labels)
        result = _contract(result, factor, wanted, size)
    return result.summed_to(output).ordered(output)
