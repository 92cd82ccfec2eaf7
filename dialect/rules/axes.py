"""The table of axes: for each op, how the dimensions of its result and its operands correspond.

A *label* says which axis of the problem a dimension runs along, and at what granularity. The
product fixes the labels of whatever depends on it, by each op's `forward`. Every other value takes
its labels from its user, by `backward`, and may be used in several ways: `x @ x.T` reads `x` as
(m, k) and as (n, k).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmc.dialect.hardware.layouts import BRICK_BYTES, BRICK_ROWS, WORD_BYTES
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N, swap_last_two
from gemmc.dialect.rules import graph
from gemmc.dialect.rules.graph import Node, Nodes, depth_first
from gemmc.dialect.rules.violations import Violation
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import APPENDED_EXTENTS, INDEXED_EXTENT
from gemmc.runtime.weights import METADATA_DEPTH, METADATA_ROWS, METADATA_WORDS, SPARSE_KEPT


def count_blocks(size: int, block: int) -> int:
    """How many blocks cover an axis. A dynamic size is negative, and so is its count."""
    if block == WHOLE:
        return 1
    return size if size < 0 else -(-size // block)


def brick_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of a matrix's swizzled scales, in the matrix's own orientation."""
    return tuple(_in_bricks(Label(K), size).count(n) for n, size in zip(shape, block, strict=True))


