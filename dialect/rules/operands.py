"""What a product may multiply: the chain of ops under each operand, its types, and its gates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.ir.limits import MAX_GATES
from gemmc.dialect.plan.workload import K
from gemmc.dialect.rules.axes import Use, axes_of, operands_of
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    CONVERT,
    MATMUL,
    SCALE,
    TRANSPOSE,
    UNPACK,
    Nodes,
    ProductOptions,
    depends_on_product,
)
from gemmc.dialect.rules.violations import Violation
from gemmc.runtime import dtypes
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, types_for

WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui", CONVERT)
BIT_OPS = ("xor_popc", "and_popc")
# The shortest step that an instruction on scaled types takes along K.
K_BLOCK_MULTIPLE = 16
SIDES = ("the left operand of the product", "the right operand of the product")
_STORED = (ARGUMENT, UNPACK)


def check_products(
    nodes: Nodes, products: Mapping[int, ProductOptions], among: Iterable[int]
) -> None:
    """Checks each product alone, and that no other node `among` those reads its operands."""
    for product in products:
        for role, operand in zip(SIDES, nodes[product].operands, strict=False):
            check_operand(nodes, operand, role, product)
    chains = {product: _chains(nodes, product) for product in products}
    _check_confined(nodes, [chain for pair in chains.values() for chain in pair], among)
    for product, options in products.items():
        for role, chain in zip(SIDES, chains[product], strict=True):
            _check_packing(nodes, chain[-1], role, product)
            _check_scales(nodes, chain)
        lhs, rhs = (_stored_type(nodes, [use.node for use in chain]) for chain in chains[product])
        check_operand_types(lhs, rhs, product)
        _check_sums(nodes, product, lhs, rhs, options)
        if any(nodes[ends].op != ARGUMENT for ends in nodes[product].operands[2:]):
            raise Violation(
                "{op} needs an argument as its ends; compute them before the call", product
            )


def check_operand(nodes: Nodes, operand: int, role: str, user: int | None = None) -> None:
    """Checks an operand's ops: downward, scales and at most one widening, among any transposes."""
    links, widening = [operand], None
    while (node := nodes[links[-1]]).op not in _STORED:
        if node.op != TRANSPOSE and (widening is not None or node.op not in (SCALE, *WIDENINGS)):
            if depends_on_product(nodes, operand):
                raise Violation(
                    "{role} comes from a product, so this is a second product; "
                    "the products of a function cannot feed one another",
                    user,
                    role=role,
                )
            raise Violation(
                "{role} is the result of {source:op}; work before a product is not supported, "
                "so an operand must be {terms.operand}",
                user,
                role=role,
                source=node.op,
            )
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
    else:
        return
    template = "{op} cannot multiply {lhs:type} x {rhs:type}; " + problem
    raise Violation(template, product, lhs=lhs, rhs=rhs, legal=legal, bit="b1")


def check_factor(nodes: Nodes, factor: int, role: str, scale: int | None = None) -> None:
    """Checks where a tensor of "scales" or of "zeros" comes from."""
    while nodes[factor].op == TRANSPOSE:
        factor = nodes[factor].operands[0]
    if nodes[factor].op != ARGUMENT:
        raise Violation(
            "the {role} are the result of {source:op}; they must be a scalar, or an argument, "
            "transposed or not, so compute an array of them before the call",
            scale,
            role=role,
            source=nodes[factor].op,
        )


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


def shared_side(nodes: Nodes, products: Sequence[int]) -> int:
    """Which operand several products have in common, as they must to run in one mainloop."""
    if len(products) > MAX_GATES:
        template = "the function has {count} products; the limit is {limit}"
        raise Violation(template, products[MAX_GATES], count=len(products), limit=MAX_GATES)
    first, *others = ([_arrays(nodes, chain) for chain in _chains(nodes, p)] for p in products)
    sides = [0, 1]
    for product, operands in zip(products[1:], others, strict=True):
        if not (sides := [side for side in sides if operands[side] == first[side]]):
            raise Violation(
                "{op} is a second product, and shares no operand with the others; the products of "
                "a function must all have the same left operand, or all the same right one",
                product,
            )
    return sides[0]


