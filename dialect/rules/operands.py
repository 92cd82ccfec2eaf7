"""What a product may multiply: the chain of ops under each operand, its types, and its gates."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.ir.limits import MAX_GATES
from gemmc.dialect.plan.workload import PROMOTED, K, M, N, swap_last_two
from gemmc.dialect.rules.axes import Use, axes_of, operands_of
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    CONVERT,
    DECOMPRESS,
    MATMUL,
    SCALE,
    SWIZZLED,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Nodes,
    depth_first,
)
from gemmc.dialect.rules.violations import Violation
from gemmc.runtime import dtypes
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, types_for

WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui", CONVERT)
# The types that may be appended. Any other needs scales or terms, or has sums that K can wrap.
APPENDABLE = ("f16", "bf16")
BIT_OPS = ("xor_popc", "and_popc")
# The shortest step that an instruction on scaled types takes along K.
K_BLOCK_MULTIPLE = 16
SIDES = ("the left operand of the product", "the right operand of the product")
# What each further operand is to the ops that decode an operand of the product.
FACTOR_ROLES = {SCALE: ("scales", "zeros"), DECOMPRESS: ("metadata",)}
_STORED = (ARGUMENT, UNPACK)


def check_products(nodes: Nodes, among: Sequence[int], stored: Nodes = ()) -> None:
    """Checks each product `among` those nodes alone, and that no other one reads its operands.

    The arrays that the products load must be arguments, as they are in a kernel: in the `stored`
    nodes, if those are given.
    """
    stored = stored or nodes
    # A product that another one loads is still a product in its own kernel.
    kernels = {n: [*stored[:n], nodes[n], *stored[n + 1 :]] for n in among if nodes[n].op == MATMUL}
    for product, own in kernels.items():
        for role, operand in zip(SIDES, own[product].operands, strict=False):
            _check_operand(own, operand, role, product)
    chains = {product: _chains(own, product) for product, own in kernels.items()}
    _check_confined(stored, [chain for pair in chains.values() for chain in pair], among)
    for product, own in kernels.items():
        _check_appended(own, chains[product], product)
        for role, chain in zip(SIDES, chains[product], strict=True):
            _check_takes(own, chain)
            _check_packing(own, chain[-1], role, product)
            _check_scales(own, chain)
        for chain, other in (chains[product], chains[product][::-1]):
            _check_sparsity(own, chain, other, product)
        lhs, rhs = (_stored_type(own, [use.node for use in chain]) for chain in chains[product])
        check_operand_types(lhs, rhs, product)
        _check_sums(own, product, lhs, rhs)
        if any(own[ends].op != ARGUMENT for ends in own[product].operands[2:]):
            raise Violation(
                "{op} needs an argument as its ends; compute them before the call", product
            )


def _check_operand(nodes: Nodes, operand: int, role: str, user: int) -> None:
    """Checks an operand's type, and its widening if it has one."""
    links, widening = [operand], None
    while (node := nodes[links[-1]]).op not in _STORED:
        widening = links[-1] if node.op in WIDENINGS else widening
        links.append(node.operands[0])
    if node.dtype == "bool":
        raise Violation(
            "{role} is bool; view it as u8, or pack its bits and use gemmc.unpack(x, 'b1')",
            user,
            role=role,
        )
    if widening is None:
        return
    narrow = DTYPES[_stored_type(nodes, links)]
    exact = [name for name, wide in DTYPES.items() if is_exact(narrow, wide)]
    if narrow.name == "b1" or nodes[widening].dtype not in exact:
        raise Violation(
            "{role} is the result of {source:op} from {narrow:type}"
            + (
                "; packed bits are multiplied as they are"
                if narrow.name == "b1"
                else " to {wide:type}, which is not an exact widening; "
                "it widens exactly to {exact:type}"
            ),
            widening,
            role=role,
            source=nodes[widening].op,
            narrow=narrow.name,
            wide=nodes[widening].dtype,
            exact=exact,
        )


