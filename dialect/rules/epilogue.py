"""What may follow a product: which results, slices, splits and values of each group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gemmc.dialect.ir.limits import BLOCK_SIZES, STEPS
from gemmc.dialect.plan.workload import WHOLE, K, M, N
from gemmc.dialect.rules.axes import Label, Labels, Use, axes_of
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    BROADCAST,
    MATMUL,
    PER_GROUP,
    REDUCE,
    RESHAPES,
    SLICE,
    SPLIT,
    SWEEP,
    TAKE,
    TRANSPOSE,
    Node,
    Nodes,
    ancestors,
    depends_on_product,
    works_on_heads,
)
from gemmc.dialect.rules.violations import Violation

# Which axis of a grouped product is grouped, by the ranks of its operands.
GROUPED_AXES = {(2, 3): M, (3, 2): N, (2, 2): K}
# The largest block of a gate's alternate columns spans the widest tile.
_COMPOSED_BLOCKS = (*BLOCK_SIZES, 2 * BLOCK_SIZES[-1])


def check_computed(nodes: Nodes, results: Sequence[int]) -> None:
    """Checks that a function's results need a product, and that none is just an argument."""
    if not any(depends_on_product(nodes, result) for result in results):
        raise Violation("no result depends on a product; at least one must")
    for position, result in enumerate(results):
        if nodes[result].op == ARGUMENT:
            template = "result {position} is an argument as it is; leave it out, and use that"
            raise Violation(template, position=position)


def check_results(nodes: Nodes, results: Sequence[int]) -> None:
    """Checks that each result of a kernel lies over its tiles."""
    for position, result in enumerate(results):
        if not depends_on_product(nodes, result):
            template = "result {position} does not depend on the kernel's product or sweep"
            raise Violation(template, position=position)


def check_sweeps(nodes: Nodes, results: Sequence[int]) -> None:
    """Checks that the sweeps of one kernel are independent, and that one config can serve them."""
    sweeps = {number for number, node in enumerate(nodes) if node.op == SWEEP}
    if len(sweeps) < 2:
        return
    for position, result in enumerate(results):
        if len(sweeps.intersection(ancestors(nodes, [result]))) > 1:
            template = "result {position} depends on two sweeps; read the second argument as it is"
            raise Violation(template, position=position)
    for number in sweeps.difference(ancestors(nodes, results)):
        raise Violation("{op} is one of several sweeps, and no result needs it", number)
    for number, node in enumerate(nodes):
        is_row_total = node.op == REDUCE and node.block in ((1, WHOLE), (1, 1, WHOLE))
        if node.op in (TAKE, TRANSPOSE, *RESHAPES) and not is_row_total:
            raise Violation(
                "{op} needs a kernel of its own; sweeps that share one take row-major arguments, "
                "and reduce only whole rows",
                number,
            )


def check_per_group(nodes: Nodes, among: Iterable[int]) -> None:
    """Checks the operands of each value of each group that is `among` those nodes."""
    for number in (number for number in among if nodes[number].op == PER_GROUP):
        source, _, *like = nodes[number].operands
        if product_for(nodes, number) is None:
            raise Violation(
                "{op} needs a product whose rows or columns are grouped by the same ends; "
                "{terms.per_batch}",
                number,
            )
        if depends_on_product(nodes, source):
            raise Violation(
                "{op} takes a value of each group, not one made from the product", number
            )
        if like and not depends_on_product(nodes, like[0]):
            raise Violation("{op} needs a 'like' that depends on the product", number)


def check_groups(
    nodes: Nodes, product: int, known: Mapping[int, Labels], uses: Iterable[Use]
) -> None:
    """Checks that the epilogue keeps to a product's groups of rows or columns, if it has them."""
    if not (grouped := grouped_lines(nodes, product)):
        return
    for number, labels in uses:
        if number in known and any(label.is_leading for label in labels):
            raise Violation(
                "{op} gives a batch axis to a product whose {lines} are grouped; "
                "for a value of each group, use {terms.per_group}",
                number,
                lines="rows" if grouped == M else "columns",
            )
        node = nodes[number]
        if node.op == PER_GROUP and (found := labels[int(node.detail or 0)]) != Label(grouped):
            raise Violation(
                "{op} lays its groups along {found:shape}, but the product's run along ({grouped})",
                number,
                found=[found],
                grouped=grouped,
            )