def check_alike(nodes: Nodes, first: int, other: int, same_options: bool) -> None:
    """Checks that a further product is computed as the first is."""
    a, b = ((nodes[each].dtype, nodes[each].operands[2:]) for each in (first, other))
    if a != b or not same_options:
        raise Violation(
            "{op} must have the same options, the same ends and the same type as the first product",
            other,
        )


def check_gates(nodes: Nodes, products: Mapping[int, ProductOptions]) -> None:
    """Checks that several products can be the gates of one mainloop, given their stride orders."""
    first, *others = products
    own = 1 - shared_side(nodes, list(products))
    wanted = _traits(nodes, _chains(nodes, first)[own])
    for product in others:
        check_alike(nodes, first, product, products[product] == products[first])
        for trait, found in _traits(nodes, _chains(nodes, product)[own]).items():
            if found != wanted[trait]:
                raise Violation(
                    "{op} has an operand whose {trait} is {found:type}, where the first product's "
                    "is {wanted:type}; they must agree in type, stride order and scaling",
                    product,
                    trait=trait,
                    found=found,
                    wanted=wanted[trait],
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


def _arrays(nodes: Nodes, chain: Sequence[Use]) -> list[tuple[str, Use]]:
    """All that an operand is made of: its stored elements and their type, then each factor."""
    return [(_stored_type(nodes, [use.node for use in chain]), chain[-1])] + [
        (role, _chain(nodes, factor)[-1])
        for use in reversed(chain)
        if nodes[use.node].op == SCALE
        for role, factor in zip(("scales", "zeros"), operands_of(nodes, use, {})[1:], strict=False)
    ]


def _traits(nodes: Nodes, chain: Sequence[Use]) -> dict[str, str]:
    def spell(use: Use) -> str:
        return f"({', '.join(label.spell() for label in use.labels)})"

    (dtype, stored), *factors = _arrays(nodes, chain)
    packing = nodes[stored.node].packing
    scalings = [f"{role} of {nodes[use.node].dtype} {spell(use)}" for role, use in factors]
    return {
        "type": f"interleaved {dtype}" if packing and packing.interleaved else dtype,
        "stride order": spell(stored),
        "scaling": " and ".join(scalings) or "none",
    }


def _check_confined(nodes: Nodes, chains: Sequence[Sequence[Use]], among: Iterable[int]) -> None:
    """Scaled and packed values exist only inside the product, so nothing else may read them."""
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
        if node.op == SCALE or node.packing:
            kinds[number] = "packed" if node.packing else "scaled"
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
        raise Violation(
            "{op} is legal only on the way into the product; after it, broadcast and multiply",
            number,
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
            if nodes[factor].ndim or nodes[factor].is_tensor:
                check_factor(nodes, factor, role, number)
        check_block_depth(nodes[number].block[axes_of(labels[-2:]).index(K)], number)
        if factors[1:] and number != scales[-1].node:
            raise Violation(
                "{op} has zeros, but its source is scaled; only the innermost may have them", number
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


def _check_sums(nodes: Nodes, product: int, lhs: str, rhs: str, options: ProductOptions) -> None:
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
    op, acc, precision, fast_accum, exact = options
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
    elif precision not in (None, "tf32"):
        problem = (
            'does not support precision{terms.equals}"{options.precision}"; '
            'it is "tf32", or left out'
        )
    elif precision and (sums == "f64" or "f32" not in names):
        problem = (
            'does not support precision{terms.equals}"tf32" on {lhs:type} x {rhs:type}; '
            "it needs an f32 argument as an operand and no f64, so leave it out"
        )
    elif exact and result != "i32":
        problem = "does not support exact on a result of {result}; only i32 can wrap"
    elif fast_accum and acc != "f16" and not names.issubset(FP8_TYPES):
        problem = (
            "does not support fast_accum on {lhs:type} x {rhs:type}; only fp8 x fp8 and "
            'acc{terms.equals}"f16" have sums to promote, so leave it out'
        )
    else:
        return
    given = {"lhs": lhs, "rhs": rhs, "found": found, "options": options}
    raise Violation("{op} " + problem, product, **given, result=result, accs=accs, bit="b1")