def metadata_counts(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the metadata of a 2:4 sparse matrix, or of a stack of them."""
    labels = _in_metadata((Label(M), Label(K)))
    return *shape[:-2], *map(Label.count, labels, shape[-2:])


def _in_metadata(labels: Labels) -> Labels:
    *leading, rows, depth = labels
    words = depth.coarser(METADATA_DEPTH)._replace(each=METADATA_WORDS)
    return *leading, rows.coarser(METADATA_ROWS), words


def _in_bricks(label: Label, block: int) -> Label:
    """A brick covers 128 rows, and four scale blocks along K. Its bytes lie along K."""
    if block == 1:
        return label.coarser(BRICK_ROWS)
    return label.coarser(WORD_BYTES * block)._replace(each=BRICK_BYTES)


class Label(NamedTuple):
    """A dimension that spans one of an axis's equal `parts`, with an element for each `block`.

    Those two are its granularity. Scales of 128 columns each run along `Label(K, 128)`, every
    second column along `Label(N, 2)`, and a half of the columns along `Label(N, 1, 2)`. Only
    swizzled scales and metadata have more than one element for `each` block. A crop, an input that
    repeats along the axis and a piece of an operand's columns have a fixed `length`.
    """

    axis: str
    block: int = 1
    parts: int = 1
    each: int = 1
    length: int = 0

    @property
    def full(self) -> Label:
        """The same axis, with an element for each index."""
        return Label(self.axis)

    @property
    def is_full(self) -> bool:
        return self.block == self.parts == 1 and not self.length

    @property
    def is_whole(self) -> bool:
        """Whether one element stands for all of the axis."""
        return self.block == WHOLE

    @property
    def is_leading(self) -> bool:
        return self.axis not in (M, N, K) and not (self.is_indexed or self.is_appended)

    @property
    def is_appended(self) -> bool:
        return self.axis in APPENDED_EXTENTS

    @property
    def is_indexed(self) -> bool:
        return self.axis.startswith(INDEXED_EXTENT)

    def coarser(self, block: int) -> Label:
        if WHOLE in (block, self.block):
            return Label(self.axis, WHOLE)
        if self.length and block > 1:
            raise Violation("{op} has blocks along an axis that repeats; give it every element")
        return Label(self.axis, self.block * block, self.parts, length=self.length)

    def count(self, extent: int) -> int:
        """The dimension's size, negative if the axis's extent is."""
        if self.length:
            return self.length
        count = count_blocks(extent if extent < 0 else extent // self.parts, self.block)
        return count if count < 0 else count * self.each

    def spell(self, extent: str = "", is_exact: bool = False) -> str:
        """`count` as an expression, by default of the axis's name. If exact, no block is short."""
        if self.is_whole or self.length:
            return str(self.length or 1)
        divisor, extent = self.parts * (self.block if is_exact else 1), extent or self.axis
        divided = extent if divisor == 1 else f"{extent} // {divisor}"
        count = divided if is_exact or self.block == 1 else f"ceildiv({divided}, {self.block})"
        return count if self.each == 1 else f"{count} * {self.each}"


Labels = tuple[Label, ...]
# For each operand its labels, or None if it does not depend on the product.
Given = Sequence[Labels | None]


class Use(NamedTuple):
    """A node, with the label of each of its dimensions."""

    node: int
    labels: Labels


def axes_of(labels: Labels) -> tuple[str, ...]:
    return tuple(label.axis for label in labels)


class AxisRule:
    """The rule of an elementwise op, and the base of the others."""

    # How many of the first operands have their elements read. The rest lend a shape, or are ends.
    reads: int | None = None

    def forward(self, node: Node, operands: Given) -> Labels | None:
        """The result's labels. At least one operand depends on the product."""
        first, *others = (labels for labels in operands if labels is not None)
        other = next((labels for labels in others if labels != first), first)
        if axes_of(first) != axes_of(other):
            raise Violation(
                "{op} combines values along {first:shape} and {second:shape}, but an axis must "
                "meet itself: the product cannot meet its own transpose, nor a reduction that "
                "lines up with another axis; {terms.line_up}",
                first=first,
                second=other,
            )
        if first != other:
            raise Violation(
                "{op} combines shapes {first:shape} and {second:shape}; slices, parts and "
                "reductions that meet must be cut from the product in the same way",
                first=first,
                second=other,
            )
        return first

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        """The labels of operands of these `ranks`. One of a lower rank takes the last of them."""
        return [labels] * len(ranks)


class _Matmul(AxisRule):
    """The rule of a product, where labelling starts. The groups of a grouped one are its batch."""

    reads = 2

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        leading = tuple(label for label in labels if label.is_leading) or (Label(BATCH),)
        columns = (Label(N),) * (ranks[1] > 1)
        return (*leading, Label(M), Label(K)), (*leading, Label(K), *columns), leading


class _Transpose(AxisRule):
    def forward(self, node: Node, operands: Given) -> Labels | None:
        return swap_last_two(operands[0] or ())

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        return [swap_last_two(labels)]


class _Unpack(AxisRule):
    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        assert node.packing is not None
        stored = list(labels)
        stored[node.packing.axis] = Label(K, DTYPES[node.dtype].per_byte)
        return [tuple(stored)]


class _Take(AxisRule):
    """The index runs along the result's axes, and its source along one of any extent instead.

    A kernel loads the result as it does an argument, so the op itself reads neither operand.
    """

    reads = 0

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        first, last = int(node.detail), int(node.detail) + ranks[1]
        own = Label(f"{INDEXED_EXTENT}{node.operands[0]}" + f"_{first}" * (first > 0))
        return (*labels[:first], own, *labels[last:]), labels[first:last]


class _Append(AxisRule):
    """The result has its source's labels, and the tail a K of its own; or else each a length."""

    reads = 1

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        if node.block:
            (start, stop), axis = node.block, labels[int(node.detail)].axis
            return [
                tuple(x._replace(length=length) if x.axis == axis else x for x in labels)
                for length in (start, stop - start)
            ]
        depth = Label(APPENDED_EXTENTS[node.start[0]])
        return labels, tuple(depth if label.axis == K else label for label in labels)


class _Scale(AxisRule):
    """The product applies the scales and the zeros, so the op itself reads only its source."""

    reads = 1

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        coarser = _in_bricks if node.detail == graph.SWIZZLED else Label.coarser
        blocks = (*labels[:-2], *map(coarser, labels[-2:], node.block))
        return labels, blocks, blocks


class _Decompress(AxisRule):
    """The product's instruction takes the metadata, so the op itself reads only its source."""

    reads = 1

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        return (*labels[:-1], labels[-1].coarser(SPARSE_KEPT)), _in_metadata(labels)


class _Reshape(AxisRule):
    def forward(self, node: Node, operands: Given) -> Labels | None:
        labels = []
        for dim, (label, size) in enumerate(zip(operands[0] or (), node.block, strict=True)):
            if label.is_leading and size > 1:
                raise Violation(
                    "{op} divides dimension {dim} by {size}, but that is a leading axis of the "
                    "product; only rows and columns can be divided",
                    dim=dim,
                    size=size,
                )
            if node.op == graph.SPLIT:
                labels.append(label._replace(parts=label.parts * size))
            elif size != WHOLE or node.ndim == len(node.block):
                labels.append(label.coarser(size))
        return tuple(labels)

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        """An argument is cut as the product is."""
        uncut = []
        for dim, (label, size) in enumerate(zip(labels, node.block, strict=True)):
            if size > 1 and node.op == graph.SPLIT and label == Label(label.axis, 1, size):
                label = label.full
            elif size > 1 and node.op != graph.SPLIT and label.block % size == 0:
                label = label._replace(block=label.block // size)
            elif size > 1:
                raise Violation(
                    "axis {dim} of an argument is cut by {size}, but meets an axis of the product "
                    "that is not cut in the same way; cut the argument before the call",
                    dim=dim,
                    size=size,
                )
            uncut.append(label)
        return [tuple(uncut)]


class _Crop(AxisRule):
    def forward(self, node: Node, operands: Given) -> Labels | None:
        labels, (start, stop) = list(operands[0] or ()), node.block
        labels[int(node.detail)] = labels[int(node.detail)]._replace(length=stop - start)
        return tuple(labels)


class _Like(AxisRule):
    """The rule of an op whose last operand lends its shape."""

    def __init__(self, reads: int) -> None:
        self.reads = reads

    def forward(self, node: Node, operands: Given) -> Labels | None:
        return operands[-1]


class _PerGroup(_Like):
    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        source = Label(BATCH), labels[1 - int(node.detail or 0)]
        return source[: ranks[0]], source[:1], labels


class _Broadcast(_Like):
    def forward(self, node: Node, operands: Given) -> Labels | None:
        source, like = operands
        if source is None:
            return like
        is_matrix = {M, N}.issubset(axes_of(source))
        if like is None and (not is_matrix or set(node.block) != {1}):
            raise Violation(
                "{op} spreads a reduced value, so its 'like' must depend on the product too"
            )
        # The product's rows and columns are the tile's, so they cannot be laid along other axes.
        if is_matrix and node.dims[-2:] != (node.ndim - 2, node.ndim - 1):
            raise Violation(
                "{op} has dims = [{dims:list}] for a value that depends on the product, "
                "which can only gain a batch axis: dims = [1, 2]",
                dims=node.dims,
            )
        like = (Label(BATCH), *source)[-node.ndim :] if like is None else like
        wanted, _ = self.backward(node, like, ())
        if source != wanted:
            raise Violation(
                "{op} has a source of shape {source:shape}; block = [{block:list}] over "
                "{like:shape} needs {wanted:shape}",
                source=source,
                block=node.block,
                like=like,
                wanted=wanted,
            )
        return like

    def backward(self, node: Node, labels: Labels, ranks: Sequence[int]) -> Sequence[Labels]:
        source = tuple(map(Label.coarser, (labels[dim] for dim in node.dims), node.block))
        if any(node.start):
            pairs = zip(source, node.start, strict=True)
            source = tuple(x._replace(length=period or x.length) for x, period in pairs)
        return source, labels


ELEMENTWISE = AxisRule()
_RULES: dict[str, AxisRule] = {
    graph.MATMUL: _Matmul(),
    graph.SWEEP: AxisRule(),
    graph.TRANSPOSE: _Transpose(),
    graph.UNPACK: _Unpack(),
    graph.TAKE: _Take(),
    graph.APPEND: _Append(),
    graph.SCALE: _Scale(),
    graph.DECOMPRESS: _Decompress(),
    graph.BROADCAST: _Broadcast(reads=1),
    graph.CROP: _Crop(),
    graph.EXCHANGE: AxisRule(),
    graph.SPREAD: _Like(reads=1),
    graph.IOTA: _Like(reads=0),
    graph.PER_GROUP: _PerGroup(reads=1),
    **dict.fromkeys(graph.RESHAPES, _Reshape()),
}


def rule_of(op: str) -> AxisRule:
    return _RULES.get(op, ELEMENTWISE)


def result_labels(nodes: Nodes, number: int, operands: Given) -> Labels | None:
    """The labels of a node after the product; None if it takes nothing of its shape from that."""
    if operands.count(None) == len(operands):
        return None
    try:
        return rule_of(nodes[number].op).forward(nodes[number], operands)
    except Violation as violation:
        violation.node = number
        raise


def operand_labels(node: Node, labels: Labels, ranks: Sequence[int]) -> list[Labels]:
    """The labels with which a node that has `labels` uses each operand."""
    found = zip(rule_of(node.op).backward(node, labels, ranks), ranks, strict=False)
    return [each[max(len(each) - rank, 0) :] for each, rank in found]


def operands_of(nodes: Nodes, use: Use, known: Mapping[int, Labels]) -> tuple[Use, ...]:
    """What a use depends on. `known` has the labels of the nodes that the product has fixed."""
    node = nodes[use.node]
    if all(operand in known for operand in node.operands):
        return tuple(Use(operand, known[operand]) for operand in node.operands)
    try:
        found = operand_labels(node, use.labels, [nodes[x].ndim for x in node.operands])
    except Violation as violation:
        violation.node = use.node
        raise
    return tuple(Use(x, known.get(x, own)) for x, own in zip(node.operands, found, strict=True))


Uses = dict[Use, tuple[Use, ...]]


def uses_of(nodes: Nodes, results: Sequence[int], known: Mapping[int, Labels]) -> Uses:
    """Every use that the results need, if only for its shape, with its operands before it."""
    operands: Uses = {}
    roots = [Use(result, known[result]) for result in results]
    order = depth_first(roots, lambda use: operands.setdefault(use, operands_of(nodes, use, known)))
    return {use: operands[use] for use in order}