def check_operand_types(lhs: str, rhs: str, product: int | None = None) -> None:
    legal = types_for(dtypes.OPERAND)
    if lhs not in legal or rhs not in legal:
        problem = "the operand types are {legal:type}"
    elif "b1" in (lhs, rhs) and lhs != rhs:
        problem = "{bit:type} goes only with {bit:type}"
    elif any(DTYPES[a].table and DTYPES[b].bits != 16 for a, b in ((lhs, rhs), (rhs, lhs))):
        # Its code 0 is not zero, so the other operand must be zero past the end of K.
        problem = "a table's values go only with f16 or bf16"
    else:
        return
    template = "{op} cannot multiply {lhs:type} x {rhs:type}; " + problem
    raise Violation(template, product, lhs=lhs, rhs=rhs, legal=legal, bit="b1")


def check_factor_type(dtype: str, role: str, scale: int | None = None) -> None:
    legal = types_for(dtypes.SCALE if role == "scales" else dtypes.ZERO)
    if dtype not in legal:
        template = "{op} has {role} of {dtype:type}; the types are {legal:type}"
        raise Violation(template, scale, role=role, dtype=dtype, legal=legal)


def check_block_depth(block: int, scale: int | None = None) -> None:
    """Checks how much of K one scale serves."""
    if block > 0 and block % K_BLOCK_MULTIPLE:
        below = block - block % K_BLOCK_MULTIPLE
        raise Violation(
            "{op} has a block of {block} along K, which no instruction can honour; it must be a "
            "multiple of {multiple}, such as {near}, or {terms.whole} for the whole axis",
            scale,
            block=block,
            multiple=K_BLOCK_MULTIPLE,
            near=" or ".join(str(size) for size in (below, below + K_BLOCK_MULTIPLE) if size),
        )


def sum_type(lhs: str, rhs: str) -> str:
    """A product's type, from those that it is given after any widening or scaling."""
    if "f64" in (lhs, rhs):
        return "f64"
    return "f32" if "float" in (DTYPES[lhs].kind, DTYPES[rhs].kind) else "i32"


def are_gates(nodes: Nodes, products: Sequence[int], column_major: Collection[int] = ()) -> bool:
    """Whether products can run in one mainloop: they share an operand, and are otherwise alike.

    `column_major` has the arguments that lie so, where a transpose does not say it.
    """
    kinds = {(nodes[x].dtype, nodes[x].options, nodes[x].operands[2:]) for x in products}
    if len(products) > MAX_GATES or len(kinds) > 1:
        return False
    left, right = zip(*(_chains(nodes, product) for product in products), strict=True)
    if any(nodes[x.node].op == APPEND and nodes[x.node].block for c in left + right for x in c):
        return False
    return any(
        len({(_arrays(nodes, chain), _takes(nodes, chain)) for chain in shared}) == 1
        and not any(_takes(nodes, chain) for chain in own)
        and len({_traits(nodes, chain, column_major) for chain in own}) == 1
        for shared, own in ((left, right), (right, left))
    )


def _chain(nodes: Nodes, use: Use) -> list[Use]:
    """An operand, or a tensor of scales or zeros, and each use down to its stored elements."""
    links = [use]
    while links[-1].labels and nodes[links[-1].node].op not in _STORED:
        links.append(operands_of(nodes, links[-1], {})[0])
    return links


def _chains(nodes: Nodes, product: int) -> list[list[Use]]:
    return [_chain(nodes, use) for use in operands_of(nodes, Use(product, ()), {})[:2]]


def _stored_type(nodes: Nodes, links: Sequence[int]) -> str:
    """How an operand's bits are read: a signless integer under `arith.extui` is unsigned."""
    dtype = DTYPES[nodes[links[-1]].dtype]
    is_unsigned = dtype.kind == "signed" and any(nodes[link].op == "arith.extui" for link in links)
    return twin if is_unsigned and (twin := f"u{dtype.bits}") in DTYPES else dtype.name


def _arrays(nodes: Nodes, chain: Sequence[Use]) -> tuple[tuple[str, Use], ...]:
    """All that an operand is made of: its stored elements and their type, then each other array."""
    factors = (
        (role, _chain(nodes, factor)[-1])
        for use in reversed(chain)
        if (roles := FACTOR_ROLES.get(nodes[use.node].op))
        for role, factor in zip(roles, operands_of(nodes, use, {})[1:], strict=False)
    )
    appended = (("appended", _chain(nodes, use)[-1]) for use in _appended(nodes, chain))
    return (_stored_type(nodes, [use.node for use in chain]), chain[-1]), *factors, *appended