def check_reshapes(nodes: Nodes, known: Mapping[int, Labels]) -> None:
    """Checks that a register layout can serve each slice and reduction of a kernel."""
    for number, node in enumerate(nodes):
        if node.op in RESHAPES and node.operands[0] not in known:
            raise Violation(
                "{op} takes a value that does not depend on the product; "
                "broadcast it over the product first, or pass it ready-made as an argument",
                number,
            )
        source = known.get(node.operands[0], ()) if node.op in (*RESHAPES, TRANSPOSE) else ()
        if node.op in (SLICE, SPLIT, TRANSPOSE) and any(x.is_leading for x in source[-2:]):
            raise Violation(
                "{op} needs rows and columns, but its source runs along {source:shape}; "
                "keep the reduced axis, with extent 1",
                number,
                source=source,
            )
        legal = STEPS if node.op == SLICE else _COMPOSED_BLOCKS
        for dim, (label, size) in enumerate(zip(source, node.block, strict=False)):
            if size > 1 and node.op != SPLIT and label.block * size not in legal:
                raise Violation(
                    "{op} divides dimension {dim} by {size}, but it is reduced to one element"
                    if label.is_whole
                    else "{op} leaves one element in {block} of the product's along dimension "
                    "{dim}; with the steps and blocks before it, that may be {legal:list}",
                    number,
                    dim=dim,
                    size=size,
                    block=label.block * size,
                    legal=legal,
                )


def check_splits(nodes: Nodes, known: Mapping[int, Labels]) -> None:
    """Checks that the parts of a split can be the gates of one mainloop."""
    splits = {
        number: max(zip(node.block, axes_of(known[node.operands[0]]), strict=True))
        for number, node in enumerate(nodes)
        if node.op == SPLIT
    }
    if not splits:
        return
    first = min(splits)
    if any(node.op == APPEND and node.block for node in nodes):
        raise Violation("{op} splits a product whose operand is in pieces; crop it", first)
    # A value of the full width is computed a part at a time, so only element by element.
    after_split: set[int] = set()
    for number, node in enumerate(nodes):
        follows = not after_split.isdisjoint(node.operands)
        if splits.get(number, splits[first]) != splits[first]:
            raise Violation(
                "{op} splits {own[1]} into {own[0]}, but another splits {first[1]} into "
                "{first[0]}; all the splits of a function must agree",
                number,
                own=splits[number],
                first=splits[first],
            )
        if node.op == SPLIT and follows:
            raise Violation(
                "{op} splits what comes of another split; split the product once", number
            )
        is_spread = node.op == BROADCAST and follows and node.operands[1] in known
        if (
            node.op != SPLIT
            and (is_spread or node.op in RESHAPES)
            and node.operands[-1] not in after_split
        ):
            raise Violation(
                "{op} works on the full width of a product that is also split; before a split "
                "there may only be elementwise work, so do this on the parts",
                number,
            )
        if follows or node.op == SPLIT:
            after_split.add(number)


def check_heads(nodes: Nodes, known: Mapping[int, Labels]) -> None:
    """Checks that each crop, exchange and period lies along the rows or columns of a product."""
    for number, node in enumerate(nodes):
        if not works_on_heads(node):
            continue
        root, labels = min(known), known.get(node.operands[-1])
        dims = [dim for dim, period in zip(node.dims, node.start, strict=True) if period]
        if labels is None or nodes[root].op != MATMUL:
            problem = "is legal only in the epilogue of a product"
        elif any(labels[dim] not in (Label(M), Label(N)) for dim in dims or [int(node.detail)]):
            problem = "needs all the rows or all the columns of the product along its axis"
        elif grouped_lines(nodes, root) or any(_spans_tiles(nodes[x]) for x in known):
            problem = "cannot share a kernel with groups, a split or a total of a whole axis"
        else:
            continue
        advice = "; on an array in memory, write 'gemm.span', 'gemm.reshape' and 'gemm.concat'"
        raise Violation("{op} " + problem + advice, number)


def _spans_tiles(node: Node) -> bool:
    return node.op == SPLIT or (node.op in RESHAPES and WHOLE in node.block)


def grouped_lines(nodes: Nodes, product: int) -> str | None:
    """M or N, if the product has groups along that axis."""
    if nodes[product].op != MATMUL:
        return None
    lhs, rhs, *ends = nodes[product].operands
    axis = GROUPED_AXES[nodes[lhs].ndim, nodes[rhs].ndim] if ends else K
    return None if axis == K else axis


def product_for(nodes: Nodes, per_group: int) -> int | None:
    """A product that has the rows over which a value of each group is laid."""
    for number, node in enumerate(nodes):
        is_alike = node.operands[2:] == nodes[per_group].operands[1:2]
        if (
            is_alike
            and grouped_lines(nodes, number)
            and per_group not in ancestors(nodes, [number])
        ):
            return number
    return None