def _appended(nodes: Nodes, chain: Sequence[Use]) -> list[Use]:
    return [operands_of(nodes, use, {})[1] for use in chain if nodes[use.node].op == APPEND]


def _takes(nodes: Nodes, chain: Sequence[Use]) -> tuple[int, ...]:
    """The takes under an operand and under its factors."""
    behind = depth_first([chain[0].node], lambda number: nodes[number].operands)
    return tuple(number for number in behind if nodes[number].op == TAKE)


def _traits(nodes: Nodes, chain: Sequence[Use], column_major: Collection[int]) -> Hashable:
    """The type, the stride order and the blocks of each of an operand's arrays."""

    def traits(role: str, use: Use) -> Hashable:
        node = nodes[use.node]
        is_turned = (node.operands[0] if node.op == UNPACK else use.node) in column_major
        labels = swap_last_two(use.labels) if is_turned else use.labels
        return role, node.dtype, labels, bool(node.packing and node.packing.interleaved)

    return tuple(traits(*array) for array in _arrays(nodes, chain))


def _check_confined(nodes: Nodes, chains: Sequence[Sequence[Use]], among: Iterable[int]) -> None:
    """Scaled, packed and appended values exist only inside the product, which alone reads them."""
    inside = {use.node for chain in chains for use in chain}
    kinds: dict[int, str] = {}
    for number in among:
        node = nodes[number]
        read = next((kinds[operand] for operand in node.operands if operand in kinds), None)
        if node.op == ARGUMENT and node.packing and number not in inside:
            raise Violation(
                "argument {position} is a tensor of {dtype:type}, which means packed bits, so it "
                "can only be an operand of the product; a mask or a small integer of one byte per "
                "element is i8",
                number,
                position=node.detail,
                dtype=node.dtype,
            )
        if node.op == APPEND and number not in inside:
            raise Violation("{op} is legal only as an operand of a product; concatenate", number)
        if node.op == APPEND:
            kinds[number] = "lengthened"
        elif node.op in FACTOR_ROLES or node.packing:
            kinds[number] = "packed" if node.packing else "scaled" if node.op == SCALE else "sparse"
        elif read and number in inside:
            kinds[number] = read
        elif read and node.op != MATMUL:
            raise Violation(
                "{op} reads a {kind} value; a weight, and whatever else is scaled or packed, "
                "can only be an operand of the product",
                number,
                kind=read,
            )
    for number in kinds.keys() - inside:
        if kinds[number] == "sparse":
            raise Violation("{op} can only be an operand of the product, and only whole", number)
        raise Violation(
            "{op} is legal only on the way into the product; after it, broadcast and multiply",
            number,
        )


def _check_appended(nodes: Nodes, chains: Sequence[Sequence[Use]], product: int) -> None:
    """Checks that each appended array meets one on the other side, and needs no work on its way."""
    appends = [[nodes[x.node] for x in chain if nodes[x.node].op == APPEND] for chain in chains]
    counts = [sum(not node.block for node in own) for own in appends]
    if any(counts) and any(node.block for own in appends for node in own):
        raise Violation("{op} has arrays appended along K and along another axis", product)
    if counts[0] != counts[1]:
        raise Violation(
            "{op} has {counts[0]} arrays appended on the left and {counts[1]} on the right; "
            "each needs one to meet",
            product,
            counts=counts,
        )
    for number, labels in (use for chain in chains for use in chain):
        node = nodes[number]
        axis = labels[int(node.detail) - node.ndim].axis if node.op == APPEND else ""
        if axis and node.block and axis not in (M, N):
            raise Violation("{op} has 'ends', so its axis is the product's rows or columns", number)
        if axis and not node.block and axis != K:
            template = "{op} has axis = {axis}, but that is not K, the summed axis; concatenate"
            raise Violation(template, number, axis=node.detail)
    for chain in (chain for chain, own in zip(chains, appends, strict=True) if own):
        has_work = any(nodes[use.node].op not in (APPEND, TRANSPOSE) for use in chain[:-1])
        if has_work or nodes[product].operands[2:]:
            raise Violation(
                "{op} has appended arrays, so it takes no groups, scales or widening; "
                "add the results of two products instead",
                product,
            )


def _check_scales(nodes: Nodes, chain: Sequence[Use]) -> None:
    scales = [use for use in chain if nodes[use.node].op == SCALE]
    for number, labels in scales:
        source, *factors = nodes[number].operands
        if (dtype := nodes[source].dtype) in ("f64", "b1", "bool"):
            template = "{op} cannot scale {dtype:type}; multiply the product's result instead"
            raise Violation(template, number, dtype=dtype)
        for role, factor in zip(("scales", "zeros"), factors, strict=False):
            check_factor_type(nodes[factor].dtype, role, number)
            if nodes[factor].is_tensor:
                _check_factor(nodes, factor, role, number)
        check_block_depth(nodes[number].block[axes_of(labels[-2:]).index(K)], number)
        if nodes[number].detail == SWIZZLED:
            _check_swizzled(nodes, Use(number, labels))
        if factors[1:] and number != scales[-1].node:
            raise Violation(
                "{op} has zeros, but its source is scaled; only the innermost may have them", number
            )


def _check_factor(nodes: Nodes, factor: int, role: str, scale: int) -> None:
    while nodes[factor].op == TRANSPOSE:
        factor = nodes[factor].operands[0]
    if nodes[factor].op not in (ARGUMENT, TAKE):
        template = "the {role} are a tensor of rank 0 that {source:op} computes; compute a scalar"
        raise Violation(template, scale, role=role, source=nodes[factor].op)


def _check_swizzled(nodes: Nodes, scale: Use) -> None:
    _, scales, *zeros = operands_of(nodes, scale, {})
    *links, stored = _chain(nodes, scales)
    if any(nodes[link.node].op == TAKE for link in links):
        raise Violation(
            "{op} has swizzled scales that an index picks, but a row of those serves 128 of the "
            "operand's; pass plain scales",
            scale.node,
        )
    if zeros or DTYPES[nodes[stored.node].dtype].bits != 8 or axes_of(stored.labels)[-1:] != (K,):
        raise Violation(
            "{op} has swizzled scales, which must be a row-major array of {legal:type} with a row "
            "for every 128 of the operand's, and without zero points",
            scale.node,
            legal=[name for name in types_for(dtypes.SCALE) if DTYPES[name].bits == 8],
        )


def _check_sparsity(nodes: Nodes, chain: Sequence[Use], other: Sequence[Use], product: int) -> None:
    """Checks a 2:4 sparse operand, and the `other` one that it meets."""
    links, others = ([nodes[use.node] for use in each] for each in (chain, other))
    for use, node in zip(chain, links, strict=True):
        if node.op != DECOMPRESS:
            continue
        if use.labels[-1].axis != K:
            problem = "is 2:4 along its rows, so those must be summed over, as in x @ w.T"
        elif any(link.op == DECOMPRESS or link.packing for link in others):
            problem = "goes only with an operand that is dense, and not packed"
        elif any(link.op == SCALE and link.operands[2:] for link in links):
            problem = "takes no zero points, as its pruned elements would no longer be zero"
        elif nodes[product].operands[2:] and node.ndim == 2:
            problem = "cannot be cut into groups; with ends, it needs a matrix for each group"
        else:
            continue
        raise Violation("{op} " + problem, use.node)


def _check_takes(nodes: Nodes, chain: Sequence[Use]) -> None:
    """Checks what an index picks of a packed operand."""
    stored = nodes[chain[-1].node]
    if not stored.packing:
        return
    # Python unpacks what it has taken, and IR takes from a packed argument.
    for number in (*(use.node for use in chain), *stored.operands):
        if (take := nodes[number]).op != TAKE:
            continue
        if stored.dtype == "b1" or DTYPES[stored.dtype].table:
            template = "{op} cannot pick from {dtype:type}; index the array before the call"
            raise Violation(template, number, dtype=stored.dtype)
        after = nodes[take.operands[0]].ndim - int(take.detail)
        if after <= -stored.packing.axis < after + nodes[take.operands[1]].ndim:
            raise Violation(
                "{op} picks along the axis that is packed, where an element has no address; "
                "index the other operand instead",
                number,
            )


def _check_packing(nodes: Nodes, stored: Use, role: str, product: int) -> None:
    node, axes = nodes[stored.node], axes_of(stored.labels)
    if node.packing and node.packing.axis != (depth := axes.index(K) - len(axes)):
        raise Violation(
            "{role} is packed along dimension {found} of its argument, but K, the summed axis, is "
            "dimension {depth}; {terms.repack}",
            product,
            role=role,
            found=node.ndim + node.packing.axis,
            depth=node.ndim + depth,
        )


def _check_sums(nodes: Nodes, product: int, lhs: str, rhs: str) -> None:
    """Checks a product's type and its options against the stored types of its operands."""
    found, names, types = nodes[product].dtype, {lhs, rhs}, (DTYPES[lhs], DTYPES[rhs])
    sums = sum_type(*(nodes[operand].dtype for operand in nodes[product].operands[:2]))
    result = found if (sums, found) == ("i32", "i64") else sums
    accs = [sums]
    if sums == "f32" and all(dtype.kind != "float" for dtype in types):
        accs.append("i32")
    beside_f16 = "f16" in names and min(dtype.bits for dtype in types) <= 8
    if sums == "f32" and (beside_f16 or names <= {"f16", *FP8_TYPES}):
        accs.append("f16")
    op, acc, precision, fast_accum, exact, *_ = options = nodes[product].options
    if any(dtype.packed for dtype in types) and ("f32" in names or sums == "f64"):
        problem = (
            "cannot multiply {lhs:type} x {rhs:type} in {result}; "
            "a packed type goes with types of at most 16 bits, such as f16 or bf16"
        )
    elif found != result:
        problem = "gives {result}, not {found:type}; cast the result afterwards"
    elif lhs == "b1" and op not in BIT_OPS:
        problem = 'of {lhs:type} x {rhs:type} needs op{terms.equals}"xor_popc" or "and_popc"'
        problem += "" if op is None else ', not "{options.op}"'
    elif lhs != "b1" and op is not None:
        problem = (
            'does not support op{terms.equals}"{options.op}" on {lhs:type} x {rhs:type}; '
            "only {bit:type} x {bit:type} takes an op, so leave it out"
        )
    elif acc is not None and acc not in accs:
        problem = 'does not support acc{terms.equals}"{options.acc}"; {lhs:type} x {rhs:type} '
        problem += "sums in {accs:choice}"
        if acc == "f16":
            problem += '; "f16" needs f16 or fp8 on both sides, or f16 beside a narrower type'
    elif precision not in (None, "tf32", PROMOTED):
        problem = (
            'does not support precision{terms.equals}"{options.precision}"; '
            'it is "tf32" or "promoted", or left out'
        )
    elif precision == PROMOTED and (names not in ({"f16"}, {"bf16"}) or sums == "f64" or acc):
        problem = (
            'does not support precision{terms.equals}"promoted" here; '
            "it needs f16 or bf16 on both sides, a result of f32 and no acc"
        )
    elif precision == "tf32" and (sums == "f64" or "f32" not in names):
        problem = (
            'does not support precision{terms.equals}"tf32" on {lhs:type} x {rhs:type}; '
            "it needs an f32 argument as an operand and no f64, so leave it out"
        )
    elif exact and result != "i32":
        problem = "does not support exact on a result of {result}; only i32 can wrap"
    elif fast_accum and acc != "f16" and not names.issubset(FP8_TYPES):
        problem = (
            "does not support fast_accum on {lhs:type} x {rhs:type}; only fp8 x fp8 and "
            'acc{terms.equals}"f16" can do without promotion, so leave it out'
        )
    else:
        return
    given = {"lhs": lhs, "rhs": rhs, "found": found, "options": options}
    raise Violation("{op} " + problem, product, **given, result=result, accs=accs, bit="b1")
